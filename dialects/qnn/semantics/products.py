"""MatMul, FullyConnected and Conv2d.

Codes are multiplied as float64 numbers. Every product and partial sum is then an integer below
2**53, so BLAS accumulates exactly in whatever order it likes, and a row's result does not depend
on the rows beside it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from npuc.dialects.encodings import Blockwise, PerAxis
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
from npuc.dialects.qnn.semantics.rounding import sum_scaler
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


def _product(
    node: Node,
    context: Context,
    column_axis: int,
    arrange_left: Callable[[Array], Array],
    arrange_right: Callable[[Array], Array],
) -> Kernel:
    """The kernel for `left @ right + bias`. The weight's `column_axis` is the result's last."""
    x, weight = node.inputs[:2]
    result = node.outputs[0]
    x_encoding, result_encoding = per_tensor(x), per_tensor(result)
    if not (x_encoding and result_encoding and _scaled_by_column(weight, column_axis)):

        def in_floats(left: Array, right: Array, bias: Array | float = 0.0) -> Any:
            return (
                _multiply(arrange_left(left.astype(np.float64)), arrange_right(right), None) + bias
            )

        return in_reals(node, context, in_floats)

    weight_encoding = per_tensor(weight)
    weight_offset = weight_encoding.offset if weight_encoding else 0
    scales = np.array(weight_encoding.scale) if weight_encoding else context.channel_scales(weight)
    gain = scales.astype(np.float64) * (x_encoding.scale / result_encoding.scale)
    multipliers = context.multipliers(weight) if isinstance(weight.encoding, Blockwise) else None
    scale_sums = sum_scaler(context.htp_version, x.dtype, gain, -result_encoding.offset)
    x_offset, dims = np.array(float(x_encoding.offset)), result.dims
    finish = rounder(result.dtype, result_encoding.offset)
    # The HTP multiplies the codes as they are, and what it drops depends on their last byte.
    stray = x_encoding.offset % 256 if context.htp_version and x.dtype.bits == 16 else 0
    bias_as_sums = _bias_reader(node, context, gain * result_encoding.scale)

    def sums_of(left: Array, right: Array) -> Array:
        sums = _multiply(left, right, multipliers)
        if weight_offset:
            sums += weight_offset * np.add.reduce(left, -1, keepdims=True)
        return sums

    def kernel(left: Array, right: Array, bias: Array | None = None) -> tuple[Array, ...]:
        left = left.astype(np.float64)
        left += x_offset
        left, right = arrange_left(left), arrange_right(right)
        sums, constant = sums_of(left, right), None if bias is None else bias_as_sums(bias)
        if stray:
            part = sums_of(np.full((1, left.shape[-1]), float(stray)), right)
            sums, constant = sums - part, part if constant is None else part + constant
        return (finish(scale_sums(sums, constant)).reshape(dims),)

    return kernel


def _bias_reader(node: Node, context: Context, unit: Array) -> Coder:
    """From a bias's codes to the units of the sums."""
    if len(node.inputs) < 3 or (context.htp_version and node.inputs[2].dtype == DataType.QS32):
        return lambda codes: codes.astype(np.float64)  # the HTP ignores such a bias's own scale
    decode = context.decoder(node.inputs[2])
    return lambda codes: decode(codes) / unit


def _matmul(node: Node, context: Context) -> Kernel:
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

    return _product(node, context, -2 if flip_right else -1, arrange_left, arrange_right)


def _fully_connected(node: Node, context: Context) -> Kernel:
    inputs = node.inputs[1].dims[-1]
    return _product(node, context, 0, lambda x: x.reshape(-1, inputs), lambda weight: weight.T)


def _conv2d(node: Node, context: Context) -> Kernel:
    """A convolution over [batch, height, width, channels], as a product of its patches."""
    height, width, group_inputs, outputs = node.inputs[1].dims
    stride, dilation = node.param("stride", [1, 1]), node.param("dilation", [1, 1])
    padding = node.param("pad_amount", [[0, 0], [0, 0]])
    groups = node.inputs[0].dims[-1] // group_inputs
    is_pointwise = (height, width, *stride, groups) == (1,) * 5 and not any(map(any, padding))

    def patches(x: Array) -> Array:
        if is_pointwise:
            return x.reshape(-1, group_inputs)
        span = ((height - 1) * dilation[0] + 1, (width - 1) * dilation[1] + 1)
        padded = np.pad(x, [(0, 0), *padding, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, span, (1, 2))
        windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
        return np.moveaxis(windows, 3, -1).reshape(-1, height * width * x.shape[-1])

    def filters(weight: Array) -> Array:
        return weight.reshape(-1, outputs)

    if groups == 1:
        return _product(node, context, 3, patches, filters)

    def grouped(x: Array, weight: Array, bias: Array | float = 0.0) -> Any:
        columns = patches(x.astype(np.float64)).reshape(-1, height * width, groups, group_inputs)
        by_group = weight.reshape(height * width, group_inputs, groups, -1)
        return np.einsum("rpgi,pigo->rgo", columns, by_group).reshape(-1, outputs) + bias

    return in_reals(node, context, grouped)


BUILDERS: dict[str, Builder] = {
    "Conv2d": _conv2d,
    "DepthWiseConv2d": _conv2d,
    "FullyConnected": _fully_connected,
    "MatMul": _matmul,
}
