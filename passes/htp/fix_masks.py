"""`fix-masks`: a mask that is the same in every run becomes a constant."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.model.entries import entry_of
from npuc.dialects.model.ports import Features
from npuc.dialects.step import host
from npuc.dialects.step import ops as step
from npuc.dialects.step.variants import target_of
from npuc.ir.rewriting import Build, erase_unused, functions
from npuc.ir.tensors import element_of, is_static, shape_of
from npuc.ir.weights import Weight, from_array


@dataclass(frozen=True)
class FixMasksPass(ModulePass):
    """Gives attention on the NPU a constant mask, where it looks at features of a fixed length.

    Every row then sees the same first keys. So `lower-to-qnn` takes just those and masks nothing,
    and the host writes no mask.

    ```mlir
    %mask = step.mask {bidirectional = true} : tensor<4x4xf32>
    // becomes, if the entry always takes 3 rows
    %mask = llm.weight broadcast(values("float32", [0.0, 0.0, 0.0, -16384.0]), [4, 4])
        : tensor<4x4xf32>
    ```
    """

    name = "fix-masks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lengths = {function: _fixed_length(function) for function in functions(op)}
        filled = {
            each.symbol: length
            for function, length in lengths.items()
            for each in function.body.ops
            if isinstance(each, step.CacheWriteOp)
        }
        for function, own in lengths.items():
            masks = [each for each in function.body.ops if isinstance(each, step.MaskOp)]
            for mask in masks:
                seen = own if mask.option("bidirectional") else filled.get(mask.option("cache"))
                if seen and is_static(mask.result):
                    _fix(mask, seen)
                    erase_unused(function)


def _fixed_length(function: FuncOp) -> int | None:
    port = (entry := entry_of(function)) and entry.port(Features)
    return port.longest if port and port.is_fixed else None


def _fix(mask: step.MaskOp, seen: int) -> None:
    shape = shape_of(mask.result)
    row = host.as_mask(np.arange(shape[1]) < seen, step.buffer_of(mask.result))
    weight = Weight("broadcast", (from_array(row), shape))
    fixed = llm.constant(Build.before(mask), weight, shape, element_of(mask.result))
    mask.result.replace_uses_with_if(fixed, lambda use: target_of(use.operation) == "npu")
