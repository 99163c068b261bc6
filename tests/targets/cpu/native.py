"""Lowers textual IR for the CPU, and runs it natively: in this process, or by `driver.c`."""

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
from npuc.passes.stages.placement import cpu_lowering
from npuc.runtime.cpu import CpuExecutor
from npuc.targets.cpu import build, emitter, folder


class Native:
    def __init__(self, text, place, pipeline=None):
        self.source, module = parse_module(text), parse_module(text)
        run_pipeline(module, ",".join(["place-on-cpu", *(pipeline or cpu_lowering())]))
        self.functions = {f.sym_name.data: f for f in functions(module)}
        self.place, self.code = place, place / folder.NAME
        self.description = emitter.emit(list(self.functions.values()), place)

    def executor(self, threads=1, variant=None):
        return closing(CpuExecutor(self.place, self.description, threads, variant))

    def run(self, executor, name, inputs):
        named = dict(zip(io_names(self.functions[name])[0], inputs, strict=True))
        return [array.copy() for array in executor.run(name, named).values()]

    def interpret(self, name, inputs, lowered=True):
        (source,) = (f for f in functions(self.source) if f.sym_name.data == name)
        return run_function(self.functions[name] if lowered else source, inputs)

    def build_driver(self, command, output, *flags):
        extra = [Path(__file__).with_name("driver.c"), "-I", self.code / folder.KERNELS]
        build.Compiler(command).link(output, self.code, [*extra, "-pthread", "-lm", *flags])
        return output

    def drive(self, launch, variant, threads, calls):
        """The outputs of each of `calls`, which are pairs of a function's name and its inputs."""
        request, results = [], [returned(self.functions[name]).operands for name, _ in calls]
        for (name, inputs), values in zip(calls, results, strict=True):
            request.append(np.uint64(list(self.functions).index(name)))
            request += [part for x in inputs for part in (np.uint64(x.nbytes), x)]
            request += [np.uint64(size_in_bytes(value)) for value in values]
        command = [*launch, self.code / folder.WEIGHTS, variant, str(threads)]
        given = b"".join(part.tobytes() for part in request)
        done = subprocess.run(command, input=given, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"status {done.returncode}\n{done.stderr.decode()}")
        reply = memoryview(done.stdout)

        def take(value):
            nonlocal reply
            mine, reply = reply[: size_in_bytes(value)], reply[size_in_bytes(value) :]
            return np.frombuffer(mine, dtype_of(element_of(value))).reshape(shape_of(value))

        return [[take(value) for value in values] for values in results]
