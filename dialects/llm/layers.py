"""The layers of a decoder, other than attention."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import FloatAttr
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_operand_def

from npuc.dialects.interfaces.gradients import Differentiable, Elementwise
from npuc.dialects.interfaces.linearity import EndsInGain, PassesRotation, PassesScale
from npuc.dialects.interfaces.quantization import HasEncodings, Lookup, OperandRole, Projection
from npuc.dialects.interfaces.structure import (
    HeadWise,
    Normalization,
    Product,
    RowWise,
    SplitsByOutput,
    WholeModule,
)
from npuc.dialects.llm.primitives import sigmoid
from npuc.dialects.llm.weight import weight_of
from npuc.ir.arrays import Array
from npuc.ir.ops import require
from npuc.ir.tensors import Shape, describe, is_integer, shape_of


def expect_shape(role: str, value: SSAValue, wanted: Shape) -> None:
    found = shape_of(value)
    require(
        found == wanted, f"the {role} must have shape {describe(wanted)}, not {describe(found)}"
    )


def expect_axes(role: str, value: SSAValue, *axes: str) -> Shape:
    """The value's shape, which must have these axes."""
    found = shape_of(value)
    require(
        len(found) == len(axes), f"the {role} must be [{', '.join(axes)}], not {describe(found)}"
    )
    return found


def by_last_axis(values: Array) -> Array:
    """The largest of the values at each index of the last axis."""
    return np.asarray(values.reshape(-1, values.shape[-1]).max(axis=0))


@irdl_op_definition
class EmbeddingOp(Lookup, Differentiable, WholeModule, SplitsByOutput):
    """The rows of a `[vocabulary, width]` table that the tokens name.

    ```mlir
    %x = llm.embedding %table, %tokens : tensor<?x8xf32>
    ```
    """

    name = "llm.embedding"

    def result_shape(self) -> Shape:
        _, width = expect_axes("table", self.table, "vocabulary", "width")
        require(is_integer(self.tokens), f"the tokens must be integers, not {self.tokens.type}")
        return (*shape_of(self.tokens), width)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0][inputs[1]])

    def output_axes(self) -> dict[int, int]:
        return {0: 1}

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return []


@irdl_op_definition
class LinearOp(
    Projection, PassesScale, Differentiable, WholeModule, Product, RowWise, HeadWise, SplitsByOutput
):
    """x · weightᵀ + bias over the last axis. The weight is `[outputs, inputs]`.

    ```mlir
    %y = llm.linear %x, %weight, %bias : tensor<?x16xf32>
    ```
    """

    name = "llm.linear"

    def result_shape(self) -> Shape:
        outputs, inputs = expect_axes("weight", self.weight, "outputs", "inputs")
        shape = shape_of(self.input)
        require(
            shape[-1:] == (inputs,),
            f"the weight takes {inputs} inputs, but the operand has shape {describe(shape)}",
        )
        if self.bias is not None:
            expect_shape("bias", self.bias, (outputs,))
        return (*shape[:-1], outputs)

    def evaluate(self, *inputs: Array) -> Array:
        x, weight, *bias = inputs
        return np.asarray(x @ weight.T + bias[0] if bias else x @ weight.T)

    @property
    def has_constant_weights(self) -> bool:
        return all(map(weight_of, self.operands[1:]))

    def works_by_head(self) -> bool:
        return self.has_constant_weights

    def output_axes(self) -> dict[int, int]:
        return dict.fromkeys(range(1, len(self.operands)), 0)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [gradient @ inputs[1]]

    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [range(1, len(self.operands))] if self.has_constant_weights else []

    def operand_factors(self, index: int, factors: Array) -> Array:
        return by_last_axis(factors)[:, None] if index == 1 else by_last_axis(factors)

    def tied(self, sizes: Array) -> Array:
        return np.broadcast_to(by_last_axis(sizes), sizes.shape)


