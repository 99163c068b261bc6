"""Rewrites for the parameters and ranks that the HTP refuses of ops on images. All are exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from npuc.dialects.encodings import Blockwise
from npuc.dialects.qnn.graph import DataType, Node, Role
from npuc.dialects.qnn.nodes import real_values
from npuc.dialects.qnn.op_table import CONVOLUTIONS, MODES
from npuc.dialects.qnn.shapes import spatial
from npuc.ir.arrays import Array
from npuc.targets.htp.repair.revision import Revision, Rewrite, has_values, need
from npuc.targets.htp.rules.facts import CHANNEL_NORMS

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _nearest(node: Node, before: int, after: int) -> Array:
    """The element that each of an axis's new places takes."""
    modes, places = MODES["Resize"], np.arange(after)
    transformation = modes["transformation_mode"][node.param("transformation_mode", 0)]
    if transformation == "asymmetric":
        sources = places * before / after
    elif transformation == "align_corners":
        sources = places * (before - 1) / max(1, after - 1)
    elif transformation == "pytorch_half_pixel" and after == 1:
        sources = np.zeros(1)
    else:
        sources = (2 * places + 1) * before / (2 * after) - 0.5
    unset = 1 if transformation == "align_corners" else 2  # the one that the HTP has
    rounding = modes["nearest_mode"][node.param("nearest_mode", unset)]
    return np.clip(_ROUNDINGS[rounding](sources), 0, before - 1)


def _gathered(revision: Revision) -> None:
    node, result, x = revision.node, revision.result, revision.node.inputs[0]
    axes = [axis for axis, size in enumerate(x.dims) if size != result.dims[axis]] or [0]
    for axis in axes:
        picked = _nearest(node, x.dims[axis], result.dims[axis])
        like = {"dtype": DataType.I32, "encoding": None, "dims": picked.shape}
        indices = revision.constant(result, "indices", picked.copy, **like)
        if axis == axes[-1]:
            revision.add("Gather", [x, indices], result, axis=axis)
        else:
            x = revision.compute("Gather", [x, indices], axis=axis)


def _stride_apart(revision: Revision) -> None:
    node, result = revision.node, revision.result
    strides = spatial(node, "stride")
    spans = (np.array(node.inputs[1].dims[:-2]) - 1) * spatial(node, "dilation")
    sizes = node.inputs[0].dims[1:-1] + spatial(node, "pad_amount", 0, 2) - spans
    dense = revision.inner(result, "dense", dims=(result.dims[0], *sizes.tolist(), result.dims[-1]))
    revision.keep(outputs=[dense], stride=[1] * len(strides))
    steps = [1, *strides.tolist(), 1]
    ranges = [[0, size, step] for size, step in zip(dense.dims, steps, strict=True)]
    revision.add("StridedSlice", [dense], result, ranges=ranges)


def _spread_filter(revision: Revision) -> None:
    x, weight, *bias = revision.node.inputs
    need(weight.role is Role.CONSTANT and not isinstance(weight.encoding, Blockwise))
    steps = [*spatial(revision.node, "dilation").tolist(), 1, 1]
    dims = tuple((size - 1) * step + 1 for size, step in zip(weight.dims, steps, strict=True))

    def spread() -> Array:
        values = np.zeros(dims)
        values[tuple(slice(None, None, step) for step in steps)] = real_values(weight)
        return values

    wide = revision.constant(weight, "spread", spread if has_values(weight) else None, dims=dims)
    revision.keep([x, wide, *bias], dilation=None)


def _as_an_image(revision: Revision) -> None:
    x, *affine = revision.node.inputs
    need(len(x.dims) > 2)
    dims = (x.dims[0], math.prod(x.dims[1:-2]), *x.dims[-2:])
    revision.keep_reshaped([revision.reshape(x, dims), *affine], [dims])


def _with_beta(revision: Revision) -> None:
    x, gamma = revision.node.inputs
    revision.keep([x, gamma, revision.constant(gamma, "zeros", lambda: np.zeros(gamma.dims))])


def rewrites(node: Node) -> Iterator[Rewrite]:
    if node.type == "Resize" and not node.param("interpolation_mode"):
        yield Rewrite("spell", "write it as a Gather along each axis", _gathered, 0.05)
    elif node.type == "Resize" and "nearest_mode" in node.params:
        action = "leave out `nearest_mode`, which it does not use"
        yield Rewrite("spell", action, lambda revision: revision.keep(nearest_mode=None))
    elif node.type in CHANNEL_NORMS:
        yield Rewrite("rank", "give it an image of four axes", _as_an_image, 0.001)
        if len(node.inputs) == 2:
            yield Rewrite("beta", "give it a beta of zeros", _with_beta, 0.001)
    elif node.type in CONVOLUTIONS and np.max(node.param("dilation", 1)) > 1:
        action = "put the dilation's zeros in the filter"
        yield Rewrite("dilation", action, _spread_filter, 0.05)
        if not node.type.startswith("Transpose"):
            yield Rewrite("stride", "take the stride in a slice after it", _stride_apart, 0.06)
