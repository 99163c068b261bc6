"""The short causal convolution, before and after it is bound to its state."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_attr_def, result_def

from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.interfaces.linearity import PassesScale
from npuc.dialects.interfaces.state import Carried, Carrying, Recurrent
from npuc.dialects.llm.layers import expect_axes
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context
from npuc.ir.ops import TensorOp, require
from npuc.ir.rewriting import Build
from npuc.ir.tensors import OPEN, Shape, element_of, from_real, shape_of


def convolved(text: Array, taps: Array) -> Array:
    """A row for each row of `text` that has a whole history before it."""
    rows = len(text) - taps.shape[1] + 1
    return np.asarray(sum(text[at : at + rows] * tap for at, tap in enumerate(taps.T)))


def carried_convolution(x: Array, taps: Array, past: Array, kept: Array) -> list[Array]:
    text = np.concatenate([past[0], x])
    return [convolved(text, taps), text[kept][None]]


def history_shape(x: SSAValue, taps: SSAValue) -> Shape:
    _, width = expect_axes("operand", x, "rows", "channels")
    channels, count = expect_axes("taps", taps, "channels", "taps")
    require(channels == width != OPEN, f"the taps are for {channels} channels, not {width}")
    require(count > 1, "it needs at least two taps")
    return (1, count - 1, width)


class ConvolvingOp(TensorOp):
    """What both forms of the convolution share."""

    input = operand_def()
    taps = operand_def()
    layer = opt_attr_def(IntegerAttr)
    holds = opt_attr_def(StringAttr)

    def state_shape(self) -> Shape:
        return history_shape(self.input, self.taps)

    def result_shape(self) -> Shape:
        self.state_shape()
        return shape_of(self.input)


@irdl_op_definition
class CausalConvOp(ConvolvingOp, Recurrent, PassesScale, Differentiable):
    """Each channel of a row becomes a weighted sum of that channel in the last few rows.

    The taps are `[channels, taps]`. The last weighs the row itself, and rows before the first are
    zeros. `layer` and `holds` name the state to bind, which by default is the layer's "conv".

    ```mlir
    %y = llm.causal_conv %x, %taps {layer = 0} : tensor<?x8xf32>
    ```
    """

    name = "llm.causal_conv"

    def evaluate(self, *inputs: Array) -> Array:
        x, taps = inputs
        return convolved(np.pad(x, [(taps.shape[1] - 1, 0), (0, 0)]), taps)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [self.evaluate(gradient[::-1], inputs[1])[::-1]]

    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [(1,)]

    def operand_factors(self, index: int, factors: Array) -> Array:
        return factors[:, None]

    def state(self) -> Carried:
        return Carried(self.option("holds", "conv"), self.state_shape(), element_of(self.input))

    def kept_counts(self) -> int:
        return self.state_shape()[1]

    def bound(self, build: Build, past: SSAValue, kept: SSAValue) -> Sequence[SSAValue]:
        return build.insert(CarriedConvOp.in_place_of(self, past, kept)).results


@irdl_op_definition
class CarriedConvOp(ConvolvingOp, Carrying):
    """`llm.causal_conv` after the rows in `past`, which is `[1, taps − 1, channels]`.

    Its second result is the next `past`: of those rows and then the step's, the ones `kept` names.

    ```mlir
    %y, %next = llm.carried_conv %x, %taps, %past, %kept : tensor<?x8xf32>, tensor<1x2x8xf32>
    ```
    """

    name = "llm.carried_conv"
    input = operand_def()
    taps = operand_def()
    past = operand_def()
    kept = operand_def()
    result = result_def()
    carried = result_def()

    def kept_counts(self) -> int:
        return self.state_shape()[1]

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        results = carried_convolution(*self.real_operands(inputs))
        return [from_real(*pair) for pair in zip(results, self.results, strict=True)]