@irdl_op_definition
class RmsNormOp(
    Normalization, EndsInGain, PassesScale, PassesRotation, Differentiable, HasEncodings
):
    """x / √(mean(x²) + epsilon) over the last axis, times the weight if there is one.

    ```mlir
    %y = llm.rms_norm %x, %weight {epsilon = 1.0e-05} : tensor<?x8xf32>
    ```
    """

    name = "llm.rms_norm"
    input = operand_def()
    weight = opt_operand_def()
    epsilon = attr_def(FloatAttr)

    def result_shape(self) -> Shape:
        shape = shape_of(self.input)
        require(shape, "the operand needs an axis to normalize")
        require(self.option("epsilon") >= 0, "epsilon cannot be negative")
        if self.weight is not None:
            expect_shape("weight", self.weight, shape[-1:])
        return shape

    def evaluate(self, *inputs: Array) -> Array:
        x, *weight = inputs
        normal = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.option("epsilon"))
        return np.asarray(normal * weight[0] if weight else normal)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        x, *weight = inputs
        inverse = (np.mean(x * x, axis=-1, keepdims=True) + self.option("epsilon")) ** -0.5
        g, normal = gradient * weight[0] if weight else gradient, x * inverse
        return [inverse * (g - normal * np.mean(g * normal, axis=-1, keepdims=True))]

    def operand_role(self, index: int) -> OperandRole:
        return OperandRole.PLAIN if index else OperandRole.SIGNED

    def rotated_operands(self) -> Sequence[int]:
        return (0,) if self.weight is None else ()

    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [] if self.weight is None else [(1,)]

    def operand_factors(self, index: int, factors: Array) -> Array:
        return by_last_axis(factors)

    def tied(self, sizes: Array) -> Array:
        return np.broadcast_to(by_last_axis(sizes), sizes.shape)


@irdl_op_definition
class RopeOp(HeadWise, PassesScale, Differentiable, HasEncodings):
    """Rotary position embedding of `[rows, heads, size]`: element i turns with i + size/2.

    The cosines and sines are `[rows, size/2]`, as `step.rope_table` gives them.

    ```mlir
    %turned = llm.rope %query, %cos, %sin : tensor<?x2x4xf32>
    ```
    """

    name = "llm.rope"
    input = operand_def()
    cos = operand_def()
    sin = operand_def()

    def result_shape(self) -> Shape:
        rows, heads, size = expect_axes("operand", self.input, "rows", "heads", "size")
        require(size > 0 and size % 2 == 0, f"the head size must be even, not {size}")
        expect_shape("cosines", self.cos, (rows, size // 2))
        expect_shape("sines", self.sin, (rows, size // 2))
        return (rows, heads, size)

    def evaluate(self, *inputs: Array) -> Array:
        low, high = np.split(inputs[0], 2, axis=-1)
        cos, sin = inputs[1][:, None], inputs[2][:, None]
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [self.evaluate(gradient, inputs[1], -inputs[2])]

    def operand_role(self, index: int) -> OperandRole:
        return OperandRole.SIGNED

    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [(0,)]

    def tied(self, sizes: Array) -> Array:
        return np.tile(np.maximum(*np.split(sizes, 2, axis=-1)), 2)


@irdl_op_definition
class SwiGluOp(Elementwise, PassesScale):
    """gate × sigmoid(gate) × up, element by element.

    ```mlir
    %y = llm.swiglu %gate, %up : tensor<?x16xf32>
    ```
    """

    name = "llm.swiglu"
    gate = operand_def()
    up = operand_def()

    def result_shape(self) -> Shape:
        expect_shape("second operand", self.up, shape_of(self.gate))
        return shape_of(self.gate)

    def evaluate(self, *inputs: Array) -> Array:
        gate, up = inputs
        return np.asarray(gate * sigmoid(gate) * up)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        gate, up = inputs
        opening = sigmoid(gate)
        return [gradient * up * opening * (1 + gate * (1 - opening)), gradient * gate * opening]

    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [(1,)]
