"""The values that `split-heads` holds apart, as an image for each head.

A head's nodes are added when a reader first asks for it, since the `order` choice is the reader's.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.structure import HeadWise
from npuc.dialects.llm.heads import PAIR, token_axis_after
from npuc.dialects.qnn.elements import CannotLowerError
from npuc.dialects.qnn.graph import Tensor
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.layers import rotated, turned
from npuc.passes.htp.lowering.projections import Projection, projection
from npuc.passes.htp.lowering.rewriter import TILE_DEPTH, QnnRewriter, element, name_of
from npuc.targets.lowering import lowering


def find_heads(to: QnnRewriter, ops: Sequence[Operation]) -> dict[SSAValue, Heads]:
    """Each run of ops that are held by head, by the value that it ends in."""
    found, pairs = [], dict[object, Heads]()
    for op in ops:
        if isinstance(op, llm.SplitHeadsOp):
            found.append(Heads(to, op.result))
        elif isinstance(op, llm.LinearOp) and not llm.is_by_head(op.input):
            heads = _next(op.result)
            if isinstance(heads, llm.ReshapeOp) and len(shape_of(heads.result)) == 3:
                found.append(new := Heads(to, heads.result, op))
                if PAIR in op.attributes and (old := pairs.setdefault(op.option(PAIR), new)) != new:
                    new.partner, old.partner = old, new
    return {heads.value: heads for heads in found}


def _next(value: SSAValue) -> TensorOp | None:
    op = value.get_user_of_unique_use()
    return op if isinstance(op, TensorOp) and llm.is_by_head(op.result) else None


def heads_of(to: QnnRewriter, value: SSAValue) -> Heads:
    if value not in to.heads:
        raise CannotLowerError("its heads are not held as `split-heads` would hold them")
    return to.heads[value]


@lowering("npu", llm.JoinHeadsOp)
def lower_join_heads(to: QnnRewriter, op: llm.JoinHeadsOp) -> Tensor:
    heads = heads_of(to, op.input)
    part, axis = (heads.matrix, 0) if heads.token_axis else (heads.head, 3)
    return to.concat([part(index) for index in range(heads.count)], axis, to.name)


class Heads:
    """Heads that come from `linear`, or else are slices, and the `steps` that each then takes."""

    def __init__(
        self, to: QnnRewriter, first: SSAValue, linear: llm.LinearOp | None = None
    ) -> None:
        self.to, self.linear, self._first = to, linear, first
        self.rows, self.count, self.size = shape_of(first)
        self.value, self.steps = first, list[TensorOp]()
        while isinstance(op := _next(self.value), HeadWise):
            self.value, self.steps = op.result, [*self.steps, op]
        self.token_axis = op and token_axis_after(op)
        """If the last op moves the heads into a cache's layout, the axis that counts tokens."""
        if op and self.token_axis:
            self.value = op.result
        self.partner: Heads | None = None
        """The keys of these queries or the reverse, if one projection could make both."""
        self._made: dict[int, Tensor] = {}

    def head(self, index: int) -> Tensor:
        """One head, as an image."""
        if index not in self._made:
            self._start(index)
        return self._made[index]

    def matrix(self, index: int) -> Tensor:
        """One head of keys or values, as a matrix in the cache's layout."""
        to, name = self.to, f"{name_of(self.value)}.h{index}"
        x = to.reshape(to.cast(self.head(index), element(self.value)), (1, 1, self.rows, self.size))
        if self.token_axis != 2:
            return x
        # The backend has a special case for transposing exactly one tile of bytes, which fails
        # for some of the ops that can come before it.
        is_one_tile = x.dtype.bits == 8 and x.dims[2] == 64 and x.dims[3] <= TILE_DEPTH
        count = 2 if is_one_tile else 1
        runs = [to.piece(x, 2, at, count, f"{name}.rows{at}") for at in range(count)]
        return to.concat([to.transpose(run, [0, 1, 3, 2], name) for run in runs], 3, name)

    def _start(self, index: int) -> None:
        to = self.to
        if self.linear is None:
            split = self._first.owner
            assert isinstance(split, llm.SplitHeadsOp)
            x = to.reshape(to.whole(split.input), (*to.image(self.rows), self.count * self.size))
            name, steps = name_of(split.input), self.steps
            if to.choices.rope != "halves" and steps and isinstance(rope := steps[0], llm.RopeOp):
                with to.at(rope) as name:  # the first head to ask turns them all together
                    cos, sin = to.rows(rope.cos), to.rows(rope.sin)
                    x, steps = rotated(to, x, cos, sin, name, element(rope.result)), steps[1:]
            self._finish(index, to.piece(x, 3, index, self.count, f"{name}.h{index}"), steps)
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
        to, count, rope = self.to, len(heads), next(iter(self.steps), None)
        name, projected = name_of(self.linear.result) + suffix, element(self.linear.result)
        if not isinstance(rope, llm.RopeOp) or to.choices.rope == "halves":
            y = layer.emit(to, name, projected)
            for place, (member, index) in enumerate(heads):
                assert member.linear is not None
                x = to.piece(y, 3, place, count, f"{name_of(member.linear.result)}.h{index}")
                member._finish(index, x, member.steps)
            return
        # A RoPE that follows at once turns all the heads together.
        result = element(rope.result)
        if to.choices.rope == "swap":
            y = layer.emit(to, name, projected)
            with to.at(rope, suffix) as name:
                parts = [rotated(to, y, to.rows(rope.cos), to.rows(rope.sin), name, result)]
        else:
            halves = [
                layer.half_of_each(self.size, half).emit(to, f"{name}.{which}", projected)
                for half, which in enumerate(("low", "high"))
            ]
            with to.at(rope, suffix) as name:
                tables = to.rows(rope.cos), to.rows(rope.sin)
                working, (low, high, *narrow) = to.unified(result, *halves, *tables)
                cos, sin = (to.repeated(x, count) for x in narrow)
                parts = turned(to, low, high, cos, sin, name, working)
        for member, run in itertools.groupby(enumerate(heads), key=lambda pair: pair[1][0]):
            places = {index: place for place, (_, index) in run}
            member._part_heads(parts, places, count)

    def _part_heads(self, parts: Sequence[Tensor], places: dict[int, int], count: int) -> None:
        """Take its heads from their `places` among the `count` that RoPE has turned."""
        to, done, first = self.to, 1, min(places.values())
        if len(places) == self.count and isinstance(op := [*self.steps, None][1], llm.SubOp):
            # Keys are centred all at once, since an op for each head would slow a decode step.
            with to.at(op) as name:
                width, centre = self.size // len(parts), to.shaped(op.right, 4)
                parts = [
                    self._less(
                        op,
                        to.slice(part, 3, first * width, (first + self.count) * width, name),
                        to.piece(centre, 3, half, len(parts), f"{name}.weight{half}"),
                        f"{name}.half{half}",
                    )
                    for half, part in enumerate(parts)
                ]
            places, count, done = {index: index for index in places}, self.count, 2
        for index, place in places.items():
            with to.at(last := self.steps[done - 1], f".h{index}") as name:
                pieces = [
                    to.piece(part, 3, place, count, f"{name}.half{half}" if parts[1:] else name)
                    for half, part in enumerate(parts)
                ]
                x = to.cast(to.concat(pieces, 3, name), element(last.result))
            self._finish(index, x, self.steps[done:])

    def _less(self, op: llm.SubOp, x: Tensor, constant: Tensor, name: str) -> Tensor:
        row = self.to.reshape(constant, (1, 1, 1, x.dims[3]))
        result, (x, row) = self.to.unified(element(op.result), x, row)
        return self.to.cast(self.to.binary("Subtract", x, row, name, result), element(op.result))

    def _finish(self, index: int, x: Tensor, steps: Sequence[TensorOp]) -> None:
        to = self.to
        for op in steps:
            if isinstance(op, llm.SubOp):
                with to.at(op, f".h{index}") as name:
                    own = to.piece(to.shaped(op.right, 4), 2, index, self.count, f"{name}.weight")
                    x = self._less(op, x, own, name)
                continue
            to.tensors[op.operands[0]] = x
            x = to.reshape(to.lower(op, f".h{index}"), x.dims)
            del to.tensors[op.operands[0]], to.tensors[op.result]
        self._made[index] = x
