"""Rewrites that only change shapes: folding ranks and moving axes. All are exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from npuc.dialects.qnn.graph import Node, Tensor
from npuc.dialects.qnn.op_table import REDUCTIONS
from npuc.dialects.qnn.shapes import Dims, is_elementwise
from npuc.targets.htp.repair.revision import Revision, Rewrite, need
from npuc.targets.htp.rules.facts import FIRST_BY_DEFAULT, NORMS

NATIVE_RANK = 4
_SOFTMAXES = ("Softmax", "LogSoftmax")
ARG_EXTREMES = ("Argmax", "Argmin")
_PER_AXIS = {
    "StridedSlice": ("ranges", 3),
    "Tile": ("multiples", 1),
    "Pad": ("pad_amount", 2),
}


def padded(dims: Sequence[int], rank: int) -> Dims:
    return (*[1] * (rank - len(dims)), *dims)


def _groups(labels: Sequence[Hashable], sizes: Dims) -> list[list[int]]:
    """Four runs of axes. Those of size 1 are dropped, and neighbours with equal labels join.

    An axis labelled None stays alone.
    """
    groups = [[axis] for axis, size in enumerate(sizes)]
    for wants_unit in (True, False):
        place = 0
        while len(groups) > NATIVE_RANK and place < len(groups) - (not wants_unit):
            axis = groups[place][0]
            if wants_unit and sizes[axis] == 1 and labels[axis] not in (None, "along"):
                del groups[place]
            elif (
                not wants_unit
                and labels[axis] is not None
                and labels[axis] == labels[groups[place + 1][0]]
            ):
                groups[place : place + 2] = [groups[place] + groups[place + 1]]
            else:
                place += 1
    return [*([] for _ in range(NATIVE_RANK - len(groups))), *groups]


def _fold(dims: Dims, groups: Sequence[Sequence[int]]) -> Dims:
    return tuple(math.prod(dims[axis] for axis in group) for group in groups)


def _broadcasting(revision: Revision, fixed: int) -> None:
    """Fold an op that broadcasts over all but its last `fixed` axes."""
    node, result = revision.node, revision.result
    operands = node.inputs[:2] if fixed else node.inputs
    shapes = [padded(tensor.dims, len(result.dims)) for tensor in operands]
    labels: list[Hashable] = [
        tuple(size == 1 for size in axis) for axis in zip(*shapes, strict=True)
    ]
    labels[len(labels) - fixed :] = [None] * fixed
    groups = _groups(labels, result.dims)
    inputs = [
        revision.reshape(t, _fold(dims, groups)) for t, dims in zip(operands, shapes, strict=True)
    ]
    revision.keep_reshaped([*inputs, *node.inputs[len(inputs) :]], [_fold(result.dims, groups)])


def axes_of(node: Node) -> list[int]:
    rank = len(node.inputs[0].dims)
    given = node.param("axes", node.param("axis", 0 if node.type in FIRST_BY_DEFAULT else -1))
    return sorted({axis % rank for axis in np.ravel(given).tolist()})


def _along_axes(revision: Revision) -> None:
    node, dims, axes = revision.node, revision.node.inputs[0].dims, axes_of(revision.node)
    groups = _groups(["along" if axis in axes else "free" for axis in range(len(dims))], dims)
    moved = [place for place, group in enumerate(groups) if set(group) & set(axes)]
    data = node.inputs if node.type == "Concat" else node.inputs[:1]
    inputs = [
        *(revision.reshape(t, _fold(t.dims, groups)) for t in data),
        *node.inputs[len(data) :],
    ]
    params: dict[str, Any] = {}
    if node.type not in ("TopK", "HadamardTransform"):
        params = {"axes": moved} if "axes" in node.params else {"axis": moved[0]}
    if node.type in (*REDUCTIONS, *ARG_EXTREMES):
        kept = [1 if place in moved else size for place, size in enumerate(inputs[0].dims)]
        return revision.keep_reshaped(inputs, [kept], **params, keep_dims=True)
    return revision.keep_reshaped(inputs, [_fold(t.dims, groups) for t in node.outputs], **params)


def _per_axis(revision: Revision) -> None:
    node, x = revision.node, revision.node.inputs[0]
    name, width = _PER_AXIS[node.type]
    need(not any(node.param(key) for key in ("begin_mask", "end_mask", "new_axes_mask")))
    rows, shrunk = np.reshape(node.param(name), (-1, width)).tolist(), node.param("shrink_axes", 0)
    sizes = iter(revision.result.dims)
    result = tuple(1 if shrunk >> axis & 1 else next(sizes) for axis in range(len(x.dims)))
    rows = [[r[0], r[0] + 1, 1] if shrunk >> axis & 1 else r for axis, r in enumerate(rows)]

    def whole(size: int) -> list[int]:
        return {3: [0, size, 1], 1: [1], 2: [0, 0]}[width]

    labels = [
        "free" if row == whole(size) else None for row, size in zip(rows, x.dims, strict=True)
    ]
    groups = _groups(labels, x.dims)
    dims = _fold(x.dims, groups)
    rows = [
        rows[g[0]] if len(g) == 1 else whole(size) for g, size in zip(groups, dims, strict=True)
    ]
    params = {name: np.ravel(rows).tolist() if width == 1 else rows, "shrink_axes": None}
    revision.keep_reshaped([revision.reshape(x, dims)], [_fold(result, groups)], **params)


def _gather(revision: Revision) -> None:
    table, indices = revision.node.inputs
    axis = revision.node.param("axis", 0) % len(table.dims)
    before = (math.prod(table.dims[:axis]),) * (axis > 0)
    after = math.prod(table.dims[axis + 1 :])
    flat = [revision.reshape(table, (*before, table.dims[axis], after))]
    flat.append(revision.reshape(indices, (indices.size,)))
    revision.keep_reshaped(flat, [(*before, indices.size, after)], axis=len(before))


def _scatter(revision: Revision) -> None:
    data, indices, updates = revision.node.inputs
    depth = indices.dims[-1]
    count, rest = indices.size // depth, (math.prod(data.dims[depth:]),) * (depth < len(data.dims))
    shapes = [(*data.dims[:depth], *rest), (count, depth), (count, *rest)]
    inputs = [
        revision.reshape(*pair) for pair in zip((data, indices, updates), shapes, strict=True)
    ]
    revision.keep_reshaped(inputs, shapes[:1])


def _fully_connected(revision: Revision) -> None:
    x, weight, *bias = revision.node.inputs
    rows = x.size // weight.dims[1]
    inputs = [revision.reshape(x, (rows, weight.dims[1])), weight, *bias]
    revision.keep_reshaped(inputs, [(rows, weight.dims[0])], keep_dims=None)


def _transpose(revision: Revision) -> None:
    """Axes that travel together become one. If too many remain, they are moved a run at a time."""
    x = revision.node.inputs[0]
    wanted = [axis for axis in np.ravel(revision.node.param("perm")).tolist() if x.dims[axis] > 1]
    present = sorted(wanted)
    runs = [
        [axis for _, axis in run]
        for _, run in groupby(enumerate(wanted), lambda pair: present.index(pair[1]) - pair[0])
    ]
    current = sorted(runs)
    if len(runs) <= NATIVE_RANK:
        spare = NATIVE_RANK - len(runs)
        order = [*range(spare), *(spare + current.index(run) for run in runs)]
        folded = revision.reshape(x, padded(_fold(x.dims, current), NATIVE_RANK))
        return revision.keep_reshaped([folded], [[folded.dims[axis] for axis in order]], perm=order)
    moved: Tensor = x
    for place, run in enumerate(runs):
        if (found := current.index(run)) > place:
            parts = current[:place], current[place:found], [run], current[found + 1 :]
            dims = [math.prod(_fold(x.dims, part)) for part in parts]
            moved = revision.compute(
                "Transpose", [revision.reshape(moved, dims)], perm=[0, 2, 1, 3]
            )
            current.insert(place, current.pop(found))
    need(moved.encoding == revision.result.encoding)
    revision.add("Reshape", [moved], revision.result)
    return None


def _as_reshape(revision: Revision) -> None:
    revision.add("Reshape", revision.node.inputs, revision.result)


def _pack(revision: Revision) -> None:
    """A Concat of rows, each all that a part has from the new axis on."""
    parts, result = revision.node.inputs, revision.result
    rows = math.prod(result.dims[: revision.node.param("axis") % len(result.dims)])
    flat = [revision.reshape(part, (rows, part.size // rows)) for part in parts]
    joined = revision.inner(result, "joined", dims=(rows, result.size // rows))
    revision.add("Reshape", [revision.add("Concat", flat, joined, axis=1)], result)


def _unpack(revision: Revision) -> None:
    node, x = revision.node, revision.node.inputs[0]
    rows = math.prod(x.dims[: axes_of(node)[0]])
    flat, width = revision.reshape(x, (rows, x.size // rows)), revision.result.size // rows
    for place, result in enumerate(node.outputs):
        part = revision.inner(result, "part", dims=(rows, width))
        ranges = [[0, rows, 1], [place * width, (place + 1) * width, 1]]
        revision.add("Reshape", [revision.add("StridedSlice", [flat], part, ranges=ranges)], result)


_FOLDS: dict[str, Callable[[Revision], None]] = {
    **dict.fromkeys((*_SOFTMAXES, *NORMS, *REDUCTIONS), _along_axes),
    **dict.fromkeys(("Concat", "Split", "TopK", "HadamardTransform"), _along_axes),
    **dict.fromkeys((*ARG_EXTREMES, "CumulativeSum", "L2Norm", "ChannelShuffle"), _along_axes),
    **dict.fromkeys(_PER_AXIS, _per_axis),
    **dict.fromkeys(("Squeeze", "ExpandDims"), _as_reshape),
    "Pack": _pack,
    "UnPack": _unpack,
    "MatMul": lambda revision: _broadcasting(revision, 2),
    "FullyConnected": _fully_connected,
    "Gather": _gather,
    "ScatterNd": _scatter,
    "Transpose": _transpose,
}


def _flat_operands(revision: Revision) -> None:
    """A norm's gamma and beta have one axis for each that it normalizes."""
    x, *affine = revision.node.inputs
    dims = [x.dims[axis] for axis in axes_of(revision.node)]
    need(all(tensor.size == math.prod(dims) for tensor in affine))
    revision.keep([x, *(revision.reshape(tensor, dims) for tensor in affine)])


