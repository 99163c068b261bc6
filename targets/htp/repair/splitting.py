"""Rewrites for tensors whose rows are too long for VTCM.

The HTP cuts a tensor between rows, several at a time, and never within one. A Reshape next to
another op costs nothing, so the same elements are presented as shorter rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import Node, Tensor
from npuc.dialects.qnn.op_table import REDUCTIONS, operation_of
from npuc.dialects.qnn.shapes import is_elementwise
from npuc.targets.htp.repair.folding import ARG_EXTREMES, axes_of, padded
from npuc.targets.htp.repair.revision import Revision, Rewrite, need, span_of
from npuc.targets.htp.rules.facts import NORMS

_PIECE = 2048
_SHORTEST_PIECE = 8


def _piece(*lengths: int) -> int:
    """The longest short row into which all these lengths divide."""
    common = math.gcd(*lengths)
    piece = max(size for size in range(1, _PIECE + 1) if common % size == 0)
    need(piece >= _SHORTEST_PIECE)
    return piece


def _cut(tensor: Tensor, piece: int) -> tuple[int, ...]:
    *leading, width = tensor.dims
    return (*leading, width // piece, piece) if width > 1 else (*leading, 1, 1)


def _elementwise(revision: Revision) -> None:
    piece = _piece(revision.result.dims[-1])
    inputs = [revision.reshape(t, _cut(t, piece)) if t.dims else t for t in revision.node.inputs]
    revision.keep_reshaped(inputs, [_cut(revision.result, piece)])


def _relu(revision: Revision) -> None:
    """As a Maximum, since the backend would move a Relu back across the Reshapes."""
    x = revision.node.inputs[0]
    rows = revision.reshape(x, _cut(x, _piece(x.dims[-1])))
    zero = revision.constant(x, "zero", lambda: np.zeros(1), dims=(1,))
    made = revision.inner(revision.result, "pieces", dims=rows.dims)
    revision.add(
        "Reshape", [revision.add("ElementWiseMaximum", [rows, zero], made)], revision.result
    )


def _copy(revision: Revision) -> None:
    """A Reshape from an input straight to an output is a copy, which needs an op to tile."""
    x, piece = revision.node.inputs[0], _piece(revision.result.size)
    rows = revision.reshape(x, (x.size // piece, piece))
    revision.add("Reshape", [revision.compute("ElementWiseMaximum", [rows, rows])], revision.result)


def _joined(revision: Revision) -> None:
    """Concat and Split. Along the last axis, every cut must fall between the short rows."""
    node = revision.node
    piece = _piece(*(tensor.dims[-1] for tensor in (*node.inputs, *node.outputs)))
    (axis,) = axes_of(node)
    cuts = node.param("split_index")
    if cuts and axis == len(node.inputs[0].dims) - 1:
        cuts = [cut // piece for cut in cuts]
    inputs = [revision.reshape(tensor, _cut(tensor, piece)) for tensor in node.inputs]
    revision.keep_reshaped(
        inputs, [_cut(t, piece) for t in node.outputs], axis=axis, split_index=cuts
    )


def _slice(revision: Revision) -> None:
    node, x = revision.node, revision.node.inputs[0]
    *outer, (begin, end, stride) = np.reshape(node.param("ranges"), (-1, 3)).tolist()
    need(
        stride == 1
        and 0 <= begin < end
        and all(node.param(k) in (0, None) for k in node.params if k != "ranges")
    )
    piece = _piece(x.dims[-1], begin, end)
    ranges = [*outer, [begin // piece, end // piece, 1], [0, piece, 1]]
    revision.keep_reshaped(
        [revision.reshape(x, _cut(x, piece))], [_cut(revision.result, piece)], ranges=ranges
    )


def _across_rows(revision: Revision) -> None:
    """An op along other axes than the last, which treats each piece of a row as it does the row."""
    node, (x, *others) = revision.node, revision.node.inputs
    params: dict[str, Any] = {}
    if node.type == "ScatterNd":
        need(others[0].dims[-1] < len(x.dims))
    else:
        axes = axes_of(node)
        need(len(x.dims) - 1 not in axes)
        params = {"axes": axes} if "axes" in node.params else {"axis": axes[0]}
    piece = _piece(x.dims[-1])
    others[1:] = [revision.reshape(updates, _cut(updates, piece)) for updates in others[1:]]
    inputs = [revision.reshape(x, _cut(x, piece)), *others]
    revision.keep_reshaped(inputs, [_cut(revision.result, piece)], **params)


def _tile(revision: Revision) -> None:
    x, multiples = revision.node.inputs[0], [*revision.node.param("multiples"), 1]
    piece = _piece(x.dims[-1])
    rows = revision.reshape(x, _cut(x, piece))
    revision.keep_reshaped([rows], [_cut(revision.result, piece)], multiples=multiples)


def _pad(revision: Revision) -> None:
    """Along the last axis, only with a constant, and by whole pieces."""
    node, x = revision.node, revision.node.inputs[0]
    *outer, last = np.reshape(node.param("pad_amount"), (-1, 2)).tolist()
    need(not (any(last) and node.param("scheme")))
    piece = _piece(x.dims[-1], *last)
    pads = [*outer, [amount // piece for amount in last], [0, 0]]
    rows = revision.reshape(x, _cut(x, piece))
    revision.keep_reshaped([rows], [_cut(revision.result, piece)], pad_amount=pads)


def _transpose(revision: Revision) -> None:
    """The longest axis becomes two, which travel together."""
    x, order = revision.node.inputs[0], revision.node.param("perm")
    cut = x.dims.index(max(x.dims))
    piece = _piece(x.dims[cut])
    dims = (*x.dims[:cut], x.dims[cut] // piece, piece, *x.dims[cut + 1 :])
    order = [
        new for old in order for new in ([old, old + 1] if old == cut else [old + (old > cut)])
    ]
    revision.keep_reshaped([revision.reshape(x, dims)], [[dims[a] for a in order]], perm=order)


def _in_pieces(revision: Revision) -> Tensor:
    """The operand as [rows, pieces, piece], for an op along its last axis."""
    x = revision.node.inputs[0]
    need(axes_of(revision.node) == [len(x.dims) - 1])
    width, piece = x.dims[-1], _piece(x.dims[-1])
    return revision.reshape(x, (x.size // width, width // piece, piece))


def _reduce(revision: Revision) -> None:
    op, pieces = revision.node.type, _in_pieces(revision)
    element = Element.of(pieces)
    if op == "ReduceSum" and pieces.encoding:
        low, high = span_of(pieces)
        total = 2 * max(map(abs, span_of(revision.result)))
        count = pieces.dims[2]
        element = element.spanning(max(low * count, -total), min(high * count, total))
    partial = revision.compute(op, [pieces], element=element, axes=[2], keep_dims=False)
    revision.keep_reshaped([partial], [(pieces.dims[0], 1)], axes=[1], keep_dims=True)


def _softmax(revision: Revision) -> None:
    """Each piece's own softmax, weighted by the softmax of the pieces' log-sum-exps.

    A piece's log-sum-exp is its largest element less the logarithm of its largest probability.
    """
    need(revision.node.param("beta", 1) == 1)
    x = _in_pieces(revision)
    unit, reach = Element.of(x).probabilities(), math.log(x.dims[2])
    logarithms, sums = unit.spanning(-reach, 0), None
    if isinstance(x.encoding, PerTensor):
        low, high = span_of(x)
        sums = unit.spanning(low, high + reach)
    within = revision.compute("Softmax", [x], element=unit, axis=2)
    largest, likeliest = (
        revision.compute("ReduceMax", [each], axes=[2], keep_dims=False) for each in (x, within)
    )
    shortfall = revision.compute("ElementWiseLog", [likeliest], element=logarithms)
    totals = revision.compute("ElementWiseSubtract", [largest, shortfall], element=sums)
    shares = revision.reshape(
        revision.compute("Softmax", [totals], element=unit, axis=1), (*x.dims[:2], 1)
    )
    made = revision.inner(revision.result, "pieces", dims=x.dims)
    revision.add(
        "Reshape", [revision.add("ElementWiseMultiply", [within, shares], made)], revision.result
    )


def _log_softmax(revision: Revision) -> None:
    """As Softmax, with a sum of logarithms in place of the product."""
    need(revision.node.param("beta", 1) == 1)
    x, logarithms, sums = _in_pieces(revision), Element.of(revision.result), None
    if isinstance(x.encoding, PerTensor):
        low, high = span_of(x)
        sums = Element.of(x).spanning(low, high + math.log(x.dims[2]))
    within = revision.compute("LogSoftmax", [x], element=logarithms, axis=2)
    largest, likeliest = (
        revision.compute("ReduceMax", [each], axes=[2], keep_dims=False) for each in (x, within)
    )
    totals = revision.compute("ElementWiseSubtract", [largest, likeliest], element=sums)
    shares = revision.compute("LogSoftmax", [totals], element=logarithms, axis=1)
    parts = [within, revision.reshape(shares, (*x.dims[:2], 1))]
    made = revision.inner(revision.result, "pieces", dims=x.dims)
    revision.add("Reshape", [revision.add("ElementWiseAdd", parts, made)], revision.result)


def _row_by_row(revision: Revision) -> None:
    """Rows go to an outer axis, along which the HTP takes one at a time."""
    node = revision.node
    x, *others = node.inputs
    need(len(x.dims) > 1 and axes_of(node) == [len(x.dims) - 1])
    rows = x.size // x.dims[-1]
    lone = revision.reshape(x, (rows, 1, 1, x.dims[-1]))
    results = [padded((result.size // rows,), 3) for result in node.outputs]
    params: dict[str, object] = {"axis": 3} if "Softmax" in node.type else {}
    params |= {"axes": [3]} if "axes" in node.params else {}
    params |= {"keep_dims": True} if node.type in REDUCTIONS else {}
    revision.keep_reshaped([lone, *others], [(rows, *dims) for dims in results], **params)


_EXACT_CUTS = {
    "Concat": _joined,
    "Split": _joined,
    "StridedSlice": _slice,
    "Reshape": _copy,
    "Relu": _relu,
    "Tile": _tile,
    "Pad": _pad,
    "Transpose": _transpose,
}
_ACROSS_ROWS = (*REDUCTIONS, *ARG_EXTREMES, "Gather", "ScatterNd", "CumulativeSum", "L2Norm")


def rewrites(node: Node) -> Iterator[Rewrite]:
    action = "cut its rows into pieces that fit"
    if node.type in ("Softmax", "LogSoftmax", "TopK", *NORMS, *REDUCTIONS):
        yield Rewrite("rows", "take its rows one at a time", _row_by_row, 0.003)
    if node.type in _ACROSS_ROWS:
        yield Rewrite("across", action, _across_rows)
    if node.type == "LogSoftmax":
        yield Rewrite("split", action, _log_softmax, 2, "the result is rounded three times")
    elif node.type == "Softmax":
        cost = "probabilities are rounded twice, and a flat piece's share is off by up to 2%"
        yield Rewrite("split", action, _softmax, 2, cost)
    elif node.type in REDUCTIONS:
        is_exact = node.type in ("ReduceMax", "ReduceMin")
        cost = "exact" if is_exact else "each piece's result is rounded"
        yield Rewrite("split", action, _reduce, 0.004 if is_exact else 1, cost)
    elif operation_of(node) in _EXACT_CUTS:
        yield Rewrite("split", action, _EXACT_CUTS[operation_of(node)])
    elif is_elementwise(node):
        yield Rewrite("split", action, _elementwise)
