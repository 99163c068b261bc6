"""Attention, as models spell it out: products of queries and keys, a mask, a softmax, a product.

Scores are never built. What is done to them is noted, until they meet the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers.traced.known import RESHAPES, SHORTEST_LIMIT, UNCHANGED
from npuc.importers.traced.moving import reshaped
from npuc.importers.traced.program import (
    UntranslatableError,
    layout_of,
    name_of,
    open_axes,
    shape_at,
)
from npuc.importers.traced.scope import Scope
from npuc.ir.arrays import Array
from npuc.ir.tensors import Shape, shape_of

PRODUCTS = ("matmul", "bmm", "baddbmm")
OWN_OPS = (*PRODUCTS, "max", "scaled_dot_product_attention")
"""Those that are translated only as parts of attention."""
_LONGEST_MASK = 8448
_HIDDEN = -1e4
"""A score that is lowered by this much has no weight."""
_FOREIGN = "npuc's attention cannot do that to its scores"


@attrs.frozen
class Mask:
    """A node that says which tokens each sees: by `shows` being true there, or as an addend."""

    node: Node
    shows: bool | None = None


@attrs.frozen
class Scores:
    """`[..., rows, rows]`: scale × query · key, then perhaps `outer` × tanh of that, then masks."""

    query: SSAValue
    key: SSAValue
    scale: float = 1.0
    outer: float | None = None
    masks: tuple[Mask, ...] = ()
    is_causal: bool = False
    is_normalized: bool = False

    def times(self, factor: float) -> Scores:
        if self.outer is None:
            return attrs.evolve(self, scale=self.scale * factor)
        return attrs.evolve(self, outer=self.outer * factor)

    def masked(self, node: Node, shows: bool | None = None) -> Scores:
        return attrs.evolve(self, masks=(*self.masks, Mask(node, shows)))


def translation_of(to: Scope, node: Node) -> Callable[..., Any] | None:
    """If the op is a part of attention."""
    if any(isinstance(to.values.get(each), Scores) for each in node.all_input_nodes):
        return _mix if name_of(node) in PRODUCTS else _change
    if name_of(node) in PRODUCTS and len(open_axes(node.meta["val"])) == 2:
        return _multiply
    return _whole if name_of(node) == "scaled_dot_product_attention" else None


def _heads(to: Scope, node: Node, token_axis: int, heads: Shape) -> SSAValue:
    """`[rows, heads, size]`, with each head once if they are repeated as in grouped attention."""
    layout = layout_of(node.meta["val"])
    if layout.axis != len(layout.sizes) + token_axis or layout.sizes[token_axis] != 1:
        raise UntranslatableError("it is neither attention nor a product by a constant")
    own, size = layout.sizes[:-2], math.prod(layout.sizes[-2:])
    x, build = to.rows(node, (math.prod(own), size)), to.net.at(to.path)
    picks = np.broadcast_to(np.arange(math.prod(own)).reshape(own), heads).reshape(-1)
    source = x.owner.input if isinstance(x.owner, llm.ReshapeOp) else x
    take = source.owner
    if isinstance(take, llm.TakeOp) and take.along == 1 and shape_of(source)[2:] == (size,):
        x, picks = take.input, np.array(take.option("indices"))[picks]
    count = shape_of(x)[1]
    if np.array_equal(picks, np.arange(count).repeat(len(picks) // count)):
        return x
    return llm.take(build, x, 1, picks)


def _multiply(to: Scope, *operands: Node, beta: float = 1, alpha: float = 1) -> Scores:
    *bias, query, key = operands
    heads = shape_at(to.node.meta["val"], 1)[:-2]
    queries = _all_heads(to, _heads(to, query, -2, heads), math.prod(heads))
    scores = Scores(queries, _heads(to, key, -1, heads), alpha)
    return scores.masked(bias[0]) if bias and beta else scores


def _all_heads(to: Scope, x: SSAValue, count: int) -> SSAValue:
    own = shape_of(x)[1]
    return llm.take(to.net.at(to.path), x, 1, np.arange(own).repeat(count // own))


def _change(to: Scope, *operands: Any, **options: Any) -> Scores:
    name, example = name_of(to.node), to.node.meta["val"]
    is_scores = [isinstance(x, Node) and isinstance(to.values.get(x), Scores) for x in operands]
    at = is_scores.index(True) if any(is_scores) else None
    if at is None or open_axes(example) != [example.dim() - 2, example.dim() - 1]:
        raise UntranslatableError(_FOREIGN)
    scores: Scores = to.values[operands[at]]
    others = [*operands[:at], *operands[at + 1 :]]
    if name in (*UNCHANGED, *RESHAPES) or (name == "mul" and to.known.number(others[0]) == 1):
        return scores
    if scores.is_normalized or any(isinstance(x, Node) and x in to.values for x in others):
        raise UntranslatableError(_FOREIGN)
    number = to.known.number(others[-1]) if others and "softmax" not in name else None
    is_hidden = number is not None and number <= _HIDDEN
    match name:
        case "softmax" | "_softmax" if others[0] in (-1, example.dim() - 1):
            return attrs.evolve(scores, is_normalized=True)
        case "mul" if number and number > 0:
            return scores.times(number)
        case "div" if number and number > 0 and at == 0 and not options:
            return scores.times(1 / number)
        case "tanh" if scores.outer is None and not scores.masks:
            return attrs.evolve(scores, outer=1.0)
        case "add" if not options:
            return scores if number is not None else scores.masked(others[0])
        case "masked_fill" if is_hidden:
            return scores.masked(others[0], shows=False)
        case "where" if is_hidden:
            return scores.masked(others[0], shows=at == 1)
        case "max" | "maximum" | "clamp" | "clamp_min" if is_hidden and len(others) == 1:
            return scores
    raise UntranslatableError(_FOREIGN)


def _mix(to: Scope, weights: Node, *values: Node, **options: Any) -> SSAValue:
    scores = to.values.get(weights)
    if not (isinstance(scores, Scores) and scores.is_normalized and len(values) == 1):
        raise UntranslatableError("it mixes tokens by something other than a softmax's weights")
    return _attend(to, scores, _heads(to, values[0], -2, to.layout.sizes[:-2]))


def _whole(
    to: Scope,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> SSAValue:
    q, k, v = (_heads(to, x, -2, shape_at(x.meta["val"], 1)[:-2]) for x in (query, key, value))
    q = _all_heads(to, q, math.prod(to.layout.sizes[:-2]))
    scores = Scores(q, k, scale or shape_of(q)[-1] ** -0.5, is_causal=is_causal)
    if attn_mask is not None:
        scores = scores.masked(attn_mask, attn_mask.meta["val"].dtype == torch.bool or None)
    return _attend(to, scores, v)


def _attend(to: Scope, scores: Scores, value: SSAValue) -> SSAValue:
    build, wanted = to.net.at(to.path), shape_of(value)[-1]
    kv_heads = math.lcm(shape_of(scores.key)[1], shape_of(value)[1])
    key, value = (_all_heads(to, x, kv_heads) for x in (scores.key, value))
    size = shape_of(key)[-1]
    if wanted > size:
        raise UntranslatableError("its values' heads are larger than its keys'")
    value = llm.take(build, value, 2, np.arange(size) % wanted)  # the op has one size for all three
    scale = scores.scale * (scores.outer or 1)
    options = to.once((scores.masks, scores.is_causal), lambda: _visibility(to, scores))
    mixed = to(
        llm.AttentionOp,
        scores.query,
        key,
        value,
        scale=None if math.isclose(scale, size**-0.5, rel_tol=1e-7) else float(scale),
        soft_cap=scores.outer,
        **options,
    )
    return reshaped(build, llm.take(build, mixed, 2, range(wanted)), (to.layout.count,))


def _visibility(to: Scope, scores: Scores) -> dict[str, Any]:
    """The options of `llm.attention` that say what the masks do."""
    known = to.known
    if any(mask.node in to.values for mask in scores.masks):
        raise UntranslatableError("its mask depends on the text")
    named = {length for mask in scores.masks for length in known.lengths_named_by(mask.node)}
    widest = max((length for length in named if length <= known.longest), default=0)
    enough = min(widest + widest // 32 + 4 * SHORTEST_LIMIT, known.longest)
    rows = min(enough, _LONGEST_MASK)
    causal = np.tri(rows, dtype=bool)
    seen = causal.copy() if scores.is_causal else np.ones((rows, rows), bool)
    for mask in scores.masks:
        seen &= _shown(known.at(mask.node, rows), mask.shows)
    if (seen & ~causal).any():
        if to.is_causal:
            raise UntranslatableError("its tokens see later ones, so the model is not causal")
        if rows < enough or not seen.all():
            raise UntranslatableError("its tokens see later ones, but not the whole text")
        return {"bidirectional": True}
    window = int(seen[-1].sum())
    if window and np.array_equal(seen, causal & ~np.tri(rows, k=-window, dtype=bool)):
        if rows < enough:
            known.hold_to(rows)
        return {"window": window if window < rows else None}
    plain = int((seen != causal).any(axis=1).argmax())
    if plain < SHORTEST_LIMIT or not to.is_causal:
        raise UntranslatableError("its mask is neither causal nor a sliding window")
    known.hold_to(plain)
    return {}


def _shown(mask: torch.Tensor, shows: bool | None) -> Array:
    distinct = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    values = np.atleast_2d(distinct.numpy())
    values = values.reshape(-1, *values.shape[-2:])
    if shows is None and ((values != 0) & (values > _HIDDEN)).any():
        raise UntranslatableError("it adds a bias to its scores by position, as ALiBi does")
    shown = values > _HIDDEN if shows is None else values.astype(bool) == shows
    if (shown != shown[:1]).any():
        raise UntranslatableError("its mask differs from one head to the next")
    return np.asarray(shown[0])