def _on_last_axis(revision: Revision) -> None:
    node, axes = revision.node, axes_of(revision.node)
    x, *affine = node.inputs
    need(axes == [*range(axes[0], axes[-1] + 1)])
    before, after = math.prod(x.dims[: axes[0]]), math.prod(x.dims[axes[-1] + 1 :])
    along = x.size // (before * after)
    need(all(tensor.size == along for tensor in affine))
    affine = [revision.reshape(tensor, (along,)) for tensor in affine]
    params: dict[str, Any] = {"axes": [2]} if node.type in NORMS else {"axis": 2}
    if after == 1:
        rows = revision.reshape(x, (1, before, along))
        return revision.keep_reshaped([rows, *affine], [rows.dims], **params)
    turned = revision.compute(
        "Transpose", [revision.reshape(x, (before, along, after))], perm=[0, 2, 1]
    )
    made = revision.inner(revision.result, "turned", dims=turned.dims)
    revision.keep([turned, *affine], [made], **params)
    revision.add(
        "Reshape", [revision.compute("Transpose", [made], perm=[0, 2, 1])], revision.result
    )
    return None


def rewrites(node: Node) -> Iterator[Rewrite]:
    if node.type in NORMS and len(node.inputs) > 1:
        yield Rewrite("gamma", "give gamma one axis", _flat_operands)
    if node.type in _FOLDS:
        yield Rewrite("rank", "fold its axes", _FOLDS[node.type], 0.001)
    elif is_elementwise(node):
        yield Rewrite("rank", "fold its axes", lambda revision: _broadcasting(revision, 0), 0.001)
    if node.type in (*NORMS, *_SOFTMAXES):
        yield Rewrite("axis", "move the axis to the end", _on_last_axis, 0.002)
