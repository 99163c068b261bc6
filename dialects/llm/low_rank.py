"""The room that a projection has for an adapter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, FloatAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_attr_def, opt_operand_def

from npuc.dialects.interfaces.quantization import HasEncodings
from npuc.dialects.interfaces.structure import Product
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.dialects.qdq import QuantizedType
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context
from npuc.ir.ops import require
from npuc.ir.tensors import Shape, to_real

MOST_RANK = 256


@irdl_op_definition
class LowRankOp(Product, HasEncodings):
    """base + (input · down) · up + shift, where `down` is `[inputs, rank]`.

    `middle` is the quantized type of input · down. `calibrate` finds its `middle_range` from the
    lengths of the input's rows, so it holds for any `down` whose columns are no longer than 1.

    ```mlir
    %adapted = llm.low_rank %y, %x, %down, %up : tensor<?x16xf32>
    ```
    """

    name = "llm.low_rank"
    INNER_TENSORS: ClassVar = ("middle",)
    FIRST_FACTOR: ClassVar = 2
    """The operands from this one on have no rows."""

    base = operand_def()
    input = operand_def()
    down = operand_def()
    up = operand_def()
    shift = opt_operand_def()
    middle = opt_attr_def(QuantizedType)
    middle_range = opt_attr_def(ArrayAttr[FloatAttr])

    def result_shape(self) -> Shape:
        rows, outputs = expect_axes("base", self.base, "rows", "outputs")
        inputs, rank = expect_axes("first factor", self.down, "inputs", "rank")
        require(1 <= rank <= MOST_RANK, f"the rank must be from 1 to {MOST_RANK}")
        expect_shape("input", self.input, (rows, inputs))
        expect_shape("second factor", self.up, (rank, outputs))
        if self.shift is not None:
            expect_shape("shift", self.shift, (outputs,))
        return (rows, outputs)

    def evaluate(self, *inputs: Array) -> Array:
        base, x, down, up, *shift = inputs
        return np.asarray(sum(shift, base + x @ down @ up))

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        if context.on_inner:
            lengths = np.linalg.norm(to_real(inputs[1], self.input), axis=1)
            context.on_inner(self, "middle", np.stack([-lengths, lengths]))
        return super().run(inputs, context)
