"""What the CPU's lowerings write with: kernel calls, and views of their results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import f32, i32
from xdsl.ir import Operation, SSAValue

from npuc.dialects import cpu, llm
from npuc.dialects.cpu.base import has_one_encoding
from npuc.dialects.cpu.products import format_of
from npuc.dialects.cpu.strided import MOST_AXES
from npuc.dialects.interfaces.state import Carrying
from npuc.ir.diagnostics import RefusalError
from npuc.ir.graphs import users
from npuc.ir.locations import at_op
from npuc.ir.ops import TensorOp, is_index
from npuc.ir.rewriting import Build, replace
from npuc.ir.tensors import Shape, element_of, is_integer, shape_of
from npuc.ir.weights import from_array
from npuc.passes.steps.marks import marks_of
from npuc.targets.lowering import TargetRewriter, why_not_lowered


def why_not_on_cpu(op: Operation) -> str | None:
    """What keeps the CPU from running this op, if anything does."""
    if op.dialect_name() == "cpu" or isinstance(op, llm.WeightOp):
        return None
    if reason := why_not_lowered(op, "cpu"):
        return reason
    values = (
        [op.table, op.result] if isinstance(op, llm.EmbeddingOp) else [*op.operands, *op.results]
    )
    if isinstance(op, Carrying):
        values.remove(op.operands[-1])
    if isinstance(op, llm.TopKOp | llm.PickOp | llm.IndexedLinearOp):
        values.remove(op.indices)
    values = [value for value in values if not is_held_as_float(value)]
    if any(map(is_integer, values)):
        return "the CPU has no kernels for integers that are not quantized"
    if stranger := next((v for v in values if not (has_one_encoding(v) or llm.weight_of(v))), None):
        return f"the CPU cannot convert {element_of(stranger)}"
    if any(len(shape_of(value)) > MOST_AXES for value in values):
        return f"the CPU's kernels take at most {MOST_AXES} axes"
    return None


def is_held_as_float(value: SSAValue) -> bool:
    """A plugin's indices that are only cast to floats are floats all along, on the CPU."""
    casts = (isinstance(op, llm.CastOp) and not is_integer(op.result) for op in users(value))
    is_foreign = is_index(value) and not isinstance(value.owner, llm.TopKOp | cpu.TopKOp)
    return is_foreign and is_integer(value) and all(casts)


class CpuRewriter(TargetRewriter):
    """Adds kernel calls in the place of one op."""

    def __init__(self, op: Operation) -> None:
        super().__init__(op)
        self.build, self._marks = Build.before(op), marks_of(op)

    def replace_with(self, op: Operation, results: Sequence[SSAValue]) -> None:
        if len(results) != len(op.results):
            count = f"{len(results)} of {len(op.results)} results"
            raise RefusalError(at_op(op, f"the lowering of {op.name} for the CPU gave {count}"))
        replace(op, *map(self.view, results, map(shape_of, op.results)))
        self.has_done_action = True

    def __call__(self, kind: type[TensorOp], *operands: SSAValue, **options: Any) -> SSAValue:
        return self.build(kind, *operands, **{"element": f32, **options, **self._marks})

    def view(self, x: SSAValue, shape: Shape, start: int | None = None) -> SSAValue:
        if shape_of(x) == shape:
            return x
        return self.build(cpu.ViewOp, x, shape=shape, start=start)

    def as_matrix(self, x: SSAValue) -> SSAValue:
        """`[rows, last axis]`."""
        *outer, width = shape_of(x) or (1,)
        return self.view(x, (math.prod(outer), width))

    def as_rows(self, x: SSAValue) -> SSAValue:
        return x if len(shape_of(x)) >= 2 else self.as_matrix(x)

    def operand_for(self, x: SSAValue, matrix: SSAValue) -> SSAValue:
        """`x` as a product with this matrix takes it."""
        rows = self.as_matrix(x)
        if format_of(matrix) == "f32":
            return rows
        name = x.name_hint and f"{x.name_hint}.blocks"
        return self(cpu.QuantizeRowsOp, rows, element=cpu.BlocksType(), name=name)

    def number(self, value: float) -> SSAValue:
        return llm.constant(self.build, from_array(np.array(value, np.float32)), ())

    def integers(self, values: list[int]) -> SSAValue:
        return llm.constant(self.build, from_array(np.array(values, np.int32)), [len(values)], i32)

    def strided(
        self, function: str, shape: Shape, *reads: tuple[SSAValue, list[int]], **options: int | None
    ) -> SSAValue:
        operands, strides = zip(*reads, strict=True)
        return self(
            cpu.StridedOp, *operands, shape=shape, function=function, strides=strides, **options
        )

    def elementwise(self, function: str, shape: Shape, *operands: SSAValue) -> SSAValue:
        return self.strided(
            function, shape, *((x, [*strides_of(x, len(shape)), 0]) for x in operands)
        )

    def reduce(self, function: str, x: SSAValue, axis: int) -> SSAValue:
        shape, strides = list(shape_of(x)), strides_of(x)
        depth, shape[axis] = shape[axis], 1
        return self.strided(function, tuple(shape), (x, [*strides, strides[axis]]), depth=depth)

    def product(self, left: SSAValue, right: SSAValue, shape: Shape, transposed: bool) -> SSAValue:
        """`left` times `right`, or times its transpose, where neither need be constant."""
        *outer, row, along = strides_of(left, len(shape))
        *others, down, column = strides_of(right, len(shape))
        down, column = (column, down) if transposed else (down, column)
        reads = (left, [*outer, row, 0, along]), (right, [*others, 0, column, down])
        return self.strided("dot", shape, *reads, depth=shape_of(left)[-1])


def strides_of(x: SSAValue, rank: int = 0) -> list[int]:
    """A dense tensor's strides, broadcast to `rank` axes."""
    shape = shape_of(x)
    own = [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]
    return [0] * (rank - len(shape)) + own
