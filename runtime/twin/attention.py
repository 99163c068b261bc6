"""Finding a head's attention among a graph's nodes, to run as one instruction.

    scores  = MatMul(query, keys), or a Concat of one for each segment of the keys
    floor   = Add(ReduceMin(scores), drop)
    weights = Softmax(Select(visible, scores, floor))
    result  = MatMul(weights, values)

Only then can hidden entries be skipped: native/attention.inc says why that changes no code. Keys
and values that a Concat joins are read from its inputs, so the cache is not copied either.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import attrs

from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.semantics.kernels import keeps_codes, per_tensor
from npuc.dialects.qnn.semantics.rounding import ROUNDS_DOWN
from npuc.runtime.twin import instructions
from npuc.runtime.twin.instructions import Instruction, Op, UnsupportedError, reading, writing
from npuc.runtime.twin.library import numpy_exp
from npuc.runtime.twin.lowering import Lowering, concat_axis, shaped
from npuc.runtime.twin.memory import View
from npuc.runtime.twin.products import product, terms_of


@attrs.frozen
class _Segment:
    """Some entries' keys or values, and the MatMul that reads them."""

    product: Node
    tensor: Tensor
    entry_axis: int

    @property
    def entries(self) -> int:
        return self.tensor.dims[self.entry_axis]


@attrs.frozen
class Attention:
    query: Tensor
    visible: Tensor
    drop: Tensor
    softmax: Node
    keys: Sequence[_Segment]
    values: Sequence[_Segment]

    @property
    def inputs(self) -> list[Tensor]:
        entries = (segment.tensor for segment in (*self.keys, *self.values))
        return [self.query, self.visible, self.drop, *entries]

    def lower(self, to: Lowering) -> None:
        (scores,), (weights,) = self.softmax.inputs, self.softmax.outputs
        y = self.values[0].product.outputs[0]
        rows = (1, *scores.dims[:-1])
        result = shaped(to.new(y), (*scores.dims[:-1], y.dims[-1]))
        query = to.rows(to.view(self.query))
        visible = to.rows(to.view(self.visible)).spread((1, *scores.dims))
        strides = tuple(view.strides for view in (result, query, visible))
        dims, (*steps,) = instructions.nest((*rows, scores.dims[-1]), strides, True)
        dense = (0, 0, 0, 2)
        operands = [
            (result, steps[0], writing(y)),
            (query, steps[1], reading(self.query)),
            (visible, steps[2], reading(self.visible)),
            (result, dense, reading(scores)),
            (result, dense, writing(scores)),
            (result, dense, writing(weights, ROUNDS_DOWN)),
            (to.view(self.drop), dense, reading(self.drop)),
        ]
        beta = self.softmax.param("beta", 1.0)
        whole = Instruction(Op.ATTENTION, dims, operands, len(self.keys), real=beta)
        keys = [_part(to, each, result) for each in self.keys]
        to.schedule.add(whole, *keys, *(_part(to, each, result) for each in self.values))


def _part(to: Lowering, segment: _Segment, rows: View) -> Instruction:
    """A segment's PRODUCT. Its result and its left side are in scratch memory, not in `rows`."""
    node, right = segment.product, to.view(segment.tensor)
    order = -1 if (is_flipped := node.param("transpose_in1")) else 1
    right = right.through((0, right.dims[-2:][::order], right.strides[-2:][::order]))
    result = rows._replace(dims=(*rows.dims[:-1], right.dims[-1]))
    return product(node, terms_of(to, node, -2 if is_flipped else -1), result, result, right)


def find_attention(last: Node, makers: Mapping[str, Node]) -> Attention | None:
    """The attention that ends in this node. `makers` has the node that writes each tensor."""
    try:
        return _match(last, makers) if last.type == "MatMul" else None
    except UnsupportedError:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def _match(last: Node, makers: Mapping[str, Node]) -> Attention:
    def maker(tensor: Tensor, kind: str, inputs: int) -> Node:
        node = makers.get(tensor.name)
        if not (node and node.type == kind and semantics.is_known(node)):
            raise UnsupportedError
        _require(len(node.inputs) == inputs)
        return node

    def joined(tensor: Tensor, axis: int) -> Sequence[Tensor]:
        node = makers.get(tensor.name)
        if node and node.type == "Concat" and semantics.is_known(node):
            is_along = concat_axis(node) == axis % len(tensor.dims)
            if is_along and all(keeps_codes(part, tensor) for part in node.inputs):
                return node.inputs
        return [tensor]

    def segments(matmul: Node, entries_are_columns: bool) -> list[_Segment]:
        left, right = matmul.inputs
        _require(not matmul.param("transpose_in0") and 2 <= len(right.dims) <= len(left.dims))
        _require(right.size == right.dims[-1] * right.dims[-2] > 0)
        is_flipped = bool(matmul.param("transpose_in1"))
        depth, columns = right.dims[-2:][:: -1 if is_flipped else 1]
        _require((depth, matmul.outputs[0].dims) == (left.dims[-1], (*left.dims[:-1], columns)))
        _require(per_tensor(right) and -(2**right.dtype.bits) < reading(right)[2] <= 0)
        _require(right.dtype in (DataType.QU8, DataType.QU16))
        _require(all(per_tensor(each) and reading(each) for each in (left, *matmul.outputs)))
        axis = -1 if entries_are_columns != is_flipped else -2
        return [_Segment(matmul, part, axis) for part in joined(right, axis)]

    softmax = maker(maker(last.outputs[0], "MatMul", 2).inputs[0], "Softmax", 1)
    (masked,), (weights,) = softmax.inputs, softmax.outputs
    visible, scores, floor = maker(masked, "ElementWiseSelect", 3).inputs
    lowest, drop = maker(floor, "ElementWiseAdd", 2).inputs
    reduction, rank = maker(lowest, "ReduceMin", 1), len(scores.dims)
    _require(reduction.inputs[0].name == scores.name and reduction.param("axes") == [rank - 1])
    _require(softmax.param("axis", -1) % rank == rank - 1 and softmax.param("beta", 1.0) > 0)
    _require(scores.dims == masked.dims == weights.dims and 2 <= rank <= 4 and numpy_exp())
    _require(lowest.dims == floor.dims == (*scores.dims[:-1], 1))
    _require(all(keeps_codes(scores, each) for each in (masked, lowest, floor)))
    _require(scores.dtype is weights.dtype is DataType.QU16 and reading(weights)[2] == 0)
    _require(visible.dtype is DataType.BOOL and visible.dims[-1:] == scores.dims[-1:])
    _require(drop.role is Role.CONSTANT and drop.size == 1 and per_tensor(drop) and reading(drop))
    parts = [maker(part, "MatMul", 2) for part in joined(scores, -1)]
    _require(len({part.inputs[0].name for part in parts}) == 1)
    keys = list(itertools.chain.from_iterable(segments(part, True) for part in parts))
    values = segments(last, False)
    _require([each.entries for each in keys] == [each.entries for each in values])
    _require(len(keys) <= instructions.MOST_SEGMENTS and all(each.entries for each in keys))
    return Attention(parts[0].inputs[0], visible, drop, softmax, keys, values)
