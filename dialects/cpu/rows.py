"""The kernels that work along each row: norms, RoPE, SwiGLU and changes of type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import FloatAttr, StringAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from npuc.dialects.cpu.base import RowOp, expect_floats, expect_one_encoding
from npuc.dialects.llm.activations import gelu, gelu_tanh, layer_norm
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.dialects.llm.primitives import sigmoid
from npuc.dialects.llm.weight import weight_of
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context, Runnable
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import Shape, shape_of

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
}


def _rows_shape(x: SSAValue, along_rows: SSAValue | None = None) -> Shape:
    shape = shape_of(x)
    require(len(shape) >= 2, "the operand must have rows, and at least one more axis")
    if along_rows is not None:
        expect_shape("weight", along_rows, shape[-1:])
    return shape


def _pair_shape(*values: SSAValue) -> Shape:
    expect_floats(*values)
    expect_shape("second operand", values[1], _rows_shape(values[0]))
    return shape_of(values[0])


def _normalized(x: Array, weight: Sequence[Array], epsilon: float) -> Array:
    normal = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)
    return np.asarray(normal * weight[0] if weight else normal)


@irdl_op_definition
class RmsNormOp(RowOp, TensorOp):
    """RMSNorm over the last axis.

    ```mlir
    %y = cpu.rms_norm %x, %weight {epsilon = 1.0e-05} : tensor<4x8xf32>
    ```
    """

    name = "cpu.rms_norm"
    PACKED_FIRST: ClassVar = (1,)
    STRIDED: ClassVar = (0,)
    input = operand_def()
    weight = opt_operand_def()
    epsilon = attr_def(FloatAttr)

    def result_shape(self) -> Shape:
        expect_floats(*self.operands, self.result)
        return _rows_shape(self.input, self.weight)

    def evaluate(self, *inputs: Array) -> Array:
        return _normalized(inputs[0], inputs[1:], self.option("epsilon"))


@irdl_op_definition
class LayerNormOp(RowOp, TensorOp):
    """LayerNorm over the last axis. The bias may be left out, or the weight too.

    ```mlir
    %y = cpu.layer_norm %x, %weight, %bias {epsilon = 1.0e-05} : tensor<4x8xf32>
    ```
    """

    name = "cpu.layer_norm"
    STRIDED: ClassVar = (0,)
    input = operand_def()
    affine = var_operand_def()
    epsilon = attr_def(FloatAttr)

    def result_shape(self) -> Shape:
        expect_floats(*self.operands, self.result)
        require(len(self.affine) <= 2, "it takes at most a weight and a bias")
        for value in self.affine:
            _rows_shape(self.input, value)
        return _rows_shape(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return layer_norm(inputs[0], self.option("epsilon"), *inputs[1:])


@irdl_op_definition
class ActivationOp(RowOp, TensorOp):
    """A `function` of each element: gelu, gelu_tanh, tanh or sigmoid.

    ```mlir
    %y = cpu.activation %x {function = "gelu"} : tensor<4x8xf32>
    ```
    """

    name = "cpu.activation"
    NAMED_BY: ClassVar = "function"
    STRIDED: ClassVar = (0,)
    input = operand_def()
    function = attr_def(StringAttr)

    def result_shape(self) -> Shape:
        expect_floats(self.input, self.result)
        require(self.function.data in _ACTIVATIONS, f"there is no function {self.function}")
        return _rows_shape(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return _ACTIVATIONS[self.function.data](inputs[0])


@irdl_op_definition
class AddOp(RowOp, TensorOp):
    """The sum of two tensors of one shape.

    ```mlir
    %z = cpu.add %x, %y : tensor<4x8xf32>
    ```
    """

    name = "cpu.add"
    BY_ROW: ClassVar = (0, 1)
    left = operand_def()
    right = operand_def()

    def result_shape(self) -> Shape:
        return _pair_shape(self.left, self.right, self.result)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] + inputs[1])


@irdl_op_definition
class MulOp(RowOp, TensorOp):
    """The product of two tensors of one shape, or of each row and one row without that axis.

    ```mlir
    %z = cpu.mul %x, %y : tensor<4x8xf32>
    ```
    """

    name = "cpu.mul"
    STRIDED: ClassVar = (0, 1)
    BY_ROW: ClassVar = (0, 1)
    left = operand_def()
    right = operand_def()

    def result_shape(self) -> Shape:
        if shape_of(self.right) != shape_of(self.left)[1:]:
            return _pair_shape(self.left, self.right, self.result)
        expect_floats(*self.operands, self.result)
        require(weight_of(self.right), "a single row must be a constant")
        return _rows_shape(self.left)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] * inputs[1])


@irdl_op_definition
class AddRmsNormOp(RowOp, Runnable):
    """A residual sum and its RMSNorm, in one pass over the rows.

    ```mlir
    %sum, %normal = cpu.add_rms_norm %x, %y, %weight {epsilon = 1.0e-05}
        : tensor<4x8xf32>, tensor<4x8xf32>
    ```
    """

    name = "cpu.add_rms_norm"
    PACKED_FIRST: ClassVar = (2,)
    BY_ROW: ClassVar = (0, 1)
    left = operand_def()
    right = operand_def()
    weight = opt_operand_def()
    epsilon = attr_def(FloatAttr)
    sum = result_def()
    normal = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        expect_floats(*self.operands, *self.results)
        expect_axes("operand", self.left, "rows", "width")
        shape = _rows_shape(self.left, self.weight)
        for role, value in (("second operand", self.right), *(("result", r) for r in self.results)):
            expect_shape(role, value, shape)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        total = inputs[0] + inputs[1]
        return [total, _normalized(total, inputs[2:], self.option("epsilon"))]


@irdl_op_definition
class RopeOp(RowOp, TensorOp):
    """Rotary position embedding, as `llm.rope` defines it.

    ```mlir
    %turned = cpu.rope %query, %cos, %sin : tensor<4x2x4xf32>
    ```
    """

    name = "cpu.rope"
    STRIDED: ClassVar = (0,)
    BY_ROW: ClassVar = (0, 1, 2)
    input = operand_def()
    cos = operand_def()
    sin = operand_def()

    def result_shape(self) -> Shape:
        expect_floats(*self.operands, self.result)
        rows, heads, size = expect_axes("operand", self.input, "rows", "heads", "size")
        require(size % 2 == 0, f"the head size must be even, not {size}")
        for table in (self.cos, self.sin):
            expect_shape("cosines and sines", table, (rows, size // 2))
        return (rows, heads, size)

    def evaluate(self, *inputs: Array) -> Array:
        low, high = np.split(inputs[0], 2, axis=-1)
        turned = (low + 1j * high) * (inputs[1] + 1j * inputs[2])[:, None]
        return np.concatenate([turned.real, turned.imag], axis=-1)


@irdl_op_definition
class SwiGluOp(RowOp, TensorOp):
    """gate × sigmoid(gate) × up.

    ```mlir
    %y = cpu.swiglu %gate, %up : tensor<4x16xf32>
    ```
    """

    name = "cpu.swiglu"
    STRIDED: ClassVar = (0, 1)
    BY_ROW: ClassVar = (0, 1)
    gate = operand_def()
    up = operand_def()

    def result_shape(self) -> Shape:
        return _pair_shape(self.gate, self.up, self.result)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] * sigmoid(inputs[0]) * inputs[1])


@irdl_op_definition
class QuantizeOp(RowOp, TensorOp):
    """Stores floats in the result's type: codes with one scale, f16, or f32, which is a copy.

    ```mlir
    %codes = cpu.quantize %x : tensor<4x8x!qdq.q<u16, scale 0.001, offset -32768>>
    ```
    """

    name = "cpu.quantize"
    STRIDED: ClassVar = (0,)
    input = operand_def()

    def result_shape(self) -> Shape:
        expect_floats(self.input)
        expect_one_encoding(self.result)
        return shape_of(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]


@irdl_op_definition
class DequantizeOp(RowOp, TensorOp):
    """The float32 values of codes with one scale, or of f16.

    ```mlir
    %x = cpu.dequantize %codes : tensor<4x8xf32>
    ```
    """

    name = "cpu.dequantize"
    input = operand_def()

    def result_shape(self) -> Shape:
        expect_floats(self.result)
        expect_one_encoding(self.input)
        return shape_of(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]


@irdl_op_definition
class DequantizeAddOp(RowOp, TensorOp):
    """DequantizeAdd: the values of `[rows, width]` codes, plus a float bias.

    ```mlir
    %y = cpu.dequantize_add %codes, %bias : tensor<4x8xf32>
    ```
    """

    name = "cpu.dequantize_add"
    input = operand_def()
    bias = operand_def()

    def result_shape(self) -> Shape:
        expect_floats(self.bias, self.result)
        expect_one_encoding(self.input)
        expect_axes("operand", self.input, "rows", "width")
        return _rows_shape(self.input, self.bias)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] + inputs[1])
