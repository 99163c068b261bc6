"""The kernel calls for each llm and qdq op, on float32 operands."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from xdsl.dialects.builtin import f32, i32
from xdsl.ir import Operation, SSAValue

from npuc.dialects import cpu, llm, qdq
from npuc.dialects.cpu.base import has_one_encoding
from npuc.dialects.cpu.products import format_of
from npuc.dialects.cpu.strided import MOST_AXES
from npuc.dialects.step.ops import MaskOp
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build
from npuc.ir.tensors import Shape, element_of, is_integer, shape_of
from npuc.ir.weights import from_array
from npuc.passes.steps.marks import marks_of

CONVERSIONS = (qdq.QuantizeOp, qdq.DequantizeOp, qdq.ConvertOp, llm.CastOp)
CACHE_AXES = (2, 1)
"""The token axes of keys and of values that the attention kernel reads."""


def why_not_on_cpu(op: Operation) -> str | None:
    """What keeps the CPU from running this op, if anything does."""
    if op.dialect_name() == "cpu":
        return None
    if op.dialect_name() not in ("llm", "qdq"):
        return "the CPU has no kernel for it"
    values = [*op.operands, *op.results]
    if isinstance(op, llm.EmbeddingOp):
        if llm.weight_of(op.table) is None or element_of(values.pop(1)) != i32:
            return "the CPU looks up only i32 tokens, in a constant table"
    elif isinstance(op, llm.CachedAttentionOp):
        if not isinstance(op.mask.owner, MaskOp):
            return "the CPU's attention takes only a step's own mask, before outline"
        if op.token_axes != CACHE_AXES:
            return "the CPU's attention needs bind-kv-cache{keys=columns values=rows}"
    if any(map(is_integer, values)):
        return "the CPU has no kernels for integers that are not quantized"
    if stranger := next((v for v in values if not (has_one_encoding(v) or llm.weight_of(v))), None):
        return f"the CPU cannot convert {element_of(stranger)}"
    if any(len(shape_of(value)) > MOST_AXES for value in values):
        return f"the CPU's kernels take at most {MOST_AXES} axes"
    return None


class Calls:
    """Adds kernel calls in the place of one op."""

    def __init__(self, op: Operation) -> None:
        self.build, self._marks = Build.before(op), marks_of(op)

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
            function, shape, *((x, [*_strides(x, len(shape)), 0]) for x in operands)
        )

    def reduce(self, function: str, x: SSAValue, axis: int) -> SSAValue:
        shape, strides = list(shape_of(x)), _strides(x)
        depth, shape[axis] = shape[axis], 1
        return self.strided(function, tuple(shape), (x, [*strides, strides[axis]]), depth=depth)

    def product(self, left: SSAValue, right: SSAValue, shape: Shape, transposed: bool) -> SSAValue:
        """`left` times `right`, or times its transpose, where neither need be constant."""
        *outer, row, along = _strides(left, len(shape))
        *others, down, column = _strides(right, len(shape))
        down, column = (column, down) if transposed else (down, column)
        reads = (left, [*outer, row, 0, along]), (right, [*others, 0, column, down])
        return self.strided("dot", shape, *reads, depth=shape_of(left)[-1])


def _strides(x: SSAValue, rank: int = 0) -> list[int]:
    """A dense tensor's strides, broadcast to `rank` axes."""
    shape = shape_of(x)
    own = [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]
    return [0] * (rank - len(shape)) + own


def lower(op: TensorOp) -> SSAValue:
    """The value that replaces the op's result."""
    calls = Calls(op)
    return calls.view(_layer(op, calls) or _primitive(op, calls), shape_of(op.result))


def _layer(op: TensorOp, calls: Calls) -> SSAValue | None:
    """The ops that have kernels of their own."""
    match op:
        case llm.EmbeddingOp():
            tokens = calls.view(op.tokens, (math.prod(shape_of(op.tokens)),))
            return calls(cpu.EmbeddingOp, op.table, tokens)
        case llm.LinearOp() if llm.weight_of(op.weight):
            return calls(cpu.MatMulOp, calls.operand_for(op.input, op.weight), *op.operands[1:])
        case llm.RmsNormOp():
            x = calls.as_rows(op.input)
            return calls(cpu.RmsNormOp, x, *op.operands[1:], epsilon=op.epsilon)
        case llm.RopeOp():
            return calls(cpu.RopeOp, *op.operands)
        case llm.SwiGluOp():
            return calls(cpu.SwiGluOp, *map(calls.as_rows, op.operands))
        case llm.AddOp() if shape_of(op.left) == shape_of(op.right):
            return calls(cpu.AddOp, *map(calls.as_rows, op.operands))
        case llm.AttentionOp():
            rows = shape_of(op.query)[0]
            keys = calls(cpu.CacheEntriesOp, op.key, holds="key")
            values = calls(cpu.CacheEntriesOp, op.value, holds="value")
            chain = calls.integers([*range(-1, rows - 1)]), calls.integers([rows, 0, 0])
            return calls(cpu.AttentionOp, op.query, keys, values, *chain, scale=op.score_scale)
        case qdq.DequantizeAddOp():
            return calls(cpu.DequantizeAddOp, calls.as_matrix(op.input), op.bias)
    if isinstance(op, CONVERSIONS):
        kind = cpu.QuantizeOp if element_of(op.input) == f32 else cpu.DequantizeOp
        return calls(kind, op.input, element=element_of(op.result))
    return None


def _primitive(op: TensorOp, calls: Calls) -> SSAValue:
    shape, x, function = shape_of(op.result), op.operands[0], op.name.partition(".")[2]
    match op:
        case llm.ReshapeOp():
            return x
        case llm.SliceOp() if op.along == 1:
            return calls.view(x, shape, op.option("start") * math.prod(shape[2:]))
        case llm.SliceOp():
            start = op.option("start") * _strides(x)[op.along]
            return calls.strided("copy", shape, (x, [*_strides(x), 0]), start=start or None)
        case llm.TransposeOp():
            return calls.strided(
                "copy", shape, (x, [*(_strides(x)[a] for a in op.option("order")), 0])
            )
        case llm.ConcatOp():
            return functools.reduce(
                lambda a, b: calls(cpu.ConcatOp, a, b, axis=op.along), op.inputs
            )
        case llm.ReductionOp():
            return calls.reduce(function, x, op.along)
        case llm.SoftmaxOp():
            shifted = calls.elementwise("sub", shape, x, calls.reduce("max", x, op.along))
            powers = calls.elementwise("exp", shape, shifted)
            return calls.elementwise("div", shape, powers, calls.reduce("sum", powers, op.along))
        case llm.MatMulOp():
            return calls.product(x, op.right, shape, transposed=False)
        case llm.LinearOp():
            flat = (math.prod(shape[:-1]), shape[-1])
            y = calls.product(calls.as_matrix(x), op.weight, flat, transposed=True)
            return y if op.bias is None else calls.elementwise("add", flat, y, op.bias)
    return calls.elementwise(function, shape, *op.operands)
