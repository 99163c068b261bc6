"""The weight functions that read other tools' quantized matrices."""

import numpy as np

from npuc.ir.arrays import Array

_WORD = 32


def unpack(words: Array, bits: int, axis: int, count: int, plus: int = 0) -> Array:
    """The first `count` codes along a matrix's axis, which 32-bit words hold lowest bits first.

    Each is then raised by `plus`, and wraps around.
    """
    if not 1 <= bits <= 8 or not 0 <= count * bits <= words.shape[axis] * _WORD:
        raise ValueError(f"{words.shape[axis]} words do not hold {count} codes of {bits} bits")
    stream = np.ascontiguousarray(np.moveaxis(words, axis, 1), "<i4").view(np.uint8)
    byte, shift = np.divmod(np.arange(count) * bits, 8)
    codes = stream[:, byte] >> shift.astype(np.uint8)
    if 8 % bits:
        codes |= stream.take(byte + 1, 1, mode="clip") << (8 - shift).astype(np.uint8)
    return np.moveaxis((codes + np.uint8(plus)) & np.uint8(2**bits - 1), 1, axis)


def from_codes(
    format: str,
    codes: Array,
    zeros: Array,
    scales: Array,
    block: tuple[int, int],
    groups: Array | None = None,
) -> Array:
    """(codes − zeros) × scales, where each `block` of rows and columns has a zero and a scale.

    `groups` may give each column's block instead. `format` is only a name, for reports.
    """
    rows, columns = (np.arange(size) // step for size, step in zip(codes.shape, block, strict=True))
    # A list that was never filled in holds -1.
    columns = columns if groups is None or (groups == -1).all() else groups
    if columns.shape != codes.shape[1:] or columns.min() < 0:
        raise ValueError(f"its {format} groups must give a group for each of its columns")

    def spread(values: Array) -> Array:
        whole = np.broadcast_to(np.asarray(values, np.float32), scales.shape)
        return np.asarray(whole[rows][:, columns])

    return np.ascontiguousarray((codes.astype(np.float32) - spread(zeros)) * spread(scales))


def from_table(
    format: str, packed: Array, table: Array, scales: Array, block: int, count: int
) -> Array:
    """`count` entries of a table, with a scale for each `block` of them.

    Each byte picks one of 256 entries, or two of 16, the first by its high bits.
    """
    codes = packed.ravel()
    if len(codes) != (count if len(table) > 16 else -(-count // 2)):
        raise ValueError(f"{len(codes)} bytes are not {count} {format} codes")
    if len(table) <= 16:
        codes = np.stack([codes >> 4, codes & 15], 1).ravel()[:count]
    return np.asarray(table[codes] * np.repeat(scales, min(block, count))[:count], np.float32)
