"""The kernels that carry state from row to row, and from step to step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import ArrayAttr, FloatAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_attr_def, result_def

from npuc.dialects import llm
from npuc.dialects.cpu.base import RowOp, expect_floats
from npuc.dialects.cpu.derived import Derived, derived_from
from npuc.dialects.interfaces.state import Carrying
from npuc.dialects.llm.convolution import carried_convolution
from npuc.dialects.llm.delta_rule import Rule, memory_shape
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context
from npuc.ir.ops import require
from npuc.ir.tensors import Shape, shape_of


@irdl_op_definition
class ConvOp(RowOp, Carrying):
    """`llm.carried_conv`, with its taps as `[taps, channels]`.

    ```mlir
    %y, %next = cpu.conv %x, %taps, %past, %kept : tensor<4x8xf32>, tensor<1x2x8xf32>
    ```
    """

    name = "cpu.conv"
    PACKED_FIRST: ClassVar = (2, 3)
    STRIDED: ClassVar = (0,)
    input = operand_def()
    taps = operand_def()
    past = operand_def()
    kept = operand_def()
    result = result_def()
    carried = result_def()

    def state_shape(self) -> Shape:
        count, channels = expect_axes("taps", self.taps, "taps", "channels")
        require(count > 1, "it needs at least two taps")
        return (1, count - 1, channels)

    def kept_counts(self) -> int:
        return self.state_shape()[1]

    def result_shape(self) -> Shape:
        expect_floats(*self.operands[:-1], *self.results)
        rows, _ = expect_axes("operand", self.input, "rows", "channels")
        expect_shape("operand", self.input, (rows, self.state_shape()[2]))
        return shape_of(self.input)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        x, taps, past, kept = inputs
        return carried_convolution(x, taps.T, past, kept)


@derived_from(llm.CarriedDeltaRuleOp)
class DeltaRuleOp(RowOp, Carrying, Derived):
    """`llm.carried_delta_rule`, a row at a time. Its bits don't depend on where steps end.

    ```mlir
    %y, %next = cpu.delta_rule %query, %key, %value, %strength, %pace, %log_rates, %gain, %past,
        %kept {epsilon = 1.0e-06} : tensor<4x2x4xf32>, tensor<2x4x4xf32>
    ```
    """

    name = "cpu.delta_rule"
    STRIDED: ClassVar = (0, 1, 2, 3, 4)
    BY_ROW: ClassVar = STRIDED
    result = result_def()
    carried = result_def()
    levels = opt_attr_def(ArrayAttr[FloatAttr])

    def state_shape(self) -> Shape:
        return memory_shape(self)

    def result_shape(self) -> Shape:
        expect_floats(*self.operands[:-1], *self.results)
        return shape_of(self.operands[2])

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        *operands, past, kept = inputs
        return Rule.of(self, operands).run(past, int(kept[0]))
