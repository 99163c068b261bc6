"""Summaries of activations that a few giant rows do not swamp."""

from collections.abc import Sequence

import numpy as np

from npuc.ir.arrays import Array

_LONGEST_ROW = 4.0  # times the median


def as_rows(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def row_weights(rows: Array) -> Array:
    """A factor for each row that shortens the giants.

    A sequence's first token is often a thousand times longer than the rest. A norm follows, so
    its errors count only in proportion to its length.
    """
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows)) + np.float32(1e-20)
    return np.asarray(np.minimum(1, _LONGEST_ROW * np.median(lengths) / lengths))


def typical_rows(rows: Array) -> Array:
    return np.asarray(rows * row_weights(rows)[:, None])


def typical_size(array: Array) -> float:
    """The median magnitude, from a sample."""
    flat = array.reshape(-1)
    return float(np.median(np.abs(flat[:: flat.size // 1000 | 1])))
