"""The kernels that read packed weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from xdsl.dialects.builtin import StringAttr, f16, f32, i32
from xdsl.ir import ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import attr_def, irdl_attr_definition, irdl_op_definition, operand_def

from npuc.dialects import blocks, llm
from npuc.dialects.cpu.base import RowOp, expect_floats
from npuc.dialects.cpu.derived import Derived, derived_from
from npuc.dialects.cpu.rows import ACTIVATIONS
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.dialects.llm.primitives import sigmoid
from npuc.dialects.llm.weight import weight_of
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import QuantizedElement, Shape, element_of, shape_of


@irdl_attr_definition
class BlocksType(ParametrizedAttribute, TypeAttribute, QuantizedElement):
    """An element of a row that is held as 8-bit codes, with a float scale for each 32 of them.

    ```mlir
    tensor<4x64x!cpu.blocks>
    ```
    """

    name = "cpu.blocks"

    @property
    def storage(self) -> np.dtype[Any]:
        """The interpreter holds the numbers that the codes stand for."""
        return np.dtype(np.float32)

    def to_real(self, codes: Array) -> Array:
        return codes

    def from_real(self, real: Array) -> Array:
        runs = blocks.split(real)
        peaks = np.abs(runs).max(-1, keepdims=True)
        inverses = np.divide(127, peaks, out=np.zeros_like(peaks), where=peaks > 2.0**-100)
        rounded = np.rint(runs * inverses) * (peaks * np.float32(1 / 127))
        return np.asarray(rounded.reshape(len(real), -1)[:, : real.shape[1]])

    def check_shape(self, shape: Shape) -> None:
        require(len(shape) == 2, "a tensor of blocks must be [rows, width]")


def format_of(matrix: SSAValue) -> str:
    """How a constant matrix is stored: `q8_0`, `q4_0` or `f32`."""
    weight = weight_of(matrix)
    held = blocks.blocks_of(weight) if weight else None
    return held[1] if held else "f32"


def _expect_matrix(matrix: SSAValue) -> Shape:
    require(weight_of(matrix), "the matrix must be an llm.weight")
    expect_floats(matrix)
    return expect_axes("matrix", matrix, "outputs", "inputs")


def expect_matrices(matrices: Sequence[SSAValue]) -> Shape:
    """The shape of constants that are packed as one."""
    shape, format = _expect_matrix(matrices[0]), format_of(matrices[0])
    for other in matrices[1:]:
        require(_expect_matrix(other) == shape, "the matrices must have one shape")
        require(format_of(other) == format, "the matrices must have one format")
    return shape


def _product_shape(x: SSAValue, matrices: Sequence[SSAValue]) -> Shape:
    outputs, inputs = expect_matrices(matrices)
    rows, _ = expect_axes("operand", x, "rows", "inputs")
    expect_shape("operand", x, (rows, inputs))
    format = format_of(matrices[0])
    element = f32 if format == "f32" else BlocksType()
    require(element_of(x) == element, f"a {format} matrix takes rows of {element}")
    return (rows, outputs)


@derived_from(llm.EmbeddingOp)
class EmbeddingOp(RowOp, Derived):
    """`llm.embedding` in a constant table.

    ```mlir
    %x = cpu.embedding %table, %tokens : tensor<4x8xf32>
    ```
    """

    name = "cpu.embedding"
    MATRICES: ClassVar = (0,)
    BY_ROW: ClassVar = (1,)

    def check(self) -> None:
        table, tokens = self.operands
        require(element_of(tokens) == i32, "the tokens must be i32")
        expect_axes("tokens", tokens, "rows")
        expect_floats(self.result)
        _expect_matrix(table)


@irdl_op_definition
class QuantizeRowsOp(RowOp, TensorOp):
    """Rounds rows to 8-bit blocks, for a product with Q8_0 or Q4_0 weights.

    ```mlir
    %blocks = cpu.quantize_rows %x : tensor<4x8x!cpu.blocks>
    ```
    """

    name = "cpu.quantize_rows"
    STRIDED: ClassVar = (0,)
    input = operand_def()

    def result_shape(self) -> Shape:
        expect_floats(self.input)
        require(element_of(self.result) == BlocksType(), "the result must be of !cpu.blocks")
        return shape_of(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]


@derived_from(llm.LinearOp)
class MatMulOp(RowOp, Derived):
    """`llm.linear` with a constant matrix.

    If the matrix is `from_blocks(…)`, x is the result of `cpu.quantize_rows`.

    ```mlir
    %y = cpu.matmul %x, %matrix, %bias : tensor<4x16xf32>
    ```
    """

    name = "cpu.matmul"
    MATRICES: ClassVar = (1,)

    def check(self) -> None:
        _product_shape(self.operands[0], self.operands[1:2])
        expect_floats(*self.operands[2:], self.result)


@derived_from(llm.LinearOp)
class MatMulActivationOp(RowOp, Derived):
    """`cpu.matmul` of blocks, then the `function` gelu or gelu_tanh, rounded to blocks again.

    ```mlir
    %y = cpu.matmul_activation %blocks, %matrix, %bias {function = "gelu"}
        : tensor<4x16x!cpu.blocks>
    ```
    """

    name = "cpu.matmul_activation"
    MATRICES: ClassVar = (1,)
    NAMED_BY: ClassVar = "function"
    FUNCTIONS: ClassVar = ("gelu", "gelu_tanh")
    function = attr_def(StringAttr)

    def check(self) -> None:
        _product_shape(self.operands[0], self.operands[1:2])
        expect_floats(*self.operands[2:])
        ends = {element_of(self.operands[0]), element_of(self.result)}
        require(ends == {BlocksType()}, "its operand and its result must be of !cpu.blocks")
        require(self.function.data in self.FUNCTIONS, "its function must be gelu or gelu_tanh")

    def evaluate(self, *inputs: Array) -> Array:
        return ACTIVATIONS[self.function.data](super().evaluate(*inputs))


@derived_from(llm.LowRankOp)
class LowRankOp(RowOp, Derived):
    """`llm.low_rank` with float16 factors, which need not be constants.

    ```mlir
    %adapted = cpu.low_rank %y, %x, %down, %up : tensor<4x16xf32>
    ```
    """

    name = "cpu.low_rank"
    BY_ROW: ClassVar = (0, 1)
    STRIDED: ClassVar = (0, 1)

    def check(self) -> None:
        expect_floats(*self.operands[:2], self.result)
        require({*map(element_of, self.operands[2:])} == {f16}, "its factors must be f16")


@irdl_op_definition
class MatMulSwiGluOp(RowOp, TensorOp):
    """SwiGLU of the products with two constant matrices. The products are never stored.

    ```mlir
    %y = cpu.matmul_swiglu %x, %gate, %up : tensor<4x16xf32>
    ```
    """

    name = "cpu.matmul_swiglu"
    MATRICES: ClassVar = (1, 2)
    input = operand_def()
    gate = operand_def()
    up = operand_def()

    def result_shape(self) -> Shape:
        expect_floats(self.result)
        return _product_shape(self.input, [self.gate, self.up])

    def evaluate(self, *inputs: Array) -> Array:
        gate, up = (inputs[0] @ matrix.T for matrix in inputs[1:])
        return np.asarray(gate * sigmoid(gate) * up)
