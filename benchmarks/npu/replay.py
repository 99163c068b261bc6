"""A large model's steps on the NPU: what they would cost, and stand-ins that take the same ones."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import npuc
from benchmarks.npu.scaled import Scaled
from npuc.dialects.encodings import PerTensor
from npuc.dialects.model.ports import GENERATE
from npuc.dialects.step.program import Buffer, Instruction, Program
from npuc.ir.arrays import Array
from npuc.passes.options import CompileOptions
from npuc.passes.stages.quantization import USUAL_SHARE
from npuc.targets.bundle.manifest import DRAFT, MANIFEST, Bundle, GraphEntry, Manifest
from npuc.targets.bundle.step_costs import A_CALL, host_microseconds
from npuc.tools.compiling.plan import make_plan
from npuc.tools.speed.estimate import Estimator

_AT_8_BITS = 2 * USUAL_SHARE - 1


class Prices:
    """Microseconds for the steps that these options give, with the host's time and the calls.

    `fast` is priced between a model that is all at 4 bits and one at 8, by its budget.
    """

    def __init__(
        self, shape: str, options: CompileOptions, work: Path, estimator: Estimator
    ) -> None:
        flags: dict[str, Any] = {"context": options.context, "verify_rows": options.draft_rows}
        flags |= {"rung": options.rung, "extra_graphs": False, "max_shard_size": "2GiB"}
        is_fast = options.quantization.quant == "fast"
        shares = {"fast": 1 - _AT_8_BITS, "w8a16": _AT_8_BITS} if is_fast else {"w8a16": 1}
        self._parts = {
            Scaled(shape, work, estimator, quant=q, **flags): x for q, x in shares.items()
        }
        self._model = next(iter(self._parts))
        self.steps = [step for step in self._model.steps if step.kind != "prefill"]
        self.calls = len(make_plan(self._model.config, options).shards)
        self._file = work / f"{shape}-{options.quantization.quant or 'w8a16'}.json"
        self._known = json.loads(self._file.read_text()) if self._file.exists() else {}

    def _npu(self, name: str) -> float:
        def own(model: Scaled) -> float:
            step = next(step for step in model.steps if step.name == name)
            return model.npu(step, with_logits=step.kind != "prefill").microseconds

        return sum(share * own(model) for model, share in self._parts.items())

    def __call__(self, step: Program, rows: int) -> float:
        host = host_microseconds(step, self._model.caches, rows)
        if step.name not in self._known:
            self._known[step.name] = self._npu(step.name)
            self._file.write_text(json.dumps(self._known))
        return float(self._known[step.name]) + host + self.calls * A_CALL

    def describe(self) -> str:
        times = (f"{name} {time / 1000:.2f} ms" for name, time in self._known.items())
        return f"{', '.join(times)}; {self.calls} calls a step"


class Replay:
    """Runs a stand-in's graphs: each row's logits choose the token that `text` has next."""

    def __init__(self, vocabulary: int) -> None:
        self.text: Sequence[int] = ()
        self._vocabulary = vocabulary

    def run(self, graph: str, inputs: Mapping[str, Array], /) -> Mapping[str, Array]:
        following = np.take(self.text, inputs["positions"] + 1, mode="clip")
        logits = np.zeros((len(following), self._vocabulary), np.uint16)
        logits[np.arange(len(following)), following] = 1000
        return {"logits": logits}


def stand_in(steps: Sequence[Program], vocabulary: int, draft: Bundle, folder: Path) -> Bundle:
    """A bundle with the shapes and costs of these steps, a real draft model, and no weights."""

    def hollow(step: Program) -> Program:
        logits = Buffer("uint16", (step.rows, vocabulary), PerTensor(1, 0))
        call = Instruction("call", (0,), (1,), {"graph": step.name})
        program = Instruction("positions", (), (0,)), call, Instruction("logits", (1,))
        buffers = Buffer("int32", (step.rows,)), logits
        return attrs.evolve(step, buffers=buffers, instructions=program)

    _linked(draft, folder / DRAFT)
    Manifest(
        npuc_version=npuc.__version__,
        graphs={
            s.name: GraphEntry("npu", ("positions",), ("logits",), ((s.rows,),)) for s in steps
        },
        entries=(GENERATE,),
        caches=(),
        steps=tuple(map(hollow, steps)),
    ).write(folder)
    return Bundle.open(folder)


def planned_as_npu(bundle: Bundle, steps: Sequence[Program], folder: Path) -> Bundle:
    """The CPU's bundle, choosing among its steps by the costs of the NPU's lowest rung."""
    like = {step.kind: step for step in sorted(steps, key=lambda step: -step.context)}
    planned = tuple(
        attrs.evolve(step, costs=like[step.kind].costs) if step.kind in like else step
        for step in bundle.manifest.steps
    )
    _linked(bundle, folder)
    (folder / MANIFEST).unlink()
    attrs.evolve(bundle.manifest, steps=planned).write(folder)
    return Bundle.open(folder)


def _linked(bundle: Bundle, folder: Path) -> None:
    shutil.copytree(bundle.path, folder, copy_function=os.link)
