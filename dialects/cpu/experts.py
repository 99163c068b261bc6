"""The kernels of a mixture of experts."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, result_def, var_operand_def

from npuc.dialects import llm
from npuc.dialects.cpu.base import RowOp, expect_floats
from npuc.dialects.cpu.derived import Derived, derived_from
from npuc.dialects.cpu.products import BlocksType, expect_matrices, format_of
from npuc.dialects.llm.experts import by_expert, by_slot_shape
from npuc.dialects.llm.primitives import sigmoid
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import Shape

PANEL = 32
"""The outputs whose weights are packed together."""


@derived_from(llm.TopKOp)
class TopKOp(RowOp, Derived):
    """`llm.top_k`.

    ```mlir
    %best, %indices = cpu.top_k %scores {k = 2} : tensor<4x2xf32>, tensor<4x2xi32>
    ```
    """

    name = "cpu.top_k"
    INDICES: ClassVar = ("indices",)
    result = result_def()
    indices = result_def()


@derived_from(llm.PickOp)
class PickOp(RowOp, Derived):
    """`llm.pick`.

    ```mlir
    %shares = cpu.pick %scores, %indices : tensor<4x2xf32>
    ```
    """

    name = "cpu.pick"
    BY_ROW: ClassVar = (0, 1)

    def check(self) -> None:
        expect_floats(self.operands[0], self.result)


@derived_from(llm.MixOp)
class MixOp(RowOp, Derived):
    """`llm.mix`.

    ```mlir
    %y = cpu.mix %by_slot, %shares : tensor<4x8xf32>
    ```
    """

    name = "cpu.mix"
    BY_ROW: ClassVar = (0, 1)


@irdl_op_definition
class IndexedMatMulOp(RowOp, TensorOp):
    """`llm.indexed_linear` with a constant matrix, or SwiGLU of those with a gate and an up matrix.

    It reads each chosen expert once, for all the rows that chose it. Each expert has `width`
    outputs, and then spare rows up to a whole panel: 32 rows, or 16 of each of two matrices. For
    weights in blocks, it rounds x as `cpu.quantize_rows` does.

    ```mlir
    %y = cpu.indexed_matmul %x, %indices, %gate, %up {experts = 1, width = 12} : tensor<4x2x12xf32>
    ```
    """

    name = "cpu.indexed_matmul"
    BY_ROW: ClassVar = (0, 1)
    MATRICES: ClassVar = (2, 3)
    input = operand_def()
    indices = operand_def()
    matrices = var_operand_def()
    experts = attr_def(IntegerAttr)
    width = attr_def(IntegerAttr)

    @property
    def kernel(self) -> str:
        return "indexed_matmul.swiglu" if self.matrices[1:] else "indexed_matmul"

    @property
    def kernel_options(self) -> dict[str, int]:
        return {"experts": self.option("experts")}

    def result_shape(self) -> Shape:
        require(len(self.matrices) in (1, 2), "it takes one matrix, or a gate and an up matrix")
        expect_matrices(self.matrices)
        expect_floats(self.input, self.result)
        experts, width = self.option("experts"), self.option("width")
        *slots, stored = by_slot_shape(self.input, self.matrices[0], self.indices, experts)
        padded = width + -width % (PANEL // len(self.matrices))
        require(width > 0 and stored == padded, f"each expert needs {padded} rows, not {stored}")
        return (*slots, width)

    def evaluate(self, *inputs: Array) -> Array:
        x, indices, *matrices = inputs
        if format_of(self.matrices[0]) != "f32":
            x = BlocksType().from_real(x.reshape(-1, x.shape[-1])).reshape(x.shape)
        stacks = (each.reshape(self.option("experts"), -1, x.shape[-1]) for each in matrices)
        y, *up = (by_expert(x, each[:, : self.option("width")].mT, indices) for each in stacks)
        return np.asarray(y * sigmoid(y) * up[0] if up else y)
