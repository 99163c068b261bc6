"""Attention's queries, keys and values, computed from their projections a head at a time.

The NPU pays dearly for moving heads between axes. So the ops between a projection and its
attention are not lowered one by one, but together, on images of one head each.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm, qdq
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import element_of, shape_of
from npuc.passes.htp.lowering.layers import is_private_projection, normalized, rotated, turned
from npuc.passes.htp.lowering.projections import Projection, has_constant_weights, projection
from npuc.passes.htp.lowering.state import TILE_DEPTH, Lowering, element, has_one_use, name_of

_CONVERSIONS = (qdq.QuantizeOp, qdq.DequantizeOp, qdq.ConvertOp)


def _works_by_head(op: object) -> bool:
    if isinstance(op, llm.LinearOp):
        return has_constant_weights(op)
    return isinstance(op, (llm.RmsNormOp, llm.RopeOp, *_CONVERSIONS))


def _only_moves(op: TensorOp) -> bool:
    return element_of(op.operands[0]) == element_of(op.result)


class Heads:
    """A value of `[rows, heads, size]`, and the ops before it that can work on each head alone."""

    def __init__(self, to: Lowering, value: SSAValue, may_claim: bool = True) -> None:
        self.to, self.value = to, value
        self.rows, self.count, self.size = shape_of(value)
        self.steps: list[TensorOp] = []
        self.linear: llm.LinearOp | None = None
        self.claimed: list[Operation] = []
        self.partner: Heads | None = None
        """The keys of these queries or the reverse, if one projection could make both."""
        self._made: dict[int, Tensor] = {}
        self._source = value
        if may_claim and value not in to.deferred:
            self._trace()

    def _trace(self) -> None:
        def is_private(value: SSAValue) -> bool:
            return value is self.value or has_one_use(value)

        while is_private(self._source) and isinstance(op := self._source.owner, TensorOp):
            if not _works_by_head(op) or shape_of(op.operands[0]) != shape_of(op.result):
                break
            self.steps.insert(0, op)
            self._source = op.operands[0]
        self.claimed = [*self.steps]
        reshape = self._source.owner
        if isinstance(reshape, llm.ReshapeOp) and is_private(self._source) and _only_moves(reshape):
            linear = reshape.input.owner
            if is_private_projection(linear) and shape_of(linear.weight)[0] == self.width:
                self.linear = linear
                self.claimed += [linear, reshape]
        if self.claimed:
            self.to.deferred[self.value] = self._whole

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def _rope(self) -> llm.RopeOp | None:
        """The RoPE that follows the projection at once."""
        first = self.steps[0] if self.steps else None
        return first if self.linear and isinstance(first, llm.RopeOp) else None

    def pair_with(self, keys: Heads) -> None:
        """Let queries and keys share their encodings, and so their projection and their RoPE.

        They do so whether or not they are then joined, so that the choice changes no code. At 16
        bits, a range wide enough for both costs nothing that the cache's 8 bits would keep.
        """
        if not (self.linear and keys.linear and self._rope and keys._rope):
            return
        ops = (self.linear, keys.linear, self._rope, keys._rope)
        dtypes = {element(op.result).dtype for op in ops}
        same_tables = self._rope.operands[1:] == keys._rope.operands[1:]
        if same_tables and self.linear.input is keys.linear.input and dtypes == {DataType.QU16}:
            self.partner, keys.partner = keys, self

    def _shared(self, pick: str) -> Element:
        mine = element(getattr(self, pick).result)
        return mine.covering(element(getattr(self.partner, pick).result)) if self.partner else mine

    def _whole(self) -> Tensor:
        assert isinstance(self.value.owner, Operation)
        with self.to.at(self.value.owner) as name:
            return self.to.concat([self.head(index) for index in range(self.count)], 3, name)

    def head(self, index: int) -> Tensor:
        """One head, as an image."""
        if index not in self._made:
            self._start(index)
        return self._made[index]

    def _start(self, index: int) -> None:
        to = self.to
        if self.linear is None:
            x = to.reshape(to.whole(self._source), (*to.image(self.rows), self.width))
            x = to.piece(x, 3, index, self.count, f"{name_of(self._source)}.h{index}")
            self._finish(index, x, self.steps)
            return
        with to.at(self.linear):
            layer = projection(to, self.linear)
            if to.choices.projections == "head":
                self._project(layer.piece(index, self.count), [(self, index)], f".h{index}")
                return
            members, layers = [self], [layer]
            if to.choices.projections == "joined" and (other := self.partner) and other.linear:
                other_layer = projection(to, other.linear)
                if layer.can_join(other_layer):
                    members, layers = [self, other], [layer, other_layer]
            heads = [(member, head) for member in members for head in range(member.count)]
            self._project(Projection.joined(layers), heads, ".joined" if len(members) > 1 else "")

    def _project(self, layer: Projection, heads: Sequence[tuple[Heads, int]], suffix: str) -> None:
        """Make these heads, whose channels `layer` gives side by side."""
        assert self.linear is not None
        to, count, rope = self.to, len(heads), self._rope
        name, projected = name_of(self.linear.result) + suffix, self._shared("linear")

        def label(member: Heads, index: int) -> str:
            op = member._rope if rope and to.choices.rope != "halves" else member.linear
            assert op is not None
            return f"{name_of(op.result)}.h{index}"

        if rope is None or to.choices.rope == "halves":
            y = layer.emit(to, name, projected)
            for place, (member, index) in enumerate(heads):
                x = to.piece(y, 3, place, count, label(member, index))
                member._finish(index, x, member.steps)
            return
        result = self._shared("_rope")
        if to.choices.rope == "swap":
            y = layer.emit(to, name, projected)
            with to.at(rope) as name:
                parts = [
                    rotated(to, y, to.rows(rope.cos), to.rows(rope.sin), name + suffix, result)
                ]
        else:
            halves = [
                layer.half_of_each(self.size, half).emit(to, f"{name}.{which}", projected)
                for half, which in enumerate(("low", "high"))
            ]
            with to.at(rope) as name:
                tables = to.rows(rope.cos), to.rows(rope.sin)
                working, (low, high, *narrow) = to.unified(result, *halves, *tables)
                cos, sin = (to.repeated(x, count) for x in narrow)
                parts = turned(to, low, high, cos, sin, name + suffix, working)
        for place, (member, index) in enumerate(heads):
            with to.at(member.steps[0]):
                name = label(member, index)
                pieces = [
                    to.piece(part, 3, place, count, f"{name}.half{half}" if parts[1:] else name)
                    for half, part in enumerate(parts)
                ]
                x = to.cast(to.concat(pieces, 3, name), result)
            member._finish(index, x, member.steps[1:])

    def _finish(self, index: int, x: Tensor, steps: Sequence[TensorOp]) -> None:
        to = self.to
        for op in steps:
            with to.at(op) as name:
                name, result = f"{name}.h{index}", element(op.result)
                if isinstance(op, llm.RmsNormOp):
                    x = normalized(to, op, x, name)
                elif isinstance(op, llm.RopeOp):
                    result = self._shared("_rope") if op is self._rope else result
                    x = rotated(to, x, to.rows(op.cos), to.rows(op.sin), name, result)
                elif isinstance(op, llm.LinearOp):
                    x = projection(to, op, x).emit(to, name, result)
                else:
                    x = to.cast(x, result, name)
        self._made[index] = x


class Entries:
    """A step's new keys or values, as matrices with their tokens along `axis`: 2 or 3."""

    def __init__(self, to: Lowering, value: SSAValue, token_axis: int | None) -> None:
        """`token_axis` is the value's own in a cache's layout; None means `[rows, heads, size]`."""
        self.to, self.value = to, value
        self.axis = 2 if token_axis is None else token_axis + 1
        self.claimed: list[Operation] = []
        self.heads: Heads | None = None
        if token_axis is None:
            self.heads = Heads(to, value)
        elif value not in to.deferred and (move := self._move_into_layout(token_axis)):
            source = move.operands[0]
            self.heads = Heads(to, source, may_claim=has_one_use(source))
            self.claimed.append(move)
            to.deferred[value] = functools.partial(self._whole, move)
        self.claimed += self.heads.claimed if self.heads else []
        self.count = self.heads.count if self.heads else shape_of(value)[0]

    def _move_into_layout(self, token_axis: int) -> TensorOp | None:
        op, shape = self.value.owner, shape_of(self.value)
        if isinstance(op, llm.TransposeOp) and _only_moves(op):
            return (
                op if op.option("order") == ([1, 0, 2] if token_axis == 1 else [1, 2, 0]) else None
            )
        if isinstance(op, llm.ReshapeOp) and _only_moves(op) and shape[token_axis] == 1:
            return op if shape_of(op.input) == (1, shape[0], shape[3 - token_axis]) else None
        return None

    def _whole(self, move: TensorOp) -> Tensor:
        with self.to.at(move) as name:
            return self.to.concat([self.matrix(index) for index in range(self.count)], 0, name)

    def matrix(self, index: int) -> Tensor:
        to, name = self.to, f"{name_of(self.value)}.h{index}"
        if self.heads is None:
            return cached_matrices(to, self.value, index, index + 1)
        x = self.heads.head(index)
        x = to.cast(x, element(self.value))
        x = to.reshape(x, (1, 1, self.heads.rows, self.heads.size))
        if self.axis == 2:
            return x
        # The backend has a special case for transposing exactly one tile of bytes, which fails
        # for some of the ops that can come before it.
        is_one_tile = x.dtype.bits == 8 and x.dims[2] == 64 and x.dims[3] <= TILE_DEPTH
        count = 2 if is_one_tile else 1
        runs = [to.piece(x, 2, at, count, f"{name}.rows{at}") for at in range(count)]
        return to.concat([to.transpose(run, [0, 1, 3, 2], name) for run in runs], 3, name)


def cached_matrices(to: Lowering, value: SSAValue, start: int, stop: int) -> Tensor:
    """Some of the heads of a value in a cache's layout, one a batch."""
    heads, *matrix = shape_of(value)
    x = to.reshape(to.whole(value), (heads, 1, *matrix))
    return to.slice(x, 0, start, stop, f"{name_of(value)}.h{start}")
