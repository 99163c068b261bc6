"""Mixtures of experts: choosing by score, a linear layer for each choice, and their weighted sum.

A row's choices are its *slots*. What the experts compute is `[rows, slots, width]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, i32
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, result_def

from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.interfaces.linearity import PassesRotation
from npuc.dialects.interfaces.quantization import IndexedProjection, MovesCodes
from npuc.dialects.interfaces.structure import Chooses, Mixes, Product, WholeModule
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.ir.arrays import Array
from npuc.ir.ops import require
from npuc.ir.tensors import Shape, describe, element_of, shape_of


def _expect_indices(indices: SSAValue) -> Shape:
    require(element_of(indices) == i32, f"the indices must be i32, not {element_of(indices)}")
    return expect_axes("indices", indices, "rows", "slots")


def _checked(indices: Array, count: int) -> Array:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise ValueError(f"an index is not from 0 to {count - 1}")
    return indices


def _scattered(gradient: Array, indices: Array, like: Array) -> Array:
    whole = np.zeros_like(like)
    np.add.at(whole, (np.arange(len(like))[:, None], indices), gradient)
    return whole


def by_slot_shape(x: SSAValue, weight: SSAValue, indices: SSAValue, experts: int) -> Shape:
    stacked, inputs = expect_axes("weight", weight, "experts × outputs", "inputs")
    rows, slots = _expect_indices(indices)
    require(
        experts > 0 and stacked % experts == 0,
        f"the weight's {stacked} rows do not divide among {experts} experts",
    )
    allowed = (rows, inputs), (rows, slots, inputs)
    require(
        (shape := shape_of(x)) in allowed,
        f"the operand must be {' or '.join(map(describe, allowed))}, not {describe(shape)}",
    )
    return (rows, slots, stacked // experts)


def by_expert(x: Array, matrices: Array, indices: Array) -> Array:
    """Each slot's row of x times its expert's matrix, of `matrices[experts, inputs, outputs]`."""
    y = np.empty((*indices.shape, matrices.shape[2]), np.result_type(x, matrices))
    for expert in np.unique(_checked(indices, len(matrices))):
        rows, slots = np.nonzero(indices == expert)
        y[rows, slots] = (x[rows] if x.ndim == 2 else x[rows, slots]) @ matrices[expert]
    return y


@irdl_op_definition
class TopKOp(Chooses, MovesCodes, Differentiable):
    """Each row's `k` largest scores, largest first, and their indices.

    Of equal scores the later comes first, as on the NPU.

    ```mlir
    %best, %indices = llm.top_k %scores {k = 2} : tensor<?x2xf32>, tensor<?x2xi32>
    ```
    """

    name = "llm.top_k"
    INDICES: ClassVar = ("indices",)
    scores = operand_def()
    k = attr_def(IntegerAttr)
    result = result_def()
    indices = result_def()

    def result_shape(self) -> Shape:
        rows, count = expect_axes("scores", self.scores, "rows", "choices")
        require(0 < self.option("k") <= count, f"k must be from 1 to {count}")
        return (rows, self.option("k"))

    def evaluate(self, *inputs: Array) -> tuple[Array, Array]:  # type: ignore[override]
        indices = np.argsort(inputs[0], kind="stable")[:, : -self.option("k") - 1 : -1]
        return np.take_along_axis(inputs[0], indices, 1), indices

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [_scattered(gradient, self.evaluate(*inputs)[1], inputs[0])]


@irdl_op_definition
class PickOp(MovesCodes, Differentiable):
    """From each row, the elements at that row's own indices.

    ```mlir
    %shares = llm.pick %scores, %indices : tensor<?x2xf32>
    ```
    """

    name = "llm.pick"
    input = operand_def()
    indices = operand_def()

    def result_shape(self) -> Shape:
        rows, _ = expect_axes("operand", self.input, "rows", "choices")
        expect_shape("indices", self.indices, (rows, _expect_indices(self.indices)[1]))
        return shape_of(self.indices)

    def evaluate(self, *inputs: Array) -> Array:
        return np.take_along_axis(inputs[0], _checked(inputs[1], inputs[0].shape[1]), 1)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [_scattered(gradient, inputs[1], inputs[0])]


@irdl_op_definition
class IndexedLinearOp(IndexedProjection, Differentiable, WholeModule, Product):
    """For each row and slot, x · weightᵀ with the weight of the expert that the slot names.

    The weight is `[experts × outputs, inputs]`: one expert's rows after another's. x is
    `[rows, inputs]`, or `[rows, slots, inputs]` if each slot has its own.

    ```mlir
    %y = llm.indexed_linear %x, %weight, %indices {experts = 4} : tensor<?x2x4xf32>
    ```
    """

    name = "llm.indexed_linear"

    def result_shape(self) -> Shape:
        return by_slot_shape(self.input, self.weight, self.indices, self.count)

    def evaluate(self, *inputs: Array) -> Array:
        x, weight, indices = inputs
        return by_expert(x, weight.reshape(self.count, -1, x.shape[-1]).mT, indices)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        x, weight, indices = inputs
        by_slot = by_expert(gradient, weight.reshape(self.count, -1, x.shape[-1]), indices)
        return [by_slot if x.ndim == 3 else by_slot.sum(axis=1)]


@irdl_op_definition
class MixOp(Mixes, PassesRotation, Differentiable, WholeModule):
    """The sum over each row's slots of what the slot holds, times its share.

    ```mlir
    %y = llm.mix %by_slot, %shares : tensor<?x8xf32>
    ```
    """

    name = "llm.mix"

    def result_shape(self) -> Shape:
        rows, slots, width = expect_axes("operand", self.input, "rows", "slots", "width")
        expect_shape("shares", self.shares, (rows, slots))
        return (rows, width)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray((inputs[1][:, None] @ inputs[0])[:, 0])

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        x, shares = inputs
        return [shares[..., None] * gradient[:, None], (x @ gradient[..., None])[..., 0]]

    def rotated_operands(self) -> Sequence[int]:
        return (0,)
