"""Summaries of activations that a few giant rows do not swamp."""

from collections.abc import Sequence

import numpy as np

from npuc.ir.arrays import Array

PEAK_OF_ROTATED = 2.5
"""A rotated row's largest element, over its root mean square."""
_ROOM = 0.85  # standard deviations
_LONGEST_ROW = 4.0  # times the median


def rows_of(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def as_rows(arrays: Sequence[Array]) -> Array:
    return np.concatenate([*map(rows_of, arrays)])


def row_energies(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def row_weights(rows: Array, longest: float = _LONGEST_ROW) -> Array:
    """A factor for each row that shortens the giants.

    A sequence's first token is often a thousand times longer than the rest. A norm follows, so
    its errors count only in proportion to its length.
    """
    lengths = np.sqrt(row_energies(rows)) + np.float32(1e-20)
    return np.asarray(np.minimum(1, longest * np.median(lengths) / lengths))


def typical_rows(rows: Array) -> Array:
    return np.asarray(rows * row_weights(rows)[:, None])


def typical_size(array: Array) -> float:
    """The median magnitude, from a sample."""
    flat = array.reshape(-1)
    return float(np.median(np.abs(flat[:: flat.size // 1000 | 1])))


def peaks_of(rows: Array) -> Array:
    """Each channel's largest magnitude."""
    return np.asarray(np.maximum(rows.max(axis=0), -rows.min(axis=0)))


def room_for_keys(samples: Sequence[Array]) -> Array:
    """How far beyond its extremes in a short text each channel goes in others."""
    return np.asarray(_ROOM * np.concatenate(samples).std(axis=0))


def some(rows: Array, count: int) -> Array:
    """About so many of the rows, from all over."""
    return rows[:: max(1, len(rows) // count)]


def relative(sizes: Array, widest: float = 16.0) -> Array:
    """Factors about 1 in proportion to `sizes`, within bounds that a dead channel cannot break."""
    sizes = np.nan_to_num(sizes, nan=0, posinf=0) + 1e-20
    return np.asarray(np.clip(sizes / np.median(sizes), 1 / 16, widest))


def noise_by_row(expected: Array, found: Array) -> Array:
    """The error's share of the energy, row by row, so that no giant row hides the rest.

    A row far smaller than most is measured against the median one.
    """
    rows = expected.reshape(len(expected), -1)
    errors = found.reshape(rows.shape).astype(np.float32) - rows
    signal, noise = (np.einsum("ij,ij->i", x, x, dtype=np.float64) for x in (rows, errors))
    return np.asarray(noise / np.maximum(signal, max(np.median(signal), 1e-30)))


def noise_share(expected: Array, found: Array) -> float:
    return float(noise_by_row(expected, found).mean())


def rounding_noise(peak: float, bits: int = 16) -> float:
    """The mean square error of values up to `peak` in size, with the usual room above them."""
    return float(peak / 2 ** (bits - 2)) ** 2 / 12
