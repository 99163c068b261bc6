"""Lowers textual IR for the CPU, and runs it natively: in this process, or by `driver.c`."""

import io
import os
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np

from npuc.dialects.step.variants import io_names
from npuc.ir.interpreter import run_function
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.rewriting import functions, returned
from npuc.ir.tensors import dtype_of, element_of, shape_of, size_in_bytes
from npuc.ir.text import parse_module
from npuc.passes.cpu.stages import LOWERING
from npuc.runtime.device.build import build_program
from npuc.targets.cpu import emitter, folder
from npuc.targets.cpu.build import Compiler
from tests.targets.cpu.executor import CpuExecutor

SANITIZED = Compiler(("cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"))
# A damaged table may ask for any amount of memory, and is then told that there is none.
LIMITS = {"ASAN_OPTIONS": "allocator_may_return_null=1:max_allocation_size_mb=256"}


def build_driver(compiler, *flags):
    return build_program(compiler, Path(__file__).with_name("driver.c"), "driver", *flags)


class Native:
    def __init__(self, text, place, pipeline=None):
        self.source, module = parse_module(text), parse_module(text)
        run_pipeline(module, ",".join(["place-on-cpu", *(pipeline or LOWERING)]))
        self.functions = {f.sym_name.data: f for f in functions(module)}
        self.place = place
        emitter.emit(list(self.functions.values()), place)

    def executor(self, threads=1, variant=None):
        return closing(CpuExecutor(self.place, None, threads, variant))

    def run(self, executor, name, inputs):
        named = dict(zip(io_names(self.functions[name])[0], inputs, strict=True))
        return [array.copy() for array in executor.run(name, named).values()]

    def interpret(self, name, inputs, lowered=True):
        (source,) = (f for f in functions(self.source) if f.sym_name.data == name)
        return run_function(self.functions[name] if lowered else source, inputs)

    def replies(self, launch, variant, threads, calls, tables=()):
        """A failure or the outputs' bytes, for each pair of a function's name and its inputs."""
        tables = iter(tables or [(self.place / folder.TABLE).read_text()])
        texts = []
        for name, inputs in calls:
            given = b"".join(x.tobytes() for x in inputs)
            texts += [next(tables, "").encode(), f"{name}\0".encode(), given]
        done = subprocess.run(
            [*launch, self.place / folder.WEIGHTS, variant, str(threads)],
            input=b"".join(np.uint64(len(text)).tobytes() + text for text in texts),
            capture_output=True,
            env=os.environ | LIMITS,
        )
        assert done.returncode == 0, done.stderr.decode()
        reply = io.BytesIO(done.stdout)

        def text():
            return reply.read(int.from_bytes(reply.read(8), "little"))

        return [(failure := text().decode(), None if failure else text()) for _ in calls]

    def drive(self, launch, variant, threads, calls):
        """The outputs of each of `calls`."""

        def outputs(call, reply):
            if reply[0]:
                raise RuntimeError(reply[0])
            held = io.BytesIO(reply[1])
            for value in returned(self.functions[call[0]]).operands:
                flat = np.frombuffer(held.read(size_in_bytes(value)), dtype_of(element_of(value)))
                yield flat.reshape(shape_of(value))

        return [
            [*each] for each in map(outputs, calls, self.replies(launch, variant, threads, calls))
        ]
