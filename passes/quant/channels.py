"""Changing a tensor's channels through the weights that write and read it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeGuard

import attrs
import numpy as np
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.linearity import PassesScale
from npuc.dialects.interfaces.quantization import Multiplies, Projection
from npuc.ir.arrays import Array
from npuc.ir.rewriting import Build
from npuc.ir.tensors import OPEN, shape_of
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant.constants import float_weight, set_constant
from npuc.passes.quant.ranges import is_float


def has_float_weights(op: object) -> TypeGuard[Multiplies]:
    """Whether it multiplies floats by float constants, which a pass may then change."""
    return (
        isinstance(op, Multiplies)
        and is_float(op.input)
        and is_float(op.result)
        and all(float_weight(operand) is not None for operand in op.parameters)
    )


def is_adjustable(op: object) -> TypeGuard[Projection]:
    """Whether it is a float projection whose weight and bias are float constants."""
    return isinstance(op, Projection) and has_float_weights(op)


def multipliers_of(value: SSAValue) -> list[Multiplies]:
    """The ops with float weights that read `value`, experts included, if nothing else does."""
    readers = [u.operation for u in value.uses if u.index == 0 and has_float_weights(u.operation)]
    return readers if len(readers) == value.uses.get_length() else []


def readers_of(value: SSAValue) -> list[Projection]:
    """The adjustable projections that read `value`, if nothing else does."""
    readers = list(filter(is_adjustable, multipliers_of(value)))
    return readers if len(readers) == value.uses.get_length() else []


def sole_writer(value: SSAValue) -> Projection | None:
    """The adjustable projection whose outputs are the value's channels and go nowhere else."""
    op = value.owner
    if not value.has_one_use():
        return None
    if isinstance(op, llm.ReshapeOp) and _joins_heads(op.result, op.input):
        return sole_writer(op.input) if not isinstance(op.input.owner, llm.ReshapeOp) else None
    return op if is_adjustable(op) else None


def readers_of_heads(heads: SSAValue, past_gate: bool = False) -> list[Projection]:
    """The adjustable projections that read `[rows, heads, size]` joined, if nothing else does.

    With `past_gate`, an op may come between that passes a scale on, though not a rotation.
    """
    join = heads.get_user_of_unique_use()
    if not (isinstance(join, llm.ReshapeOp) and _joins_heads(heads, join.result)):
        return []
    use = join.result.get_unique_use()
    gate = use.operation if past_gate and use else None
    if use and isinstance(gate, llm.MulOp) and (use.index,) in gate.scale_routes():
        return readers_of(gate.result)
    return readers_of(join.result)


def _joins_heads(split: SSAValue, joined: SSAValue) -> bool:
    shape = shape_of(split)
    return len(shape) == 3 and shape_of(joined) == (shape[0], shape[1] * shape[2])


@attrs.frozen
class ScaleRoute:
    """The way from an op's result back to constants that can take a factor for each channel."""

    op: PassesScale
    operands: dict[int, ScaleRoute | None]
    """By index: a route that goes on, or None for a constant."""

    @staticmethod
    def to(value: SSAValue) -> ScaleRoute | None:
        """Only the value itself may have other readers, and they are the caller's to mend."""
        op = value.owner
        if not isinstance(op, PassesScale) or not is_float(value) or OPEN in shape_of(value)[1:]:
            return None
        for indices in op.scale_routes():
            varying = [at for at in indices if float_weight(op.operands[at]) is None]
            onward = {at: ScaleRoute.to_private(op.operands[at]) for at in varying}
            if all(onward.values()):
                return ScaleRoute(op, {at: onward.get(at) for at in indices})
        return None

    @staticmethod
    def to_private(value: SSAValue) -> ScaleRoute | None:
        return ScaleRoute.to(value) if value.has_one_use() else None

    @property
    def first_constant(self) -> SSAValue:
        index, route = next(iter(self.operands.items()))
        return route.first_constant if route else self.op.operands[index]

    def tied(self, sizes: Array) -> Array:
        """Channels that must share one factor each get the largest of their `sizes`."""
        sizes = self.op.tied(sizes)
        for index, route in self.operands.items():
            if route:
                sizes = route.tied(self.op.operand_factors(index, sizes)).reshape(sizes.shape)
        return sizes

    def scale(self, factors: Array) -> None:
        """Multiply the value's channels. The factors must be `tied`."""
        for index, route in self.operands.items():
            part = self.op.operand_factors(index, factors)
            if route:
                route.scale(part)
            else:
                multiply(self.op, index, part)


def change(op: Operation, index: int, function: Callable[[Weight], Weight]) -> None:
    """Replace the float constant at that operand with a function of it."""
    weight = float_weight(op.operands[index])
    assert weight is not None, "callers check this before they change anything"
    set_constant(op, index, function(weight))


def multiply(op: Operation, index: int, factors: Array) -> None:
    change(op, index, lambda weight: weight * from_array(np.asarray(factors, np.float32)))


def scale_inputs(op: Projection, factors: Array) -> None:
    multiply(op, op.MATRIX, factors.reshape(-1))


def rotate(op: Operation, index: int, axis: int, size: int, seed: int) -> None:
    change(op, index, lambda weight: Weight("rotate", (weight, axis, size, seed)))


def rotate_inputs(op: Multiplies, size: int, seed: int) -> None:
    rotate(op, op.MATRIX, 1, size, seed)


def rotate_outputs(op: Multiplies, size: int, seed: int) -> None:
    for index in range(1, 1 + len(op.parameters)):
        rotate(op, index, 0, size, seed)


def give_bias(op: Projection, values: Weight) -> None:
    name = op.result.name_hint and f"{op.result.name_hint}.bias"
    bias = llm.constant(Build.before(op), values, shape_of(op.weight)[:1], name=name)
    op.operands = [*op.operands, bias]


def add_to_bias(op: Projection, shift: Weight) -> None:
    """Have the projection add what it would make of `shift`."""
    matrix = float_weight(op.weight)
    assert matrix is not None
    if op.bias is None:
        give_bias(op, matrix @ shift)
    else:
        change(op, 2, lambda bias: bias + matrix @ shift)
