"""`fold-into-weights`: slices, orders, factors and biases go into the layers that they follow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import blocks, llm
from npuc.dialects.interfaces.linearity import EndsInGain
from npuc.ir.arrays import Array
from npuc.ir.graphs import users
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight
from npuc.passes.patterns.rewrite import Match, apply_rewrites
from npuc.passes.patterns.terms import Ops, Term
from npuc.passes.quant.constants import float_weight
from npuc.passes.raising.raising import Raising, reshaped, unreshaped


@dataclass(frozen=True)
class FoldIntoWeightsPass(ModulePass):
    """Moves what only rearranges or scales a layer's outputs into its weights. Exact in float.

    A projection whose result is cut into queries, keys and values becomes three, so that each gets
    a range of its own. An `llm.take` moves back through norms into the projection, or vanishes if
    queries and keys have the same one. A constant factor or bias joins the projection or the norm
    before it.

    ```mlir
    %both = llm.linear %x, %w : tensor<?x32xf32>
    %gate = llm.slice %both {axis = 1, start = 0, stop = 16} : tensor<?x16xf32>
    %up = llm.slice %both {axis = 1, start = 16, stop = 32} : tensor<?x16xf32>
    // becomes
    %gate = llm.linear %x, %first_rows : tensor<?x16xf32>
    %up = llm.linear %x, %last_rows : tensor<?x16xf32>
    ```
    """

    name = "fold-into-weights"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rewrites(op, [JoinReshapes(), DropOrder(), FoldTake(), FoldFactor(), FoldBias()])


class Folding(Raising):
    verb = "folded"


class JoinReshapes(Folding):
    roots = (llm.ReshapeOp,)
    allows_other_users = True

    def pattern(self, op: Ops, x: Any) -> Term:
        return op.reshape(op.reshape(x))

    def replacement(self, build: Build, match: Match) -> SSAValue:
        return reshaped(build, match.x, shape_of(match.result))


class DropOrder(Folding):
    """A dot product doesn't depend on the order of its terms."""

    roots = (llm.AttentionOp,)
    allows_other_users = True

    def pattern(self, op: Ops, query: Any, key: Any, value: Any, order: Any) -> Term:
        query, key = (op.take(x, axis=2, indices=order) for x in (query, key))
        return op.attention(query, key, value)

    def check(self, match: Match) -> str | None:
        is_order = sorted(match.order) == [*range(shape_of(match.key)[2])]
        return (
            None
            if is_order and shape_of(match.query) == shape_of(match.result)
            else ("the queries and keys are not only reordered")
        )

    def replacement(self, build: Build, match: Match) -> SSAValue:
        options: dict[str, Any] = match.root.attributes
        return build(llm.AttentionOp, match.query, match.key, match.value, **options)


class FoldTake(Folding):
    roots = (llm.SliceOp, llm.TakeOp)

    def pattern(self, op: Ops, x: Any) -> Term:
        return op.slice(x) | op.take(x)

    def considers(self, root: Operation) -> bool:
        return super().considers(root) and _cut_layer(root.operands[0]) is not None

    def check(self, match: Match) -> str | None:
        layer = _cut_layer(match.x)
        assert layer is not None
        readers = [*_readers(layer.result)]
        if not all(isinstance(each, self.roots) for each in readers):
            return "the layer's whole result is needed too"
        channels = np.concatenate([*map(_channels, readers)])
        if len(set(channels)) < len(channels):
            return "some of the layer's outputs would be computed twice"
        if isinstance(layer, EndsInGain) and len(channels) < _count(layer.result):
            return "a norm needs all its channels"
        is_alike = _within_rows(layer, _channels(match.root)) is not None
        return None if is_alike else "the layer's heads are not all treated alike"

    def replacement(self, build: Build, match: Match) -> SSAValue:
        layer = _cut_layer(match.x)
        assert layer is not None
        rows, x = _within_rows(layer, _channels(match.root)), layer.operands[0]
        assert rows is not None
        if isinstance(layer, llm.IndexedLinearOp):
            return reshaped(build, _with_rows(build, layer, rows), shape_of(match.result))
        if isinstance(layer, EndsInGain):
            x = llm.take(build, x, len(shape_of(x)) - 1, rows)
        is_run = np.array_equal(rows, rows[0] + np.arange(len(rows)))
        weights = [
            blocks.sliced(weight, 0, int(rows[0]), int(rows[-1]) + 1)
            if is_run
            else blocks.taken_rows(weight, rows.tolist())
            for weight in _weights(layer)
        ]
        return _rebuilt(build, match, layer, x, weights, len(rows))


