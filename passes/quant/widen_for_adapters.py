"""`widen-for-adapters`: ranges that suit the model under adapters, and not only without."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.step.ops import HeldOp, buffer_of
from npuc.importers.contents import ADAPTERS
from npuc.importers.switched import Adapter
from npuc.ir.arrays import Array
from npuc.ir.rewriting import retype
from npuc.ir.syntax import to_python
from npuc.ir.tensors import dtype_of, element_of, shape_of, tensor
from npuc.passes.quant import calibrate, ranges
from npuc.passes.quant.leave_room import factor_type
from npuc.passes.quant.ranges import Range
from npuc.passes.quant.rooms import carried, peak_of, rooms_of
from npuc.passes.quant.samples import Sample, SamplingPass
from npuc.passes.quant.scope import npu_functions
from npuc.passes.quant.sweep import Sweep
from npuc.targets.bundle.settings import REPORT

_SPARE = 1.5  # so that an adapter like the sample fits too


@dataclass(frozen=True)
class WidenForAdapters(SamplingPass):
    """Widens the ranges that `calibrate` found, in a function that `leave-room` has been through.

    It calibrates again under each of the `adapters`, which are PEFT folders, and keeps the widest
    of each range. The factors' types are widened to hold them too. Ranges for 8 bits have no room
    to spare for an adapter that comes later, so they are then multiplied by `narrow`.

    ```mlir
    %keys = llm.rope %k, %cos, %sin {range = [-10.0, 10.0], range8 = [-4.0, 4.0]} : …
    // becomes
    %keys = llm.rope %k, %cos, %sin {range = [-10.0, 10.0], range8 = [-5.0, 5.0]} : …
    ```
    """

    name = "widen-for-adapters"
    adapters: tuple[Path, ...] = ()
    narrow: float = 1.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.narrow <= 16:
            raise ValueError("narrow must be from 1 to 16")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        merged = to_python(op.attributes.get(REPORT + ADAPTERS)) or ()
        for function in npu_functions(op):
            held = {x.tensor.data: x for x in function.body.ops if isinstance(x, HeldOp)}
            if not held:
                continue
            for folder in self.adapters:
                adapter = Adapter.open(folder, ModelInfo.of(op).source, merged)
                rooms = [room for room in rooms_of(op) if room.tensor("up") in held]
                values = carried(adapter, rooms, {k: buffer_of(x.result) for k, x in held.items()})
                filled = {held[name]: _filling(held[name], x) for name, x in values.items()}
                _calibrate_with(function, self.samples(op, function), filled)
            for each in function.body.ops:
                if narrow := Range.of(each, ranges.NARROW):
                    narrow.widened(self.narrow).record(each, ranges.NARROW)


def _filling(op: HeldOp, values: Array) -> Array:
    """The values in the op's shape. If its type cannot hold them, it gets one that can."""
    peak, shape = float(np.abs(values).max()), shape_of(op.result)
    if peak > 1.001 * peak_of(buffer_of(op.result)):
        bits = 8 * dtype_of(element_of(op.result)).itemsize
        retype(op.result, tensor(shape, factor_type(_SPARE * peak, bits)))
    return np.pad(
        values, [(0, room - used) for room, used in zip(shape, values.shape, strict=True)]
    )


def _calibrate_with(function: FuncOp, samples: list[Sample], held: Mapping[HeldOp, Array]) -> None:
    sweep = Sweep(function, samples)
    for op in sweep.ops():
        if isinstance(op, HeldOp) and op in held:
            sweep[op.result] = [held[op]] * len(samples)
            continue
        keys = [k for k in op.attributes if k.split(".")[0].endswith((ranges.FULL, ranges.NARROW))]
        earlier = [Range.of(op, key) or Range() for key in keys]
        calibrate.measure(op, sweep)
        for key, old in zip(keys, earlier, strict=True):
            new = Range.of(op, key) or old
            Range(min(old.low, new.low), max(old.high, new.high)).record(op, key)
