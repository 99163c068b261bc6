"""Changing a tensor's channels through the weights that write and read it."""

from collections.abc import Callable

import numpy as np
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.ir.arrays import Array
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant.constants import float_weight, set_constant
from npuc.passes.quant.ranges import is_float


def is_adjustable(op: object) -> bool:
    """Whether it is a float projection whose weight and bias are float constants."""
    return (
        isinstance(op, llm.LinearOp)
        and is_float(op.input)
        and is_float(op.result)
        and all(float_weight(operand) is not None for operand in op.operands[1:])
    )


def readers_of(value: SSAValue) -> list[llm.LinearOp]:
    """The adjustable projections that read `value`, if nothing else does."""
    users = [use.operation for use in value.uses if use.index == 0]
    readers = [op for op in users if isinstance(op, llm.LinearOp) and is_adjustable(op)]
    return readers if len(readers) == len(list(value.uses)) else []


def sole_writer(value: SSAValue) -> llm.LinearOp | None:
    """The adjustable projection whose outputs are the value's channels and go nowhere else."""
    op = value.owner
    if not value.has_one_use():
        return None
    if isinstance(op, llm.ReshapeOp) and _joins_heads(op.result, op.input):
        return sole_writer(op.input) if not isinstance(op.input.owner, llm.ReshapeOp) else None
    return op if isinstance(op, llm.LinearOp) and is_adjustable(op) else None


def readers_of_heads(heads: SSAValue) -> list[llm.LinearOp]:
    """The adjustable projections that read `[rows, heads, size]` joined, if nothing else does."""
    join = heads.get_user_of_unique_use()
    if isinstance(join, llm.ReshapeOp) and _joins_heads(heads, join.result):
        return readers_of(join.result)
    return []


def _joins_heads(split: SSAValue, joined: SSAValue) -> bool:
    shape = shape_of(split)
    return len(shape) == 3 and shape_of(joined) == (shape[0], shape[1] * shape[2])


def change(op: Operation, index: int, function: Callable[[Weight], Weight]) -> None:
    """Replace the float constant at that operand with a function of it."""
    weight = float_weight(op.operands[index])
    assert weight is not None, "callers check this before they change anything"
    set_constant(op, index, function(weight))


def scale_inputs(op: llm.LinearOp | llm.RmsNormOp, factors: Array) -> None:
    """Multiply a projection's columns, or a norm's weight."""
    change(op, 1, lambda weight: weight * from_array(factors.astype(np.float32).reshape(-1)))


def scale_outputs(op: llm.LinearOp, factors: Array) -> None:
    column = from_array(factors.astype(np.float32).reshape(-1, 1))
    change(op, 1, lambda weight: weight * column)
    if op.bias is not None:
        change(op, 2, lambda bias: bias * column.reshape([factors.size]))


def rotate_inputs(op: llm.LinearOp, size: int, seed: int) -> None:
    change(op, 1, lambda weight: Weight("rotate", (weight, 1, size, seed)))


def rotate_outputs(op: llm.LinearOp | llm.EmbeddingOp, size: int, seed: int) -> None:
    if isinstance(op, llm.EmbeddingOp):
        change(op, 0, lambda table: Weight("rotate", (table, 1, size, seed)))
        return
    for index in range(1, len(op.operands)):
        change(op, index, lambda weight: Weight("rotate", (weight, 0, size, seed)))
