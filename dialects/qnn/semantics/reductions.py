"""Ops that look along an axis: norms, softmax, reductions and ranking.

Sums are in float64, so that the order of their terms (where a cache entry lies, how many rows ran
together) does not reach the result's codes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from npuc.dialects.qnn.graph import Node
from npuc.dialects.qnn.semantics.kernels import (
    Builder,
    Context,
    Kernel,
    in_reals,
    per_tensor,
    recoder,
)
from npuc.dialects.qnn.semantics.rounding import POWER_STEPS, ROUNDS_DOWN
from npuc.ir.arrays import Array


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    total = np.add.reduce(x, axes, np.float64, keepdims=True)
    return (total * (total.size / x.size)).astype(np.float32)


def epsilon_of(norm: Node) -> float:
    return float(norm.param("epsilon", 1e-3 if norm.type == "LayerNorm" else 1e-6))


def _norm(centred: bool) -> Builder:
    def build(node: Node, context: Context) -> Kernel:
        axes, epsilon = tuple(node.param("axes")), epsilon_of(node)
        dims = node.inputs[0].dims
        shape = [size if axis in axes else 1 for axis, size in enumerate(dims)]

        def normalize(x: Array, gamma: Array | None = None, beta: Array | None = None) -> Any:
            if centred:
                x = x - _mean(x, axes)
            x = x / np.sqrt(_mean(x * x, axes) + epsilon)
            if gamma is not None:
                x = x * (gamma.reshape(shape) if gamma.size > 1 else gamma)
            return x if beta is None else x + (beta.reshape(shape) if beta.size > 1 else beta)

        return in_reals(node, context, normalize, 0 if centred else ROUNDS_DOWN)

    return build


def _softmax(logarithm: bool) -> Builder:
    def build(node: Node, context: Context) -> Kernel:
        axis, beta = node.param("axis", -1), node.param("beta", 1.0)
        is_fixed_point = context.is_16_bit(node.outputs[0]) and not logarithm

        def softmax(x: Array) -> Any:
            x = x if beta == 1 else x * beta
            x = x - np.maximum.reduce(x, axis, keepdims=True)
            # Masked entries would otherwise be subnormal numbers, which are slow.
            powers = np.exp(np.maximum(x, -60))
            if is_fixed_point:
                np.floor(np.multiply(powers, POWER_STEPS, powers), powers)
            total = np.add.reduce(powers, axis, np.float64, keepdims=True).astype(np.float32)
            return x - np.log(total) if logarithm else powers / total

        return in_reals(node, context, softmax, ROUNDS_DOWN if is_fixed_point else 0)

    return build


def _reducing(reduce: Callable[[Array, tuple[int, ...]], Any]) -> Builder:
    def build(node: Node, context: Context) -> Kernel:
        axes = tuple(node.param("axes") or [node.param("axis")])
        return in_reals(node, context, lambda x: reduce(x, axes))

    return build


def _cumulative_sum(node: Node, context: Context) -> Kernel:
    axis, reverse, exclusive = (node.param(key, 0) for key in ("axis", "reverse", "exclusive"))

    def accumulate(x: Array) -> Array:
        x = np.flip(x, axis) if reverse else x
        sums = np.cumsum(x, axis, np.float64) - (x if exclusive else 0)
        return np.flip(sums, axis) if reverse else sums

    return in_reals(node, context, accumulate)


def _top_k(node: Node, context: Context) -> Kernel:
    """Of equal elements, the HTP takes the later first."""
    count, sign = node.param("k"), 1.0 if node.param("largest", True) else -1.0
    recode = recoder(node.inputs[0], node.outputs[0], context)

    def kernel(x: Array) -> tuple[Array, ...]:
        order = np.argsort(sign * x.astype(np.float64), kind="stable")[..., : -count - 1 : -1]
        values = np.take_along_axis(x, order, -1)
        return recode(values) if recode else values, order.astype(node.outputs[1].dtype.numpy)

    return kernel


def _hadamard(node: Node, context: Context) -> Kernel:
    size = node.inputs[0].dims[-1]
    factor = node.param("scale", 1.0) / size**0.5
    limit = np.inf
    if context.htp_version and (encoding := per_tensor(node.inputs[0])):
        limit = encoding.scale * 2 ** (node.inputs[0].dtype.bits - 1)  # it keeps the input's scale

    def transform(x: Array) -> Array:
        x = x.astype(np.float64)
        for level in range(size.bit_length() - 1):
            low, high = x.reshape(-1, 2, 1 << level).swapaxes(0, 1)
            x = np.stack([low + high, low - high], axis=1)
        return np.asarray(np.clip(x * factor, -limit, limit))

    return in_reals(node, context, transform)


BUILDERS: dict[str, Builder] = {
    "Argmax": _reducing(lambda x, axes: np.argmax(x, axes[0])),
    "Argmin": _reducing(lambda x, axes: np.argmin(x, axes[0])),
    "CumulativeSum": _cumulative_sum,
    "HadamardTransform": _hadamard,
    "LayerNorm": _norm(centred=True),
    "LogSoftmax": _softmax(logarithm=True),
    "ReduceMax": _reducing(np.max),
    "ReduceMean": _reducing(_mean),
    "ReduceMin": _reducing(np.min),
    "ReduceProd": _reducing(lambda x, axes: np.prod(x, axes, np.float64)),
    "ReduceSum": _reducing(lambda x, axes: np.sum(x, axes, np.float64)),
    "ReduceSumSquare": _reducing(lambda x, axes: np.sum(x * x, axes, np.float64)),
    "RmsNorm": _norm(centred=False),
    "Softmax": _softmax(logarithm=False),
    "TopK": _top_k,
}
