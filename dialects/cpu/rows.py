"""The kernels that work along each row: norms, RoPE, SwiGLU and changes of type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, cast

import numpy as np
from xdsl.dialects.builtin import FloatAttr, StringAttr
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

from npuc.dialects import llm, qdq
from npuc.dialects.cpu.base import RowOp, expect_floats, expect_one_encoding
from npuc.dialects.cpu.derived import Derived, derived_from
from npuc.dialects.llm.activations import gelu, gelu_tanh
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.dialects.llm.primitives import sigmoid
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context, Runnable
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import Shape, shape_of

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
}


@derived_from(llm.RmsNormOp)
class RmsNormOp(RowOp, Derived):
    """`llm.rms_norm`.

    ```mlir
    %y = cpu.rms_norm %x, %weight {epsilon = 1.0e-05} : tensor<4x8xf32>
    ```
    """

    name = "cpu.rms_norm"
    STRIDED: ClassVar = (0,)
    PACKED_FIRST: ClassVar = (1,)


@derived_from(llm.LayerNormOp)
class LayerNormOp(RowOp, Derived):
    """`llm.layer_norm`.

    ```mlir
    %y = cpu.layer_norm %x, %weight, %bias {epsilon = 1.0e-05} : tensor<4x8xf32>
    ```
    """

    name = "cpu.layer_norm"
    STRIDED: ClassVar = (0,)


@derived_from(llm.RopeOp)
class RopeOp(RowOp, Derived):
    """`llm.rope`.

    ```mlir
    %turned = cpu.rope %query, %cos, %sin : tensor<4x2x4xf32>
    ```
    """

    name = "cpu.rope"
    STRIDED: ClassVar = (0,)
    BY_ROW: ClassVar = (0, 1, 2)


@derived_from(llm.SwiGluOp)
class SwiGluOp(RowOp, Derived):
    """`llm.swiglu`.

    ```mlir
    %y = cpu.swiglu %gate, %up : tensor<4x16xf32>
    ```
    """

    name = "cpu.swiglu"
    STRIDED: ClassVar = (0, 1)
    BY_ROW: ClassVar = (0, 1)


class _PairOp(RowOp, Derived):
    BY_ROW: ClassVar = (0, 1)

    def check(self) -> None:
        super().check()
        left, right = self.operands
        if not llm.weight_of(right) or shape_of(right) != shape_of(left)[1:]:
            expect_shape("second operand", right, shape_of(left))


@derived_from(llm.AddOp)
class AddOp(_PairOp):
    """`llm.add` of two tensors of one shape, or of each row and a constant without that axis.

    ```mlir
    %z = cpu.add %x, %y : tensor<4x8xf32>
    ```
    """

    name = "cpu.add"
    FUNCTION: ClassVar = llm.AddOp.FUNCTION


@derived_from(llm.MulOp)
class MulOp(_PairOp):
    """`llm.mul`, of the same operands as `cpu.add` takes.

    ```mlir
    %z = cpu.mul %x, %y : tensor<4x8xf32>
    ```
    """

    name = "cpu.mul"
    FUNCTION: ClassVar = llm.MulOp.FUNCTION
    STRIDED: ClassVar = (0, 1)


@derived_from(qdq.DequantizeAddOp)
class DequantizeAddOp(RowOp, Derived):
    """`qdq.dequantize_add` of `[rows, width]` codes with one scale.

    ```mlir
    %y = cpu.dequantize_add %codes, %bias : tensor<4x8xf32>
    ```
    """

    name = "cpu.dequantize_add"

    def check(self) -> None:
        expect_floats(self.operands[1], self.result)
        expect_one_encoding(self.operands[0])
        expect_axes("operand", self.operands[0], "rows", "width")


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
        require(self.function.data in ACTIVATIONS, f"there is no function {self.function}")
        return shape_of(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return ACTIVATIONS[self.function.data](inputs[0])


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
        shape = expect_axes("operand", self.left, "rows", "width")
        if self.weight is not None:
            expect_shape("weight", self.weight, shape[1:])
        for role, value in (("second operand", self.right), *(("result", r) for r in self.results)):
            expect_shape(role, value, shape)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        total = inputs[0] + inputs[1]
        return [total, llm.RmsNormOp.evaluate(cast(llm.RmsNormOp, self), total, *inputs[2:])]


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