class FoldFactor(Folding):
    roots = (llm.MulOp,)

    def pattern(self, op: Ops, x: Any, factor: Any) -> Term:
        return op.mul(x, op.named(factor, op.weight()))

    def considers(self, root: Operation) -> bool:
        return super().considers(root) and any(map(_scaled_layer, root.operands))

    def check(self, match: Match) -> str | None:
        if not _is_private(match.x) or shape_of(match.x) != shape_of(match.result):
            return "the layer's own result is needed too"
        layer = _layer_of(match.x)
        if shape_of(match.factor) and (
            layer is None or _spread(match.factor, match, layer) is None
        ):
            return "the layer's heads are not all treated alike"
        return None

    def replacement(self, build: Build, match: Match) -> SSAValue:
        layer = _scaled_layer(match.x)
        assert layer is not None
        x, weights = layer.operands[0], _weights(layer)
        if isinstance(layer, llm.RopeOp) or (_is_tied(layer) and not shape_of(match.factor)):
            x = build(llm.MulOp, x, match.factor)  # on to the layer before
            y = build(type(layer), x, *layer.operands[1:])
            return reshaped(build, y, shape_of(match.result))
        factors = _spread(match.factor, match, layer)
        assert factors is not None
        if isinstance(layer, llm.LinearOp):
            scaled = [weights[0] * factors.reshape([-1, 1]), *(w * factors for w in weights[1:])]
        else:
            scaled = [weight * factors for weight in weights] or [factors]
        return _rebuilt(build, match, layer, x, scaled)


class FoldBias(Folding):
    roots = (llm.AddOp,)

    def pattern(self, op: Ops, x: Any, bias: Any) -> Term:
        return op.add(x, op.named(bias, op.weight()))

    def considers(self, root: Operation) -> bool:
        layers = (layer for layer in map(_layer_of, root.operands) if layer and layer.operands[1:])
        return super().considers(root) and any(not isinstance(x, llm.RmsNormOp) for x in layers)

    def check(self, match: Match) -> str | None:
        layer = _layer_of(match.x)
        assert layer is not None
        if not _is_private(match.x) or shape_of(match.x) != shape_of(match.result):
            return "the layer's own result is needed too"
        return None if _spread(match.bias, match, layer) else "each head has a bias of its own"

    def replacement(self, build: Build, match: Match) -> SSAValue:
        layer = _layer_of(match.x)
        assert layer is not None
        (weight, *own), bias = _weights(layer), _spread(match.bias, match, layer)
        assert bias is not None
        weights = [weight, own[0] + bias if own else bias]
        return _rebuilt(build, match, layer, layer.operands[0], weights)


def _layer_of(value: SSAValue) -> TensorOp | None:
    """The projection or the norm with constant weights that gives it, in some shape."""
    op = unreshaped(value).owner
    is_layer = isinstance(op, llm.LinearOp | llm.RmsNormOp | llm.LayerNormOp)
    return op if is_layer and all(map(float_weight, op.operands[1:])) else None  # type: ignore


def _cut_layer(value: SSAValue) -> TensorOp | None:
    op = unreshaped(value).owner
    return op if isinstance(op, llm.IndexedLinearOp) and _weights(op) else _layer_of(value)


