"""Grouped-query attention, before and after it is bound to a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, BoolAttr, FloatAttr, IntegerAttr, i32
from xdsl.ir import BlockArgument, SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    var_operand_def,
)

from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.interfaces.quantization import Attends
from npuc.dialects.interfaces.state import Appended, Appending, BoundEntries
from npuc.dialects.interfaces.structure import Product
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.dialects.llm.primitives import softmax, through_softmax
from npuc.dialects.llm.weight import WeightAttr
from npuc.dialects.qdq import QuantizedType
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context
from npuc.ir.ops import require
from npuc.ir.rewriting import Build
from npuc.ir.tensors import OPEN, Shape, element_of, from_real, shape_of, tensor, to_real

_ROWS_AT_ONCE = 128


class AttendingOp(Product):
    """What both forms of attention share.

    `scale` multiplies the scores, and is 1/√size unless given. `scores` is the quantized type of
    the scaled scores, and `scores_range` what `calibrate` saw of them. `layer` says which cache
    holds this op's keys and values.

    `distance_bias` is `[2 × reach + 1, heads]`. Its row `reach + d` is added to the scaled score of
    a key that comes d rows after the query, and its end rows serve all greater distances.
    """

    query = operand_def()
    key = operand_def()
    value = operand_def()
    scale = opt_attr_def(FloatAttr)
    scores = opt_attr_def(QuantizedType)
    scores_range = opt_attr_def(ArrayAttr[FloatAttr])
    layer = opt_attr_def(IntegerAttr)
    window = opt_attr_def(IntegerAttr)
    soft_cap = opt_attr_def(FloatAttr)
    distance_bias = opt_attr_def(WeightAttr)
    reach = opt_attr_def(IntegerAttr)

    def biases(self, rows: int) -> Array | None:
        """`[heads, rows, rows]`."""
        if self.distance_bias is None:
            return None
        reach, places = self.option("reach"), np.arange(rows)
        table = self.distance_bias.data.read().reshape(2 * reach + 1, shape_of(self.query)[1])
        return np.asarray(table.T[:, np.clip(places - places[:, None], -reach, reach) + reach])

    def visible(self, rows: int, keys: int, ahead: Array | None = None) -> Array:
        """Which keys each row sees, when they are whole texts."""
        if self.option("bidirectional"):
            return np.ones((rows, keys), bool)
        too_far = np.tri(rows, k=-min(self.option("window", rows), rows), dtype=bool)
        last = np.arange(rows) + (0 if ahead is None else ahead)
        return np.asarray((np.arange(rows) <= last[:, None]) & ~too_far)

    @property
    def score_scale(self) -> float:
        return float(self.option("scale", shape_of(self.query)[-1] ** -0.5))

    def capped(self, scores: Array) -> Array:
        cap = self.option("soft_cap")
        return np.asarray(cap * np.tanh(scores / cap)) if cap else scores

    def _query_shape(self, kv_heads: int) -> Shape:
        shape = expect_axes("query", self.query, "rows", "heads", "size")
        require(self.option("window", 1) > 0, "the window must be at least 1")
        require(self.option("soft_cap", 1) > 0, "the soft cap must be positive")
        if self.distance_bias is not None:
            require(self.option("reach", -1) >= 0, "a distance_bias needs its reach")
            require(self.soft_cap is None, "a distance_bias cannot go with a soft cap")
        require(OPEN not in (*shape[1:], kv_heads), "the heads and their size cannot be open")
        require(
            shape[1] % kv_heads == 0,
            f"{shape[1]} query heads do not divide among {kv_heads} key and value heads",
        )
        return shape

    def _attend(
        self,
        query: Array,
        keys: Array,
        values: Array,
        visible: Array,
        context: Context,
        weights: Array | None = None,
    ) -> list[Array]:
        """Keys and values are `[kv_heads, tokens, size]`, and `visible` is `[rows, tokens]`."""
        rows, heads, size = query.shape
        grouped = query.transpose(1, 0, 2).reshape(len(keys), -1, rows, size)
        result, biases = np.empty_like(grouped), self.biases(rows)
        grouped = grouped * np.float32(self.score_scale)
        weights = np.where(visible, np.float32(0), -np.inf) if weights is None else weights
        # Some rows of a KV head at a time: the scores stay small, and later keys are left out.
        for first in range(0, rows, _ROWS_AT_ONCE):
            run = slice(first, first + _ROWS_AT_ONCE)
            seen = slice(visible.shape[1] - visible[run, ::-1].any(axis=0).argmax())
            for head, group in enumerate(grouped[:, :, run]):
                scores = self._held(group @ keys[head, seen].T, visible[run, seen], context)
                if biases is not None:
                    own = biases[head * len(group) : (head + 1) * len(group), run, seen]
                    scores = self._held(scores + own, visible[run, seen], context)
                scores = self.capped(scores) + weights[run, seen]
                scores -= scores.max(axis=-1, keepdims=True)
                np.exp(scores, out=scores)
                result[head, :, run] = scores @ values[head, seen] / scores.sum(-1, keepdims=True)
        return [from_real(result.reshape(heads, rows, size).transpose(1, 0, 2), self.result)]

    def _held(self, scores: Array, visible: Array, context: Context) -> Array:
        if context.on_inner:
            shown = scores[np.broadcast_to(visible, scores.shape)].reshape(len(scores), -1)
            context.on_inner(self, "scores", shown)
        return scores if self.scores is None else self.scores.to_real(self.scores.from_real(scores))


@irdl_op_definition
class AttentionOp(AttendingOp, Appending, Attends, Differentiable):
    """Each row attends to itself and the rows before it or, if `bidirectional`, to its whole text.

    The query is `[rows, heads, size]`; keys and values are `[rows, kv_heads, size]`, each head
    serving a run of `heads / kv_heads` query heads. `scale` multiplies the scores, and is 1/√size
    unless given. `scores` is their quantized type, and `layer` names the KV cache to bind. With a
    `window`, a row sees only that many rows, itself among them. With a `soft_cap`, each scaled
    score s becomes cap × tanh(s / cap). Keys and values that are `state` ports are another entry's,
    and every row sees them all: mark such an op `bidirectional`. A fourth operand says how many of
    the rows after it each row sees too, as Gemma's do within an image.

    ```mlir
    %y = llm.attention %query, %key, %value {layer = 0} : tensor<?x2x4xf32>
    ```
    """

    name = "llm.attention"
    # xDSL puts a subclass's operands before its base's, so these are named again to stay first.
    query = operand_def()
    key = operand_def()
    value = operand_def()
    ahead = opt_operand_def()
    bidirectional = opt_attr_def(BoolAttr)

    def result_shape(self) -> Shape:
        _, kv_heads, _ = expect_axes("keys", self.key, "rows", "kv_heads", "size")
        rows, heads, size = self._query_shape(kv_heads)
        expect_shape("keys", self.key, (rows, kv_heads, size))
        expect_shape("values", self.value, (rows, kv_heads, size))
        if self.ahead is not None:
            require(self.ahead.type == tensor([rows], i32), "its fourth operand is an i32 a row")
            require(not self.option("bidirectional"), "bidirectional attention sees all ahead")
        if self.option("bidirectional"):
            require(self.window is None, "bidirectional attention has no window")
        else:
            require(self.distance_bias is None, "only bidirectional attention has a distance_bias")
        return (rows, heads, size)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        query, key, value, *ahead = self.real_operands(inputs)
        visible = self.visible(len(query), len(key), *ahead)
        return self._attend(query, key.swapaxes(0, 1), value.swapaxes(0, 1), visible, context)

    def over_copies(self, query: Array, key: Array, value: Array, copies: Array) -> Array:
        """Its real result if row i saw so many `copies[i, j]` of each key and value j."""
        with np.errstate(divide="ignore"):
            keys, values, weights = key.swapaxes(0, 1), value.swapaxes(0, 1), np.log(copies)
        (codes,) = self._attend(query, keys, values, copies > 0, Context(), weights)
        return to_real(codes, self.result)

    def ignores_shifts(self) -> bool:
        # Another entry's keys go into their buffer as they are, so nothing may shift them.
        is_state = self.option("bidirectional") and isinstance(self.key, BlockArgument)
        return self.soft_cap is None and not is_state

    def state(self) -> Sequence[Appended]:
        return [Appended("key", self.key), Appended("value", self.value)]

    def sees_ahead(self) -> SSAValue | None:
        return self.ahead

    def bound(self, build: Build, state: Sequence[BoundEntries], mask: SSAValue) -> SSAValue:
        keys, values = state
        operands = (self.query, keys.new, values.new, mask, *(x.past for x in state if x.past))
        axes = {"key_axis": keys.token_axis, "value_axis": values.token_axis}
        options: dict[str, Any] = {**self.attributes, **axes}
        for name in ("window", "bidirectional"):  # the mask has them now
            options.pop(name, None)
        return build(CachedAttentionOp, *operands, element=element_of(self.result), **options)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        query, key, value, *ahead = inputs
        to_query, to_key, to_value = map(np.zeros_like, inputs[:3])
        visible, group = self.visible(len(query), len(key), *ahead), query.shape[1] // key.shape[1]
        biases = self.biases(len(query))
        for head in range(query.shape[1]):
            kv, g = head // group, gradient[:, head]
            q, k, v = query[:, head] * self.score_scale, key[:, kv], value[:, kv]
            scores = self.capped(q @ k.T + (0 if biases is None else biases[head]))
            weights = softmax(np.where(visible, scores, -np.inf))
            to_scores = through_softmax(g @ v.T, weights)
            if cap := self.option("soft_cap"):
                to_scores *= 1 - np.square(scores / cap)
            to_query[:, head] = to_scores @ k * self.score_scale
            to_key[:, kv] += to_scores.T @ q
            to_value[:, kv] += weights.T @ g
        return to_query, to_key, to_value


@irdl_op_definition
class CachedAttentionOp(AttendingOp):
    """Attention over a KV cache's entries, then this step's, as far as a mask allows.

    The operands are the query, the new keys and values, the mask, and the past keys and values
    unless there are none. Keys and values are in the cache's layout: `[kv_heads, tokens, size]`
    where `key_axis` or `value_axis` is 1, and `[kv_heads, size, tokens]` where it is 2. The mask
    is `[rows, past + rows]`: 0 where a row may attend, and elsewhere what `step.mask` writes. With
    no past, the keys may be another entry's, and the mask then has a column for each of them.

    ```mlir
    %y = llm.cached_attention %query, %key, %value, %mask, %past_keys, %past_values
        {key_axis = 2, value_axis = 1} : tensor<?x2x4xf32>
    ```
    """

    name = "llm.cached_attention"
    query = operand_def()
    key = operand_def()
    value = operand_def()
    mask = operand_def()
    past = var_operand_def()
    key_axis = attr_def(IntegerAttr)
    value_axis = attr_def(IntegerAttr)

    @property
    def token_axes(self) -> tuple[int, int]:
        """The axis that counts tokens, in the keys and in the values."""
        return self.option("key_axis"), self.option("value_axis")

    def result_shape(self) -> Shape:
        require(set(self.token_axes) <= {1, 2}, "key_axis and value_axis must be 1 or 2")
        require(len(self.past) in (0, 2), "give both the past keys and the past values, or neither")
        kv_heads = expect_axes("keys", self.key, "kv_heads", "tokens or size", "size or tokens")[0]
        rows, heads, size = self._query_shape(kv_heads)
        past, tokens = 0, rows if self.past else shape_of(self.key)[self.token_axes[0]]
        if self.distance_bias is not None:
            require(not self.past and tokens == rows, "a distance_bias needs a whole text's keys")
        if self.past:
            past = expect_axes("past keys", self.past[0], "kv_heads", "…", "…")[self.token_axes[0]]
        for index, role in enumerate(("keys", "values")):
            new, axis = self.operands[1 + index], self.token_axes[index]
            expect_shape(role, new, cache_shape(kv_heads, tokens, size, axis))
            if self.past:
                old = self.past[index]
                expect_shape(f"past {role}", old, cache_shape(kv_heads, past, size, axis))
                require(
                    element_of(old) == element_of(new),
                    f"the new and the past {role} must have one element type",
                )
        expect_shape("mask", self.mask, (rows, OPEN if OPEN in (tokens, past) else past + tokens))
        return (rows, heads, size)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        query, key, value, mask, *past = self.real_operands(inputs)
        keys, values = (
            np.moveaxis(np.concatenate([*past[index : index + 1], new], axis), axis, 1)
            for index, (new, axis) in enumerate(zip((key, value), self.token_axes, strict=True))
        )
        return self._attend(query, keys, values, mask >= 0, context)


def cache_shape(heads: int, tokens: int, size: int, token_axis: int) -> Shape:
    return (heads, tokens, size) if token_axis == 1 else (heads, size, tokens)
