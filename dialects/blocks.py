"""GGUF's Q8_0 and Q4_0: runs of 32 weights that share a float16 scale.

In the IR such a weight is a float matrix whose outermost expression is `from_blocks`. Its bytes are
GGUF's own: for each row and block, the scale and then the codes.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.weights import Weight, from_array

BLOCK = 32
# Rounding works on this many blocks at a time, which stay in the processor's cache.
_BATCH = 2048


@attrs.frozen
class Format:
    lowest: int
    highest: int
    block_bytes: int
    trials: tuple[float, ...]
    """The codes that a block's largest weight may be scaled to, in the search for a scale."""


FORMATS = {
    "q8_0": Format(-128, 127, 2 + BLOCK, (127, -128, -126.5, -125.5, -124.5, -123.5, -122.5, -121)),
    "q4_0": Format(-8, 7, 2 + BLOCK // 2, (-8, -8.8, -8.4, -7.6, -7.2, -6.8, 7)),
}


def as_blocks(packed: Weight, format: str, width: int) -> Weight:
    """The float matrix of `width` columns that these bytes stand for."""
    return Weight("from_blocks", (packed, format, width))


def rounded(weight: Weight, format: str, width: int) -> Weight:
    return as_blocks(Weight("to_blocks", (weight, format)), format, width)


def blocks_of(weight: Weight) -> tuple[Weight, str] | None:
    """The bytes and the format of a weight that is held in blocks."""
    match weight:
        case Weight("from_blocks", (Weight() as packed, str(format), int())) if format in FORMATS:
            return packed, format
    return None


def sliced(weight: Weight, axis: int, start: int, stop: int) -> Weight:
    """A run of a matrix's rows or columns. Whole blocks stay as they are."""
    if (held := blocks_of(weight)) is None or (axis and (start % BLOCK or stop % BLOCK)):
        return weight.slice(axis, start, stop)
    packed, format = held
    if axis == 0:
        return Weight(weight.function, (packed.slice(0, start, stop), *weight.arguments[1:]))
    first, last = (at // BLOCK * FORMATS[format].block_bytes for at in (start, stop))
    return as_blocks(packed.slice(1, first, last), format, stop - start)


def taken_rows(weight: Weight, order: Sequence[int]) -> Weight:
    """The rows in this order. Blocks stay as they are."""
    held = blocks_of(weight)
    taken = Weight("take", (held[0] if held else weight, 0, from_array(np.array(order, np.int32))))
    return Weight(weight.function, (taken, *weight.arguments[1:])) if held else taken


def split(matrix: Array) -> Array:
    """`[rows, blocks, 32]`, with zeros after the last column."""
    spare = -matrix.shape[1] % BLOCK
    whole = np.pad(matrix, ((0, 0), (0, spare))) if spare else matrix
    return np.asarray(whole, np.float32).reshape(len(matrix), -1, BLOCK)


def _reciprocal(values: Array) -> Array:
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30)


def round_codes(values: Array, scales: Array, format: str) -> Array:
    """The nearest codes, as floats. `scales` broadcasts against `values`."""
    codes = values * _reciprocal(np.asarray(scales, np.float32))
    limits = _format(format)
    return np.asarray(np.rint(codes, out=codes).clip(limits.lowest, limits.highest, out=codes))


def choose_scales(blocks: Array, format: str) -> Array:
    """A scale for each of `blocks[..., 32]`: a float32 that float16 holds exactly.

    Each trial rounds the block and then fits the scale to those codes by least squares. The trial
    with the least error wins.
    """
    columns = np.ascontiguousarray(blocks.reshape(-1, BLOCK).T, np.float32)
    highest, lowest = columns.max(0), columns.min(0)
    peaks = np.where(highest > -lowest, highest, lowest)
    best, least = np.zeros_like(peaks), np.full_like(peaks, np.inf)
    for trial in _format(format).trials:
        codes = round_codes(columns, peaks / np.float32(trial), format)
        fitted = _dot(codes, columns) / np.maximum(_dot(codes, codes), 1)
        scales = fitted.clip(-65504, 65504).astype(np.float16).astype(np.float32)
        codes *= scales
        codes -= columns
        errors = _dot(codes, codes)
        best, least = np.where(errors < least, scales, best), np.minimum(errors, least)
    return np.asarray(best.reshape(blocks.shape[:-1]))


def _dot(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", left, right))


def encode(codes: Array, scales: Array, format: str) -> Array:
    """GGUF's bytes, `[rows, bytes]`, for codes `[rows, blocks, 32]` and scales `[rows, blocks]`."""
    body: Array = np.asarray(codes, np.int8).reshape(*scales.shape, BLOCK).view(np.uint8)
    if format == "q4_0":
        body = body + np.uint8(8)
        body = body[..., : BLOCK // 2] | body[..., BLOCK // 2 :] << 4
    head = scales.astype("<f2", order="C")[..., None].view(np.uint8)
    return np.concatenate([head, body], axis=-1).reshape(len(scales), -1)


def decode(packed: Array, format: str) -> tuple[Array, Array]:
    """The int8 codes and the float16 scales that `encode` took."""
    blocks = packed.view(np.uint8).reshape(len(packed), -1, _format(format).block_bytes)
    scales, body = np.ascontiguousarray(blocks[..., :2]).view("<f2")[..., 0], blocks[..., 2:]
    if format == "q4_0":
        body = np.concatenate([body & 15, body >> 4], axis=-1) - np.uint8(8)
    return body.view(np.int8), scales


def to_blocks(matrix: Array, format: str) -> Array:
    rows = max(1, _BATCH * BLOCK // matrix.shape[1])
    parts = []
    for start in range(0, len(matrix), rows):
        blocks = split(matrix[start : start + rows])
        if not np.isfinite(blocks).all():
            raise ValueError("it holds NaN or infinity")
        scales = choose_scales(blocks, format)
        parts.append(encode(round_codes(blocks, scales[..., None], format), scales, format))
    return np.concatenate(parts)


def from_blocks(packed: Array, format: str, width: int) -> Array:
    codes, scales = decode(packed, format)
    values = codes * scales.astype(np.float32)[..., None]
    return np.asarray(values.reshape(len(packed), -1)[:, :width])


def _format(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not '{name}'")
    return FORMATS[name]
