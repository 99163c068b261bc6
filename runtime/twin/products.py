"""From MatMul, FullyConnected and Conv2d to the kernels' PRODUCT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npuc.dialects.qnn.graph import DataType, Node, Role
from npuc.dialects.qnn.semantics import products
from npuc.dialects.qnn.semantics.kernels import code_range
from npuc.ir.arrays import Array
from npuc.runtime.twin import instructions
from npuc.runtime.twin.instructions import (
    RAW,
    TYPES,
    Coding,
    Instruction,
    Op,
    UnsupportedError,
    reading,
    writing,
)
from npuc.runtime.twin.lowering import Lowering, Shared, shaped
from npuc.runtime.twin.memory import View


class _Terms(NamedTuple):
    """All of a PRODUCT but its matrices."""

    right: Coding
    columns: Sequence[tuple[View, tuple[int, ...], Coding]]
    blocks: int
    flags: int
    zero_point: int


def lower_product(to: Lowering, node: Node) -> None:
    key = (node.type, *node.params.items(), node.inputs[0].dims, node.inputs[1].dims)
    if (layout := to.shared.once(key, lambda: products.layout_of(node))) is None:
        raise UnsupportedError
    terms = terms_of(to, node, layout.column_axis)
    (left,) = to.seen(node, 0, lambda: lambda x: [layout.left(x)])
    (right,) = to.seen(node, 1, lambda: lambda x: [layout.right(x)])
    if len(left.dims) < 3 or (terms.blocks and len(right.dims) > 3):
        raise UnsupportedError
    if left.dims[-1] != right.dims[-2]:
        raise ValueError(f"it multiplies {left.dims[-1]} numbers by {right.dims[-2]}")
    left, is_one_matrix = to.rows(left), len(right.dims) == 3
    batch = left.dims[1:-2]
    if not is_one_matrix:
        batch = np.broadcast_shapes(batch, right.dims[1:-2])
    result = shaped(to.new(node.outputs[0]), (*batch, left.dims[-2], right.dims[-1]))
    if is_one_matrix and not right.strides[0]:  # every row of every call meets the same matrix
        to.schedule.add(product(node, terms, result, left, right))
        return
    outer = result.dims[:-2]
    views = [view.spread((*outer, *view.dims[-2:])) for view in (result, left, right)]
    for place in np.ndindex(outer):
        to.schedule.add(product(node, terms, *(_matrix(v, place) for v in views)))


def product(node: Node, terms: _Terms, result: View, left: View, right: View) -> Instruction:
    depth, columns = right.dims[-2:]
    if terms.blocks and depth % (4 * terms.blocks):
        raise UnsupportedError
    if any(strides[3] and view.dims[-1] != columns for view, strides, _ in terms.columns):
        raise ValueError(f"its scales or its bias do not suit its {columns} columns")
    if terms.blocks and terms.columns[-1][0].dims[-1] != columns:
        raise ValueError(f"its multipliers do not suit its {columns} columns")
    dims, strides = instructions.nest(result.dims, (result.strides, left.strides), True)
    operands = [
        (result, strides[0], writing(node.outputs[0])),
        (left, strides[1], reading(node.inputs[0])),
        (right, (0, 0, *right.strides[-2:]), terms.right),
        *terms.columns,
    ]
    block = terms.blocks and depth // terms.blocks
    return Instruction(Op.PRODUCT, dims, operands, depth, block, terms.flags, terms.zero_point)


def terms_of(to: Lowering, node: Node, column_axis: int) -> _Terms:
    (x, weight, *bias), y = node.inputs, node.outputs[0]
    codings = (reading(x), reading(y), weight.dtype, weight.encoding)
    key = (*codings, column_axis, len(weight.dims), *bias)
    if any(each.role is not Role.CONSTANT or len(each.dims) != 1 for each in bias):
        raise UnsupportedError
    if mux := to.muxes.get(weight.name):
        encodings = tuple(choice.encoding for choice in mux.inputs[1:])
        forms = (products.with_weight(node, encoding) for encoding in encodings)
        each = to.shared.once(
            (key, encodings), lambda: [_find(form, to.shared, column_axis) for form in forms]
        )
        by_operand = zip(*(arrays for _, arrays in each), strict=True)
        return _with_columns(each[0][0], [_one_of(to, mux, arrays) for arrays in by_operand])
    if key not in to.terms:
        terms, arrays = to.shared.once(key, lambda: _find(node, to.shared, column_axis))
        to.terms[key] = _with_columns(terms, [*map(to.schedule.fixed, arrays)])
    found: _Terms = to.terms[key]
    return found


def _one_of(to: Lowering, mux: Node, arrays: Sequence[Array]) -> View:
    is_one_number = all(each.size == 1 and each == arrays[0] for each in arrays)
    return to.schedule.fixed(arrays[0]) if is_one_number else to.switched(mux, arrays)


def _with_columns(terms: _Terms, views: Sequence[View]) -> _Terms:
    columns = [(v, (0, 0, v.strides[-2], v.strides[-1] * (v.dims[-1] > 1)), RAW) for v in views]
    return terms._replace(columns=columns)


def _find(node: Node, shared: Shared, column_axis: int) -> tuple[_Terms, list[Array]]:
    """A product's terms, and its operands from GAIN on."""
    _, weight, *bias = node.inputs
    terms = products.Integers.of(node, shared.context, column_axis)
    if terms is None or weight.dtype not in TYPES:
        raise UnsupportedError
    # The kernels' 32-bit sums have room for a byte, with either sign.
    if any(
        abs(code + terms.weight_offset) >> weight.dtype.bits for code in code_range(weight.dtype)
    ):
        raise UnsupportedError
    scaler, nothing = terms.scaler, np.zeros(1)
    sums = terms.bias_as_sums(shared.constants.codes(bias[0])) if bias else nothing
    by_column = (scaler.gain, nothing if scaler.zero is None else scaler.zero, sums)
    arrays = [np.ascontiguousarray(each, np.float64).reshape(-1) for each in by_column]
    if not all(np.isfinite(each).all() for each in arrays):
        raise UnsupportedError
    if terms.multipliers is not None:
        if weight.dtype is not DataType.QS8 or terms.multipliers.dtype != np.uint8:
            raise UnsupportedError
        arrays.append(np.ascontiguousarray(terms.multipliers.T))
    flags = instructions.DROPS_A_BYTE * scaler.drops_a_byte
    flags |= instructions.IS_COARSE * (scaler.zero is not None)
    blocks = 0 if terms.multipliers is None else terms.multipliers.shape[1]
    right = (TYPES[weight.dtype], 1.0, terms.weight_offset)
    return _Terms(right, [], blocks, flags, 0 if scaler.zero is None else scaler.zero_point), arrays


def _matrix(view: View, place: tuple[int, ...]) -> View:
    offset = sum(index * stride for index, stride in zip(place, view.strides, strict=False))
    return View(view.buffer, view.offset + offset, view.dims[-2:], view.strides[-2:], view.dtype)