def _with_rows(build: Build, layer: llm.IndexedLinearOp, rows: Array) -> SSAValue:
    """With only these outputs of each expert."""
    build, (stacked, inputs) = Build(build.point, layer.location), shape_of(layer.weight)
    kept = np.arange(stacked).reshape(layer.count, -1)[:, rows].ravel().tolist()
    (whole,) = _weights(layer)
    weight = llm.constant(build, blocks.taken_rows(whole, kept), (len(kept), inputs))
    return build(type(layer), layer.input, weight, layer.indices, experts=layer.count)


def _scaled_layer(value: SSAValue) -> TensorOp | None:
    op = unreshaped(value).owner
    return op if isinstance(op, llm.RopeOp) else _layer_of(value)


def _weights(layer: Operation) -> list[Weight]:
    return [weight for operand in layer.operands[1:] if (weight := float_weight(operand))]


def _is_tied(layer: Operation) -> bool:
    """Whether it is an LM head that shares the embedding's table, and should go on doing so."""
    tables = (op.table for op in layer.parent.ops if isinstance(op, llm.EmbeddingOp))  # type: ignore
    return isinstance(layer, llm.LinearOp) and any(
        _weights(layer) == [float_weight(t)] for t in tables
    )


def _is_private(value: SSAValue) -> bool:
    return len([*_readers(unreshaped(value))]) == 1


def _readers(value: SSAValue) -> Iterator[Operation]:
    for user in users(value):
        yield from _readers(user.result) if isinstance(user, llm.ReshapeOp) else [user]


def _count(value: SSAValue) -> int:
    return math.prod(shape_of(value)[1:])


def _channels(take: Operation) -> Array:
    """Which of its operand's channels it gives."""
    assert isinstance(take, TensorOp)
    x = take.operands[0]
    return take.evaluate(np.arange(_count(x)).reshape(1, *shape_of(x)[1:])).reshape(-1)


def _within_rows(layer: TensorOp, channels: Array) -> Array | None:
    """The indices along the last axis that give these channels of the layer's result, if any."""
    width = shape_of(layer.result)[-1]
    heads = _count(layer.result) // width
    if len(channels) % heads:
        return None
    rows = channels.reshape(heads, -1) - width * np.arange(heads)[:, None]
    is_whole = not isinstance(layer, EndsInGain) or rows.shape[1] == width
    return np.asarray(rows[0]) if is_whole and (rows == rows[0]).all() else None


def _spread(constant: SSAValue, match: Match, layer: TensorOp) -> Weight | None:
    """The constant, with a value for each of the layer's outputs, unless its heads' differ."""
    weight, own = float_weight(constant), shape_of(constant)
    channels, width = shape_of(match.result)[1:], shape_of(layer.result)[-1]
    if weight is None or len(own) > len(channels):
        return None
    if own == (width,):
        return weight
    if math.prod(own) == 1:
        return Weight("broadcast", (weight.reshape([1]), (width,)))
    is_flat = math.prod(channels) == width
    return Weight("broadcast", (weight, channels)).reshape([width]) if is_flat else None


def _rebuilt(
    build: Build,
    match: Match,
    layer: TensorOp,
    x: SSAValue,
    weights: Sequence[Weight],
    outputs: int | None = None,
) -> SSAValue:
    """The layer with other weights, in its own module and in the shape of the match."""
    build, outputs = Build(build.point, layer.location), outputs or shape_of(layer.result)[-1]
    inputs = [shape_of(x)[-1]] if isinstance(layer, llm.LinearOp) else []
    shapes = ([outputs, *inputs], [outputs])
    constants = [llm.constant(build, *pair) for pair in zip(weights, shapes, strict=False)]
    options: dict[str, Any] = layer.attributes
    return reshaped(build, build(type(layer), x, *constants, **options), shape_of(match.result))
