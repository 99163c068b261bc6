"""The values that a weight matrix can take on the NPU, and how their scales are chosen."""

from __future__ import annotations

import attrs
import numpy as np

from npuc.dialects.encodings import Blockwise, Encoding, PerAxis
from npuc.dialects.qdq import QuantizedType
from npuc.ir.arrays import Array
from npuc.ir.weights import from_array
from npuc.passes.accuracy.precision import Precision

_LARGEST_MULTIPLIER = 16
_ROWS_AT_ONCE = 256  # so that the searches work within the cache
_CHANNEL_CLIPS = np.arange(1.0, 0.39, -0.05, dtype=np.float32)


@attrs.frozen
class Grid:
    """weight = scales[row] × multipliers[row, block] × code, for codes from `low` to `high`."""

    scales: Array
    multipliers: Array | None
    low: int
    high: int

    def steps(self, inputs: int, rows: slice = slice(None)) -> Array:
        """What one code is worth, broadcastable to those rows of the matrix."""
        if self.multipliers is None:
            return self.scales[rows, None]
        by_block = self.scales[rows, None] * self.multipliers[rows]
        return np.repeat(by_block, -(-inputs // by_block.shape[1]), axis=1)

    def nearest(self, weight: Array) -> Array:
        codes = np.empty(weight.shape, np.int8)
        for rows in _row_runs(weight):
            exact = weight[rows] / self.steps(weight.shape[1], rows)
            codes[rows] = np.clip(np.rint(exact, out=exact), self.low, self.high, out=exact)
        return codes

    def element(self) -> QuantizedType:
        scales = from_array(self.scales)
        encoding: Encoding = PerAxis(0, scales, 4 if self.high == 7 else None)
        if self.multipliers is not None:
            blocks = self.multipliers.shape[1]
            encoding = Blockwise(0, blocks, scales, from_array(self.multipliers))
        return QuantizedType.of("s8", encoding)


def choose_grid(weight: Array, precision: Precision, importance: Array | None = None) -> Grid:
    """The grid with the least squared error, each input weighted by its `importance`."""
    inputs = weight.shape[1]
    precision = precision.fitting(inputs)
    importance = np.ones(inputs, np.float32) if importance is None else importance
    peaks = np.maximum(weight.max(axis=1), -weight.min(axis=1))
    peaks[peaks == 0] = max(peaks.max(), 1e-12)
    if precision.weight_bits == 8:  # at 8 bits, clipping costs more than it saves
        return Grid(peaks / 127, None, -127, 127)
    runs = _row_runs(weight)
    if precision.block is None:
        scales = [_channel_scales(weight[rows], peaks[rows], importance) for rows in runs]
        return Grid(np.concatenate(scales), None, -8, 7)
    scales_of_rows = peaks / np.float32(7.3 * _LARGEST_MULTIPLIER)
    by_block = importance.reshape(-1, precision.block)
    multipliers = [
        _multipliers(weight[rows] / scales_of_rows[rows, None], by_block) for rows in runs
    ]
    return Grid(scales_of_rows, np.concatenate(multipliers), -7, 7)


def _row_runs(weight: Array) -> list[slice]:
    return [slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(weight), _ROWS_AT_ONCE)]


def _squared_errors(values: Array, steps: Array, low: int) -> Array:
    errors = values / steps
    np.clip(np.rint(errors, out=errors), low, 7, out=errors)
    errors *= steps
    errors -= values
    return np.square(errors, out=errors)


def _channel_scales(weight: Array, peaks: Array, importance: Array) -> Array:
    candidates = _CHANNEL_CLIPS[:, None] * peaks / 7
    errors = [_squared_errors(weight, steps[:, None], -8) @ importance for steps in candidates]
    return np.take_along_axis(candidates, np.argmin(errors, axis=0)[None], 0).reshape(-1)


def _multipliers(weight: Array, importance: Array) -> Array:
    """LPBQ's multipliers, for a weight in units of its channels' scales."""
    blocks = weight.reshape(len(weight), *importance.shape)
    unclipped = np.ceil(np.abs(blocks).max(axis=-1) / 7)
    candidates = np.clip([unclipped - less for less in range(-1, 4)], 1, _LARGEST_MULTIPLIER)
    errors = [
        np.einsum("rbi,bi->rb", _squared_errors(blocks, steps[..., None], -7), importance)
        for steps in candidates
    ]
    best = np.take_along_axis(candidates, np.argmin(errors, axis=0)[None], 0)
    return np.asarray(best[0], np.uint8)
