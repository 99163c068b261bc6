"""The values that a weight matrix can take, and how the scales among them are chosen.

A grid serves a run of a matrix's rows, and takes them transposed: `[inputs, rows]`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import f32
from xdsl.ir import Attribute

from npuc.dialects import blocks
from npuc.dialects.encodings import Blockwise, PerAxis
from npuc.dialects.qdq import QuantizedType
from npuc.ir.arrays import Array
from npuc.ir.weights import Weight, from_array
from npuc.passes.accuracy.precision import Precision

_LARGEST_MULTIPLIER = 16
_CLIPS = np.arange(1.0, 0.39, -0.05, dtype=np.float32)


class Grid(ABC):
    """A weight is its code, from `low` to `high`, times the step of its row and block."""

    low: int
    high: int
    block: int | None = None
    """The inputs that share a step, unless all do."""

    @abstractmethod
    def choose_steps(self, first: int, values: Array, importance: Array) -> Array:
        """Each row's step for the block that starts at input `first` and holds `values`.

        It has the least squared error, with each input's counted by its `importance`.
        """

    @classmethod
    @abstractmethod
    def stored(cls, grids: Sequence[Grid], codes: Array) -> tuple[Weight, Attribute]:
        """The constant and its element type, given each run's grid and all codes, untransposed."""

    def _best(self, candidates: Array, values: Array, importance: Array) -> Array:
        errors = []
        for steps in candidates:
            error = values / steps
            np.rint(error, out=error).clip(self.low, self.high, out=error)
            error *= steps
            error -= values
            errors.append(importance @ np.square(error, out=error))
        return np.take_along_axis(candidates, np.argmin(errors, axis=0)[None], 0).reshape(-1)


def _peaks(values: Array) -> Array:
    peaks = np.maximum(values.max(axis=0), -values.min(axis=0))
    return np.asarray(np.where(peaks > 1e-20, peaks, max(peaks.max(), 1e-12)), np.float32)


class ChannelGrid(Grid):
    """One scale for each row."""

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high

    def choose_steps(self, first: int, values: Array, importance: Array) -> Array:
        self.scales = _peaks(values) / self.high
        if self.high < 127:  # at 8 bits, clipping costs more than it saves
            self.scales = self._best(_CLIPS[:, None] * self.scales, values, importance)
        return self.scales

    @classmethod
    def stored(cls, grids: Sequence[Grid], codes: Array) -> tuple[Weight, Attribute]:
        scales = np.concatenate([grid.scales for grid in grids if isinstance(grid, cls)])
        encoding = PerAxis(0, from_array(scales), 4 if grids[0].high < 127 else None)
        return from_array(codes), QuantizedType.of("s8", encoding)


class LpbqGrid(Grid):
    """A scale for each row, times an integer from 1 to 16 for each block."""

    low, high = -7, 7

    def __init__(self, weight: Array, block: int) -> None:
        self.block = block
        self.scales = _peaks(weight) / (self.high * _LARGEST_MULTIPLIER)
        self.multipliers = np.ones((weight.shape[1], len(weight) // block), np.uint8)

    def choose_steps(self, first: int, values: Array, importance: Array) -> Array:
        values = values / self.scales
        unclipped = np.ceil(_peaks(values) / self.high)
        near = np.clip([unclipped + change for change in range(-3, 2)], 1, _LARGEST_MULTIPLIER)
        best = self.multipliers[:, first // len(values)] = self._best(near, values, importance)
        return np.asarray(best * self.scales)

    @classmethod
    def stored(cls, grids: Sequence[Grid], codes: Array) -> tuple[Weight, Attribute]:
        mine = [grid for grid in grids if isinstance(grid, cls)]
        scales = np.concatenate([grid.scales for grid in mine])
        multipliers = np.concatenate([grid.multipliers for grid in mine])
        encoding = Blockwise(0, multipliers.shape[1], from_array(scales), from_array(multipliers))
        return from_array(codes), QuantizedType.of("s8", encoding)


class GgufGrid(Grid):
    """The CPU target's: a float16 scale for each block of 32."""

    block = blocks.BLOCK

    def __init__(self, weight: Array, format: str) -> None:
        self.format = format
        self.low, self.high = blocks.FORMATS[format].lowest, blocks.FORMATS[format].highest
        self.scales = np.zeros((weight.shape[1], len(weight) // blocks.BLOCK), np.float32)

    def choose_steps(self, first: int, values: Array, importance: Array) -> Array:
        scales = blocks.choose_scales(values.T, self.format)
        scales[scales == 0] = np.finfo(np.float16).smallest_subnormal
        self.scales[:, first // blocks.BLOCK] = scales
        return scales

    @classmethod
    def stored(cls, grids: Sequence[Grid], codes: Array) -> tuple[Weight, Attribute]:
        mine = [grid for grid in grids if isinstance(grid, cls)]
        packed = blocks.encode(codes, np.concatenate([g.scales for g in mine]), mine[0].format)
        return blocks.as_blocks(from_array(packed), mine[0].format, codes.shape[1]), f32


def npu_grid(precision: Precision, weight: Array) -> Grid:
    precision = precision.fitting(len(weight))
    if precision.block:
        return LpbqGrid(weight, precision.block)
    return ChannelGrid(-127, 127) if precision.weight_bits == 8 else ChannelGrid(-8, 7)


def table_grid(precision: Precision, weight: Array) -> Grid:
    """An embedding has a scale for each token. Two 4-bit codes of ±7 can share a byte."""
    is_narrow = precision.weight_bits == 4 and len(weight) % 2 == 0
    return ChannelGrid(-7, 7) if is_narrow else ChannelGrid(-127, 127)
