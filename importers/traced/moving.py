"""Ops that only move values. Each is run on a tensor of indices, to see where they go."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers.traced.known import FEW_ROWS, RESHAPES
from npuc.importers.traced.program import Layout, UntranslatableError, layout_of
from npuc.ir.arrays import Array
from npuc.ir.rewriting import Build
from npuc.ir.tensors import OPEN, Shape, shape_of

MOVES = (
    *RESHAPES,
    *("view_as", "reshape_as", "transpose", "permute", "t", "mT", "swapaxes", "movedim"),
    *("slice", "narrow", "select", "index", "index_select", "flip", "roll"),
    *("split", "split_with_sizes", "chunk", "tensor_split", "unbind"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile"),
)


def reshaped(build: Build, x: SSAValue, sizes: Shape) -> SSAValue:
    """With these sizes after its rows."""
    source = x.owner.input if isinstance(x.owner, llm.ReshapeOp) else x
    made = (use.operation for use in source.uses)
    forms = [source, *(op.result for op in made if isinstance(op, llm.ReshapeOp))]
    found = next((form for form in forms if shape_of(form)[1:] == sizes), None)
    return found or build(llm.ReshapeOp, source, shape=(OPEN, *sizes))


def numbered(layout: Layout) -> torch.Tensor:
    """A tensor in this layout whose elements count up, a token after a token."""
    return layout.restored(torch.arange(FEW_ROWS * layout.count))


def rearranged(
    build: Build, x: SSAValue, layout: Layout, moved: Any, example: Any
) -> SSAValue | None:
    """What an op makes of `x`, given that it made `moved` of `numbered(layout)`, unless nothing."""
    if not moved.numel():
        return None
    by_row = layout_of(example).rows_first(moved).numpy()
    order = by_row[0]
    if (by_row != order + layout.count * np.arange(FEW_ROWS)[:, None]).any():
        raise UntranslatableError("it moves values between tokens")
    if np.array_equal(order, np.arange(layout.count)):
        return x
    sizes = tuple(size for size in layout.sizes if size > 1) or (1,)
    for shape, axis in [((1, *sizes), 0), *((sizes, axis) for axis in range(len(sizes)))]:
        if (indices := _along(order, shape, axis)) is not None:
            return llm.take(build, reshaped(build, x, shape), 1 + axis, indices)
    places = np.arange(layout.count).reshape(sizes)
    for axes in itertools.permutations(range(len(sizes))):
        if np.array_equal(places.transpose(axes).reshape(-1), order):
            after_rows = [0, *(1 + axis for axis in axes)]
            return build(llm.TransposeOp, reshaped(build, x, sizes), order=after_rows)
    return llm.take(build, reshaped(build, x, (layout.count,)), 1, order)


def _along(order: Array, shape: Shape, axis: int) -> Array | None:
    """The indices along that axis which pick the elements in `order`, if some do."""
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if len(order) % (outer * inner):
        return None
    indices = order.reshape(outer, -1, inner)[0, :, 0] // inner
    places = np.arange(math.prod(shape)).reshape(shape)
    picked = places.take(indices, axis, mode="clip").reshape(-1)
    return np.asarray(indices) if indices.max() < shape[axis] and (picked == order).all() else None
