"""LayerNorm, and the activations other than the sigmoid."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import FloatAttr, StringAttr
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, var_operand_def

from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.interfaces.linearity import EndsInGain, PassesScale
from npuc.dialects.interfaces.quantization import HasEncodings, OperandRole
from npuc.dialects.interfaces.structure import Normalization
from npuc.dialects.llm.layers import by_last_axis, expect_shape
from npuc.dialects.llm.primitives import UnaryOp
from npuc.ir.arrays import Array
from npuc.ir.ops import require
from npuc.ir.tensors import Shape, shape_of

# Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf. NumPy has no erf of its own.
_ERF_RATE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def gelu(x: Array) -> Array:
    z = np.abs(x) / math.sqrt(2)
    tail = np.polyval(_ERF_TERMS, 1 / (1 + _ERF_RATE * z)) * np.exp(-z * z) / 2
    return np.asarray(x * np.where(x < 0, tail, 1 - tail), x.dtype)


def gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)


def layer_norm(x: Array, epsilon: float, *affine: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    y = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon)
    y = y * affine[0] if affine else y
    return np.asarray(y + affine[1] if affine[1:] else y)


@irdl_op_definition
class LayerNormOp(Normalization, EndsInGain, PassesScale, Differentiable, HasEncodings):
    """(x − mean) / √(variance + epsilon) over the last axis, times a weight and plus a bias.

    The bias may be left out, or both.

    ```mlir
    %y = llm.layer_norm %x, %weight, %bias {epsilon = 1.0e-05} : tensor<?x8xf32>
    ```
    """

    name = "llm.layer_norm"
    input = operand_def()
    affine = var_operand_def()
    epsilon = attr_def(FloatAttr)

    def result_shape(self) -> Shape:
        shape = shape_of(self.input)
        require(shape, "the operand needs an axis to normalize")
        require(self.option("epsilon") >= 0, "epsilon cannot be negative")
        require(len(self.affine) <= 2, "it takes at most a weight and a bias")
        for role, value in zip(("weight", "bias"), self.affine, strict=False):
            expect_shape(role, value, shape[-1:])
        return shape

    def evaluate(self, *inputs: Array) -> Array:
        return layer_norm(inputs[0], self.option("epsilon"), *inputs[1:])

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        x, epsilon = inputs[0], self.option("epsilon")
        g, normal = gradient * inputs[1] if self.affine else gradient, layer_norm(x, epsilon)
        g = g - g.mean(-1, keepdims=True) - normal * (g * normal).mean(-1, keepdims=True)
        return [g / np.sqrt(x.var(-1, keepdims=True) + epsilon)]

    def operand_role(self, index: int) -> OperandRole:
        return OperandRole.FACTOR if index == 1 else OperandRole.PLAIN

    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [range(1, len(self.operands))] if self.affine else []

    def operand_factors(self, index: int, factors: Array) -> Array:
        return by_last_axis(factors)

    def tied(self, sizes: Array) -> Array:
        return np.broadcast_to(by_last_axis(sizes), sizes.shape)


@irdl_op_definition
class GeluOp(UnaryOp):
    """x times the standard normal distribution's Φ(x), element by element.

    With `approximate = "tanh"`, it is GPT-2's formula, which is never more than 0.0005 away.

    ```mlir
    %y = llm.gelu %x {approximate = "tanh"} : tensor<4x8xf32>
    ```
    """

    name = "llm.gelu"
    approximate = opt_attr_def(StringAttr)

    @property
    def uses_tanh(self) -> bool:
        return bool(self.option("approximate") == "tanh")

    def result_shape(self) -> Shape:
        form = self.option("approximate", "none")
        require(form in ("none", "tanh"), 'approximate must be "none" or "tanh"')
        return shape_of(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return (gelu_tanh if self.uses_tanh else gelu)(inputs[0])


@irdl_op_definition
class TanhOp(UnaryOp):
    """The hyperbolic tangent, element by element.

    ```mlir
    %y = llm.tanh %x : tensor<4x8xf32>
    ```
    """

    name = "llm.tanh"

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(np.tanh(inputs[0]))


@irdl_op_definition
class SoftCapOp(UnaryOp):
    """limit × tanh(x / limit), element by element: nearly x near zero, and never past the limit.

    ```mlir
    %y = llm.soft_cap %x {limit = 30.0} : tensor<4x8xf32>
    ```
    """

    name = "llm.soft_cap"
    limit = attr_def(FloatAttr)

    def result_shape(self) -> Shape:
        require(self.option("limit") > 0, "the limit must be positive")
        return shape_of(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        limit = self.option("limit")
        return np.asarray(limit * np.tanh(inputs[0] / limit))
