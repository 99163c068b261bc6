"""How integer codes stand for real numbers. `qdq` types and QNN tensors both hold these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.weights import Weight


def _to_float32(value: float) -> float:
    return float(np.float32(value))


@attrs.frozen
class PerTensor:
    """real = scale × (code + offset). The scale is a float32, as on the device."""

    scale: float = attrs.field(converter=_to_float32)
    offset: int = 0


@attrs.frozen
class PerAxis:
    """real = scales[index along `axis`] × code, for signed codes of `bits` bits, a byte each.

    `bits` is None where the codes fill their storage. Other tools' dumps leave `scales` out.
    """

    axis: int
    scales: Weight | None = None
    bits: int | None = None


@attrs.frozen
class Blockwise:
    """LPBQ: real = scales[channel] × multipliers[channel, block] × code.

    Codes are in [-7, 7], a signed byte each. Channels lie along `axis`, and each channel's inputs
    are cut into `blocks` equal runs. Multipliers are uint8, from 1 to 16.
    """

    axis: int
    blocks: int
    scales: Weight | None = None
    multipliers: Weight | None = None


Encoding: TypeAlias = PerTensor | PerAxis | Blockwise


def step_sizes(encoding: PerAxis | Blockwise, shape: Sequence[int]) -> Array:
    """What one code is worth at each place of a tensor, in a shape that broadcasts to it."""
    if encoding.scales is None:
        raise ValueError("its per-channel scales are not given")
    scales = encoding.scales.read().astype(np.float32).reshape(-1, 1)
    others = [size for axis, size in enumerate(shape) if axis != encoding.axis]
    if isinstance(encoding, PerAxis):
        return np.moveaxis(scales.reshape(-1, *[1] * len(others)), 0, encoding.axis)
    if encoding.multipliers is None:
        raise ValueError("its block multipliers are not given")
    by_block = scales * encoding.multipliers.read().reshape(-1, encoding.blocks)
    by_input = np.repeat(by_block, math.prod(others) // encoding.blocks, axis=1)
    return np.moveaxis(by_input.reshape(-1, *others), 0, encoding.axis)


def dequantize(codes: Array, encoding: Encoding) -> Array:
    """The float32 values of `codes`."""
    real = codes.astype(np.float32)
    if isinstance(encoding, PerTensor):
        real += np.float32(encoding.offset)
        real *= np.float32(encoding.scale)
    else:
        real *= step_sizes(encoding, codes.shape)
    return real


def quantize(real: Array, encoding: Encoding, dtype: np.dtype[Any]) -> Array:
    """The nearest codes to `real`, saturating."""
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    real = np.asarray(real, np.float64 if dtype.itemsize > 2 else np.float32)
    if isinstance(encoding, PerTensor):
        codes = np.rint(real / encoding.scale) - encoding.offset
    else:
        codes = np.rint(real / step_sizes(encoding, real.shape))
        bits = 4 if isinstance(encoding, Blockwise) else encoding.bits or 8 * dtype.itemsize
        highest = 2 ** (bits - 1) - 1
        lowest = -highest if isinstance(encoding, Blockwise) else -highest - 1
    return np.asarray(np.clip(codes, lowest, highest), dtype)
