"""Attention as products and a masked softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.dialects.qnn.elements import BOOLEAN, CannotLowerError, Element, working_type
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of, to_real
from npuc.passes.htp.lowering.heads import heads_of
from npuc.passes.htp.lowering.rewriter import QnnRewriter, element, name_of
from npuc.targets.lowering import lowering

# Masked scores lie this far below all others, so that together they weigh much less than one code
# of a probability. The backend fuses a selecting mask only if this is at least 20.
_HEADROOM = 32.0
_BLOCKED = -1024.0


@lowering("npu", llm.AttendingOp)
def lower_attention(to: QnnRewriter, op: llm.AttendingOp) -> Tensor:
    return _Attention(to, op).lower(to.name)


def _seen_by_all(op: llm.AttendingOp) -> int | None:
    """A number of keys, if it is known that each row sees just the first so many."""
    if not isinstance(op, llm.CachedAttentionOp) or op.past or not (mask := llm.weight_of(op.mask)):
        return None
    visible = to_real(mask.read(), op.mask).reshape(shape_of(op.mask)) >= 0
    count = int(visible[0].sum())
    return count if (visible == (np.arange(visible.shape[1]) < count)).all() else None


class _Attention:
    """Keys are entries 0, and values entries 1."""

    def __init__(self, to: QnnRewriter, op: llm.AttendingOp) -> None:
        self.to, self.op, self.queries = to, op, heads_of(to, op.query)
        cached = op if isinstance(op, llm.CachedAttentionOp) else None
        self.past = cached.past if cached else ()
        self.kv_heads = shape_of(op.key)[0 if cached else 1]
        self.biases = op.biases(self.queries.rows)
        self.seen = _seen_by_all(op) if self.biases is None else None
        # In a batch of matrices, the axis that counts tokens.
        self.axes = [axis + 1 for axis in (cached.token_axes if cached else (1, 1))]

    def lower(self, name: str) -> Tensor:
        to, choices = self.to, self.to.choices
        if self.op.score_scale <= 0:
            raise CannotLowerError("its scale is not positive", "negate the query instead")
        kv_heads, group = self.kv_heads, self.queries.count // self.kv_heads
        if choices.order == "stage":
            for index in range(self.queries.count):
                self.queries.head(index)
            for which in (0, 1):
                for index in range(kv_heads):
                    self._new_matrix(which, index)
        batch = kv_heads if choices.attention == "batched" else 1
        stack = 1 if choices.attention == "head" else group
        outputs: list[Tensor] = []
        for first in range(0, kv_heads, batch):
            kv_range = range(first, first + batch)
            keys, values = (self._entries(which, kv_range, name) for which in (0, 1))
            for place in range(0, group, stack):
                label = f"{name}.h{first * group + place}"
                heads = [range(kv * group + place, kv * group + place + stack) for kv in kv_range]
                y = self._attend(heads, keys, values[0], label)
                for kv, stacked in enumerate(heads):
                    of_group = to.piece(y, 0, kv, batch, f"{name}.g{first + kv}")
                    outputs += [
                        to.piece(of_group, 2, at, stack, f"{name}.h{head}.out")
                        for at, head in enumerate(stacked)
                    ]
        return to.cast(to.concat(outputs, 3, name), element(self.op.result))

    def _stacked_queries(self, heads: Sequence[range], name: str) -> Tensor:
        """Each range's heads side by side, as if they were more rows; and the ranges as a batch."""
        to = self.to
        groups = [to.concat([*map(self.queries.head, run)], 2, f"{name}.queries") for run in heads]
        return to.concat(groups, 0, f"{name}.batch")

    def _batch(self, value: SSAValue, start: int, stop: int) -> Tensor:
        """Some of the heads of a whole value in a cache's layout."""
        to, (heads, *matrix) = self.to, shape_of(value)
        x = to.reshape(to.whole(value), (heads, 1, *matrix))
        return to.slice(x, 0, start, stop, f"{name_of(value)}.h{start}")

    def _new_matrix(self, which: int, index: int) -> Tensor:
        value = self.op.operands[1 + which]
        if llm.is_by_head(value):
            return heads_of(self.to, value).matrix(index)
        return self._batch(value, index, index + 1)

    def _entries(self, which: int, heads: range, name: str) -> list[Tensor]:
        """All the keys (0) or values (1) of these heads: in one tensor, or the old then the new."""
        to = self.to
        name = f"{name}.{('keys', 'values')[which]}{heads.start}"
        parts = [to.concat([self._new_matrix(which, at) for at in heads], 0, f"{name}.new")]
        if self.past:
            parts.insert(0, self._batch(self.past[which], heads.start, heads.stop))
        if self.seen:
            return [to.slice(parts[0], self.axes[which], 0, self.seen, f"{name}.seen")]
        if which == 0 and to.choices.keys == "apart":
            return parts
        return [to.concat(parts, self.axes[which], name)]

    def _scores(self) -> Element:
        """The type in which the op computes, with room for the scaled scores and masked ones."""
        op = self.op
        dtypes = [element(value).dtype for value in (op.query, op.result, op.key, op.value)]
        if not all(dtype.is_quantized for dtype in dtypes):
            return Element(working_type(*dtypes))
        if op.scores is None:
            raise CannotLowerError(
                "it is quantized, but has no type for its scores",
                "run `quantize`, or write {scores = !qdq.q<u16, scale …, offset …>}",
            )
        limits = np.iinfo(op.scores.storage)
        low, high = op.scores.to_real(np.array([limits.min, limits.max])).tolist()
        is_narrow = limits.bits == 8 and all(dtype is DataType.QU8 for dtype in dtypes)
        return Element(DataType.QU8 if is_narrow else DataType.QU16).spanning(low - _HEADROOM, high)

    def _product(
        self, left: Tensor, right: Tensor, flipped: bool, name: str, result: Element
    ) -> Tensor:
        if not (left.dtype.is_quantized and right.dtype is DataType.QU8):
            right = self.to.stored_as(right, left.dtype)
        flip = {"transpose_in1": True} if flipped else {}
        return self.to.compute("MatMul", [left, right], name, result, **flip)

    def _attend(
        self, heads: Sequence[range], keys: Sequence[Tensor], values: Tensor, name: str
    ) -> Tensor:
        query, stack = self._stacked_queries(heads, name), len(heads[0])
        to, scale, where = self.to, self.op.score_scale, self.to.choices.scale
        scores, cap = self._scores(), self.op.option("soft_cap")
        where = "scores" if (cap or self.biases is not None) and where == "softmax" else where
        query = to.stored_as(query, scores.dtype)
        if where == "query":
            query = to.times(query, scale, f"{name}.query")
        raw = scores if where == "query" else scores.scaled(1 / scale)
        parts = [self._product(query, k, self.axes[0] == 2, f"{name}.scores", raw) for k in keys]
        x = to.concat(parts, 3, f"{name}.all_scores")
        if where == "scores":
            x = to.times(x, scale, f"{name}.scaled")
        if cap:
            x = to.compute("Tanh", [to.times(x, 1 / cap, f"{name}.divided")], f"{name}.tanh")
            x = to.times(x, cap, f"{name}.capped")
        if self.biases is not None:
            x = to.binary("Add", x, self._bias(heads, x), f"{name}.biased", Element.of(x))
        beta = {"beta": scale} if where == "softmax" else {}
        if not self.seen:
            x = self._masked(x, stack, _HEADROOM / beta.get("beta", 1), name)
        weights = to.compute(
            "Softmax", [x], f"{name}.weights", scores.probabilities(), axis=3, **beta
        )
        result = element(self.op.result).stored_as(scores.dtype)
        return self._product(weights, values, self.axes[1] == 3, name, result)

    def _bias(self, heads: Sequence[range], scores: Tensor) -> Tensor:
        """Its encoding is the table's own, so that every layer names the same constant."""
        assert self.biases is not None
        image = self.to.image(self.queries.rows)
        stacks = [[self.biases[head].reshape(*image, -1) for head in run] for run in heads]
        real = np.concatenate([np.concatenate(stack, 2) for stack in stacks])
        held = Element(scores.dtype).spanning(float(real.min()), float(real.max()))
        return self.to.array("distance_bias", real, held)

    def _mask(self, dtype: DataType) -> Tensor:
        to, rows = self.to, self.queries.rows
        if isinstance(self.op, llm.CachedAttentionOp):
            return to.reshape(to.whole(self.op.mask), (*to.image(rows), shape_of(self.op.mask)[1]))
        if len(self.op.operands) > 3:
            raise CannotLowerError("its rows see ahead", "run `bind-kv-cache`, which makes a mask")
        causal = np.where(self.op.visible(rows, rows), 0, _BLOCKED).reshape(*to.image(rows), rows)
        return to.array(
            f"causal_mask{self.op.option('window', '')}",
            causal,
            Element(dtype).spanning(_BLOCKED, 0),
        )

    def _masked(self, scores: Tensor, stack: int, headroom: float, name: str) -> Tensor:
        to, same = self.to, Element.of(scores)
        mask = self._mask(scores.dtype)
        if self.queries.rows > 1:
            mask = to.concat([mask] * stack, 2, f"{mask.name}.stacked")
        deepest = Element.of(mask).range[0]
        if to.choices.mask == "add" and scores.encoding and -np.inf < deepest < 0:
            # The mask must be deep enough to take the highest score to the lowest code.
            shortfall = (same.range[0] - same.range[1]) / deepest
            mask = to.stored_as(mask, scores.dtype)
            mask = to.times(mask, 2.0 ** max(0, math.ceil(math.log2(shortfall))), "deeper_mask")
            return to.binary("Add", scores, mask, f"{name}.masked", same)
        if to.choices.mask == "add":
            remark(self.op, "not mask=add: that takes a quantized mask and scores")
        # The backend knows exactly this chain, and computes it inside its softmax.
        zero = to.array("attend", np.zeros(1), Element.of(mask))
        visible = to.binary("Equal", mask, zero, f"{mask.name}.visible", BOOLEAN)
        lowest = to.compute("ReduceMin", [scores], f"{name}.lowest", axes=[3], keep_dims=True)
        drop = to.number("headroom", -headroom, scores.dtype)
        floor = to.binary("Add", lowest, drop, f"{name}.floor", same)
        operands = [visible, scores, floor]
        return to.compute("ElementWiseSelect", operands, f"{name}.masked", same)
