"""MatMul, FullyConnected and Conv2d.

Codes are multiplied as float64 numbers. Every product and partial sum is then an integer below
2**53, so BLAS accumulates exactly in whatever order it likes, and a row's result does not depend
on the rows beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from npuc.dialects.encodings import Blockwise, Encoding, PerAxis
from npuc.dialects.qnn.graph import DataType, Node, Tensor
from npuc.dialects.qnn.semantics.kernels import (
    Builder,
    Coder,
    Context,
    Kernel,
    in_reals,
    per_tensor,
    rounder,
)
from npuc.dialects.qnn.semantics.movement import Chosen
from npuc.dialects.qnn.semantics.rounding import SumScaler
from npuc.ir.arrays import Array

# Weights are widened a block at a time: one that stays in the cache, unless many rows share it.
_BLOCK_ELEMENTS = 1 << 16
_LARGEST_BLOCK_ELEMENTS = 1 << 21


def _multiply(left: Array, right: Array, multipliers: Array | None) -> Array:
    """`left` [..., K] in float64 times the codes `right` [K, N] and LPBQ's multipliers."""
    if right.ndim != 2 or (right.size <= _BLOCK_ELEMENTS and multipliers is None):
        product: Array = left @ right.astype(np.float64)
        return product
    inputs, outputs = right.shape
    rows = left.reshape(-1, inputs)
    width = max(16, min(_BLOCK_ELEMENTS * len(rows), _LARGEST_BLOCK_ELEMENTS) // inputs)
    result = np.empty((len(rows), outputs))
    for start in range(0, outputs, width):
        block = right[:, start : start + width].T
        if multipliers is not None:  # at most 7 × 16, so the product stays in a byte
            factors = multipliers[start : start + width].view(np.int8)
            block = block * np.repeat(factors, inputs // factors.shape[1], axis=1)
        np.matmul(rows, block.astype(np.float64).T, out=result[:, start : start + width])
    return result.reshape(*left.shape[:-1], outputs)


def _scaled_by_column(weight: Tensor, column_axis: int) -> bool:
    if not isinstance(weight.encoding, PerAxis | Blockwise):
        return per_tensor(weight) is not None
    rank = len(weight.dims)
    return weight.encoding.axis % rank == column_axis % rank


@attrs.frozen
class Layout:
    """How a node's first two inputs become the matrices of `left @ right`."""

    column_axis: int
    """The axis of the weight that is the result's last."""
    left: Callable[[Array], Array]
    right: Callable[[Array], Array]


@attrs.frozen
class Integers:
    """The terms of a product that is summed in integers."""

    x_offset: int
    weight_offset: int
    multipliers: Array | None
    bias_as_sums: Coder
    scaler: SumScaler

    @staticmethod
    def of(node: Node, context: Context, column_axis: int) -> Integers | None:
        x, weight = node.inputs[:2]
        given, result = per_tensor(x), per_tensor(node.outputs[0])
        if not (given and result and _scaled_by_column(weight, column_axis)):
            return None
        whole = per_tensor(weight)
        scales = np.array(whole.scale) if whole else context.channel_scales(weight)
        gain = scales.astype(np.float64) * (given.scale / result.scale)
        return Integers(
            given.offset,
            whole.offset if whole else 0,
            context.multipliers(weight) if isinstance(weight.encoding, Blockwise) else None,
            _bias_reader(node, context, gain * result.scale),
            SumScaler.of(context.htp_version, x.dtype, gain, -result.offset),
        )


def with_weight(node: Node, encoding: Encoding | None) -> Node:
    """The product, as it is when a Mux has chosen a weight with this encoding."""
    x, weight, *bias = node.inputs
    return attrs.evolve(node, inputs=(x, attrs.evolve(weight, encoding=encoding), *bias))


def _product(node: Node, context: Context) -> Kernel:
    """The kernel for `left @ right + bias`."""
    usual = _product_as_typed(node, context)

    def kernel(left: Array, right: Array, *bias: Array) -> tuple[Array, ...]:
        if not isinstance(right, Chosen):
            return usual(left, right, *bias)
        own = _product_as_typed(with_weight(node, right.encoding), context)
        return own(left, np.asarray(right), *bias)

    return kernel


def _product_as_typed(node: Node, context: Context) -> Kernel:
    if (layout := layout_of(node)) is None:
        return _grouped_convolution(node, context)
    if (terms := Integers.of(node, context, layout.column_axis)) is None:

        def in_floats(left: Array, right: Array, bias: Array | float = 0.0) -> Any:
            return _multiply(layout.left(left.astype(np.float64)), layout.right(right), None) + bias

        return in_reals(node, context, in_floats)

    result = node.outputs[0]
    finish = rounder(result.dtype, -terms.scaler.zero_point)
    # The HTP multiplies the codes as they are, and what it drops depends on their last byte.
    stray = terms.x_offset % 256 if terms.scaler.drops_a_byte else 0

    def sums_of(left: Array, right: Array) -> Array:
        sums = _multiply(left, right, terms.multipliers)
        return np.asarray(sums + terms.weight_offset * np.add.reduce(left, -1, keepdims=True))

    def kernel(left: Array, right: Array, bias: Array | None = None) -> tuple[Array, ...]:
        left, right = layout.left(left.astype(np.float64) + terms.x_offset), layout.right(right)
        part = sums_of(np.full((1, left.shape[-1]), float(stray)), right) if stray else 0.0
        constant = part if bias is None else part + terms.bias_as_sums(bias)
        return (finish(terms.scaler(sums_of(left, right) - part, constant)).reshape(result.dims),)

    return kernel


def _bias_reader(node: Node, context: Context, unit: Array) -> Coder:
    """From a bias's codes to the units of the sums."""
    if len(node.inputs) < 3 or (context.htp_version and node.inputs[2].dtype == DataType.QS32):
        return lambda codes: codes.astype(np.float64)  # the HTP ignores such a bias's own scale
    decode = context.decoder(node.inputs[2])
    return lambda codes: decode(codes) / unit


def _matmul(node: Node) -> Layout:
    flip_left, flip_right = node.param("transpose_in0"), node.param("transpose_in1")
    dims = node.inputs[1].dims
    is_one_matrix = len(dims) > 2 and all(size == 1 for size in dims[:-2])

    def arrange_right(right: Array) -> Array:
        if len(dims) == 1:
            return right[:, None]
        right = right.reshape(dims[-2:]) if is_one_matrix else right
        return right.mT if flip_right else right

    def arrange_left(left: Array) -> Array:
        return left.mT if flip_left else left

    return Layout(-2 if flip_right else -1, arrange_left, arrange_right)


def _fully_connected(node: Node) -> Layout:
    inputs = node.inputs[1].dims[-1]
    return Layout(0, lambda x: x.reshape(-1, inputs), lambda weight: weight.T)


def _conv2d(node: Node) -> Layout | None:
    """A convolution over [batch, height, width, channels] is a product of its patches."""
    *_, inputs, outputs = node.inputs[1].dims
    if node.inputs[0].dims[-1] // inputs != 1:
        return None
    return Layout(3, _patches(node), lambda weight: weight.reshape(-1, outputs))


def _patches(node: Node) -> Callable[[Array], Array]:
    height, width = node.inputs[1].dims[:2]
    stride, dilation = node.param("stride", [1, 1]), node.param("dilation", [1, 1])
    padding = node.param("pad_amount", [[0, 0], [0, 0]])
    if (height, width, *stride) == (1,) * 4 and not any(map(any, padding)):
        return lambda x: x.reshape(-1, x.shape[-1])

    def patches(x: Array) -> Array:
        span = ((height - 1) * dilation[0] + 1, (width - 1) * dilation[1] + 1)
        padded = np.pad(x, [(0, 0), *padding, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, span, (1, 2))
        windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
        return np.moveaxis(windows, 3, -1).reshape(-1, height * width * x.shape[-1])

    return patches


def _grouped_convolution(node: Node, context: Context) -> Kernel:
    height, width, group_inputs, outputs = node.inputs[1].dims
    groups, patches = node.inputs[0].dims[-1] // group_inputs, _patches(node)

    def grouped(x: Array, weight: Array, bias: Array | float = 0.0) -> Any:
        columns = patches(x.astype(np.float64)).reshape(-1, height * width, groups, group_inputs)
        by_group = weight.reshape(height * width, group_inputs, groups, -1)
        return np.einsum("rpgi,pigo->rgo", columns, by_group).reshape(-1, outputs) + bias

    return in_reals(node, context, grouped)


_LAYOUTS: dict[str, Callable[[Node], Layout | None]] = {
    "Conv2d": _conv2d,
    "DepthWiseConv2d": _conv2d,
    "FullyConnected": _fully_connected,
    "MatMul": _matmul,
}


def layout_of(node: Node) -> Layout | None:
    """None for a convolution in groups, which is not one product."""
    return _LAYOUTS[node.type](node)


BUILDERS: dict[str, Builder] = dict.fromkeys(_LAYOUTS, _product)
