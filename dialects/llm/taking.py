"""Picking channels in any order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def

from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.interfaces.quantization import MovesCodes
from npuc.dialects.llm.layers import LinearOp
from npuc.dialects.llm.primitives import AxisOp, ConcatOp, SliceOp
from npuc.dialects.llm.weight import constant
from npuc.ir.arrays import Array
from npuc.ir.ops import require
from npuc.ir.rewriting import Build
from npuc.ir.tensors import OPEN, Shape, is_quantized, shape_of
from npuc.ir.weights import from_array

_MOST_SLICES = 8
_WIDEST_PRODUCT = 1024


@irdl_op_definition
class TakeOp(AxisOp, MovesCodes, Differentiable):
    """The elements at `indices` along an axis, which may come in any order, and more than once.

    `expand-ops` writes it as slices, or as a product by zeros and ones if those would be many.

    ```mlir
    %swapped = llm.take %x {axis = 1, indices = [1, 0, 3, 2]} : tensor<4x4xf32>
    ```
    """

    name = "llm.take"
    input = operand_def()
    indices = attr_def(ArrayAttr[IntegerAttr])

    def result_shape(self) -> Shape:
        indices, size = self.option("indices"), shape_of(self.input)[self.along]
        require(size != OPEN, "cannot take from an axis whose size is open")
        require(indices, "it needs at least one index")
        require(0 <= min(indices) <= max(indices) < size, f"an index is not from 0 to {size - 1}")
        return self._with_size(len(indices))

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(np.take(inputs[0], self.option("indices"), self.along))

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        whole = np.zeros_like(inputs[0])
        np.add.at(
            whole.swapaxes(0, self.along), self.option("indices"), gradient.swapaxes(0, self.along)
        )
        return [whole]

    def expand(self, build: Build) -> SSAValue:
        indices, shape = np.array(self.option("indices")), shape_of(self.input)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        fits = self.along == len(shape) - 1 and shape[-1] <= _WIDEST_PRODUCT
        if len(runs) > _MOST_SLICES and fits and not is_quantized(self.input):
            picks = np.eye(shape[-1], dtype=np.float32)[indices]
            return build(LinearOp, self.input, constant(build, from_array(picks), picks.shape))
        parts = [take(build, self.input, self.along, run) for run in runs]
        return build(ConcatOp, *parts, axis=self.along) if parts[1:] else parts[0]


def take(build: Build, x: SSAValue, axis: int, indices: Sequence[int] | Array) -> SSAValue:
    """Add an `llm.take`, or an `llm.slice` if that will do, or nothing if all stays in place."""
    picked = [int(index) for index in indices]
    if picked != [*range(picked[0], picked[-1] + 1)]:
        return build(TakeOp, x, axis=axis, indices=picked)
    if len(picked) == shape_of(x)[axis]:
        return x
    return build(SliceOp, x, axis=axis, start=picked[0], stop=picked[-1] + 1)
