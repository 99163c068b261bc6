"""What a model does differently in long texts."""

from __future__ import annotations

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import attr_def, irdl_op_definition, operand_def

from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import Shape, is_integer, shape_of


@irdl_op_definition
class ByLengthOp(TensorOp):
    """Its first operand in a text of at most `limit` tokens, and its second in a longer one.

    The text ends at the last of the positions. `fit-context` removes it.

    ```mlir
    %cos = llm.by_length %short, %long, %positions {limit = 4096} : tensor<?x2xf32>
    ```
    """

    name = "llm.by_length"
    short = operand_def()
    long = operand_def()
    positions = operand_def()
    limit = attr_def(IntegerAttr)

    def result_shape(self) -> Shape:
        expect_axes("positions", self.positions, "rows")
        require(is_integer(self.positions), "the positions must be integers")
        expect_shape("second operand", self.long, shape_of(self.short))
        return shape_of(self.short)

    def evaluate(self, *inputs: Array) -> Array:
        short, long, positions = inputs
        return long if (positions >= self.option("limit")).any() else short
