"""Ops that move elements about. They work on codes, and re-encode only if encodings differ."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npuc.dialects.encodings import PerAxis
from npuc.dialects.qnn.graph import Node
from npuc.dialects.qnn.semantics.kernels import (
    Builder,
    Context,
    Kernel,
    in_reals,
    per_tensor,
    recoder,
)
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

_PAD_SCHEMES = ("constant", "symmetric", "reflect", "edge")


def _moving(node: Node, context: Context, move: Callable[..., Any]) -> Kernel:
    """The kernel that picks elements of the first input, as `move` does."""
    source, result = node.inputs[0], node.outputs[0]
    dims = result.dims
    if source.dtype.is_quantized and per_tensor(source) is None:
        return in_reals(node, context, move)
    if recode := recoder(source, result, context):
        return lambda *inputs: (recode(move(*inputs).reshape(dims)),)
    return lambda *inputs: (move(*inputs).reshape(dims),)


def _reshape(node: Node, context: Context) -> Kernel:
    return _moving(node, context, lambda x, *_: x)


def _transpose(node: Node, context: Context) -> Kernel:
    order = node.param("perm")
    return _moving(node, context, lambda x: x.transpose(order))


def _tile(node: Node, context: Context) -> Kernel:
    multiples = node.param("multiples")
    return _moving(node, context, lambda x: np.tile(x, multiples))


def _strided_slice(node: Node, context: Context) -> Kernel:
    from_start, to_end = node.param("begin_mask", 0), node.param("end_mask", 0)
    shrunk = node.param("shrink_axes", 0)

    def along(axis: int, begin: int, end: int, stride: int) -> slice:
        if shrunk >> axis & 1:
            return slice(begin, begin + 1 or None)
        runs_to_end = to_end >> axis & 1 or (stride < 0 and end == -1)
        return slice(
            None if from_start >> axis & 1 else begin, None if runs_to_end else end, stride
        )

    index = tuple(along(axis, *bounds) for axis, bounds in enumerate(node.param("ranges")))
    return _moving(node, context, lambda x: x[index])


def _pad(node: Node, context: Context) -> Kernel:
    amounts, scheme = node.param("pad_amount"), _PAD_SCHEMES[node.param("scheme", 0)]
    options: dict[str, Any] = {"mode": scheme}
    if scheme == "constant":  # the constant is a code, and by default the code of zero
        zero = -encoding.offset if (encoding := per_tensor(node.inputs[0])) else 0
        options["constant_values"] = node.param("pad_constant_value", zero)
    return _moving(node, context, lambda x: np.pad(x, amounts, **options))


def _checked(node: Node, indices: Array, size: int) -> Array:
    if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
        raise InputError(f"{node.name} was given an index outside its {size} entries")
    return indices


def _gather(node: Node, context: Context) -> Kernel:
    axis = node.param("axis", 0) % len(node.inputs[0].dims)
    size, before = node.inputs[0].dims[axis], (slice(None),) * axis
    return _moving(node, context, lambda x, at: x[(*before, _checked(node, at, size))])


def _gather_elements(node: Node, context: Context) -> Kernel:
    axis = node.param("axis", 0)
    size = node.inputs[0].dims[axis]
    return _moving(
        node, context, lambda x, at: np.take_along_axis(x, _checked(node, at, size), axis)
    )


class Chosen(np.ndarray[Any, Any]):
    """The codes that a Mux gives, which a product reads with their own tensor's scales."""

    encoding: PerAxis


def selected(mux: Node, selector: Array) -> int:
    if not 0 <= (index := int(selector.item())) < len(mux.inputs) - 1:
        raise InputError(f"{mux.name} was given an index outside its {len(mux.inputs) - 1} choices")
    return index


def _mux(node: Node, context: Context) -> Kernel:
    def kernel(selector: Array, *choices: Array) -> tuple[Array, ...]:
        index = selected(node, selector)
        codes, tensor = choices[index], node.inputs[1 + index]
        if not isinstance(tensor.encoding, PerAxis):
            recode = recoder(tensor, node.outputs[0], context)
            return (recode(codes) if recode else codes,)
        chosen = codes.view(Chosen)
        chosen.encoding = tensor.encoding
        return (chosen,)

    return kernel


def _scatter_nd(node: Node, context: Context) -> Kernel:
    combine = (None, np.add, np.multiply)[node.param("reduction", 0)]

    def scatter(data: Array, indices: Array, updates: Array) -> Array:
        result = data.copy()
        columns = np.moveaxis(indices, -1, 0)
        at = tuple(_checked(node, c, size) for c, size in zip(columns, data.shape, strict=False))
        if combine:
            combine.at(result, at, updates)
        else:
            result[at] = updates
        return result

    return in_reals(node, context, scatter)


def _joining(join: Callable[..., Array]) -> Builder:
    def build(node: Node, context: Context) -> Kernel:
        axis = node.param("axis", len(node.outputs[0].dims) - 1)
        recoders = [recoder(part, node.outputs[0], context) for part in node.inputs]
        if not any(recoders):
            return lambda *parts: (join(parts, axis),)
        return lambda *parts: (
            join([r(part) if r else part for r, part in zip(recoders, parts, strict=True)], axis),
        )

    return build


def _split(node: Node, context: Context) -> Kernel:
    """Split, and UnPack, whose parts have one element along the axis and drop it."""
    axis, dims = node.param("axis", 0), node.inputs[0].dims
    cuts = [0, *node.param("split_index", range(1, dims[axis])), dims[axis]]
    parts = [
        ((*[slice(None)] * axis, slice(start, stop)), recoder(node.inputs[0], part, context), part)
        for start, stop, part in zip(cuts, cuts[1:], node.outputs, strict=False)
    ]
    return lambda x: tuple(
        (recode(x[index]) if recode else x[index]).reshape(part.dims)
        for index, recode, part in parts
    )


BUILDERS: dict[str, Builder] = {
    "Concat": _joining(np.concatenate),
    "ElementWiseMux": _mux,
    "ExpandDims": _reshape,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Pack": _joining(np.stack),
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterNd": _scatter_nd,
    "Split": _split,
    "Squeeze": _reshape,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "UnPack": _split,
}
