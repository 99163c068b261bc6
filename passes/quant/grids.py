"""The values that a weight matrix can take, and how the scales among them are chosen.

A grid serves a run of a matrix's rows, and takes them transposed: `[inputs, rows]`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from xdsl.dialects.builtin import f32
from xdsl.ir import Attribute

from npuc.dialects import blocks
from npuc.dialects.encodings import Blockwise, PerAxis
from npuc.dialects.qdq import QuantizedType
from npuc.ir.arrays import Array
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant.precision import Precision

Places: TypeAlias = Array | slice

_LARGEST_MULTIPLIER = 16
_FIRST_CLIP, _LEAST_CLIP, _NEWTON_STEPS, _ROWS_AT_ONCE = 0.65, 0.4, 3, 64


class Grid(ABC):
    """A weight is its code, from `low` to `high`, times the step of its row and block."""

    low: int
    high: int
    block: int | None = None
    """The inputs that share a step, unless all do."""

    @abstractmethod
    def choose_steps(self, first: int, values: Array, importance: Array | None) -> Array:
        """Steps `[blocks, 1, rows]` for `values` `[blocks, inputs, rows]`, from input `first` on.

        They have the least squared error, with each input's counted by its `importance`. Without
        one, all count alike and the search is shorter.
        """

    @classmethod
    @abstractmethod
    def stored(
        cls, grids: Sequence[Grid], codes: Array, places: Places
    ) -> tuple[Weight, Attribute]:
        """The constant and its element type, given each run's grid and all codes, untransposed.

        `places` says where each of the matrix's rows comes among the runs' rows.
        """

    def _best(self, candidates: Array, values: Array, importance: Array | None) -> Array:
        counts = np.ones(values.shape[1], np.float32) if importance is None else importance
        errors = []
        for steps in candidates:
            exact = values / steps
            error = np.rint(exact)
            error.clip(self.low, self.high, out=error)
            error -= exact
            errors.append((counts @ np.square(error, out=error))[:, None] * np.square(steps))
        return np.asarray(np.take_along_axis(candidates, np.argmin(errors, axis=0)[None], 0)[0])


def _peaks(values: Array) -> Array:
    """Along the inputs. None is zero."""
    peaks = np.maximum(values.max(-2, keepdims=True), -values.min(-2, keepdims=True))
    return np.asarray(np.where(peaks > 1e-20, peaks, max(peaks.max(), 1e-12)), np.float32)


class ChannelGrid(Grid):
    """One scale for each row."""

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high

    def choose_steps(self, first: int, values: Array, importance: Array | None) -> Array:
        steps = _peaks(values) / self.high
        if self.high < 127:  # at 8 bits, clipping costs more than it saves
            counts = np.ones(values.shape[1], np.float32) if importance is None else importance
            for first in range(0, values.shape[2], _ROWS_AT_ONCE):
                rows = np.s_[..., first : first + _ROWS_AT_ONCE]
                steps[rows] = self._clipping(steps[rows], values[rows], counts)
        self.scales = steps.reshape(-1)
        return steps

    def _clipping(self, unclipped: Array, values: Array, counts: Array) -> Array:
        """Newton's method on the expected error: step² / 12 for each value, and what is clipped."""
        needs = np.maximum(values / np.float32(self.high), values / np.float32(self.low))
        steps, rounding = unclipped * _FIRST_CLIP, counts.sum() / (12 * self.high * -self.low)
        for _ in range(_NEWTON_STEPS):
            is_clipped = (needs > steps).astype(np.float32)
            weight = counts @ is_clipped + rounding
            is_clipped *= needs
            steps = np.maximum((counts @ is_clipped / weight)[:, None], unclipped * _LEAST_CLIP)
        return np.asarray(steps, np.float32)

    @classmethod
    def stored(
        cls, grids: Sequence[Grid], codes: Array, places: Places
    ) -> tuple[Weight, Attribute]:
        scales = np.concatenate([grid.scales for grid in grids if isinstance(grid, cls)])[places]
        encoding = PerAxis(0, from_array(scales), 4 if grids[0].high < 127 else None)
        return from_array(codes), QuantizedType.of("s8", encoding)


class LpbqGrid(Grid):
    """A scale for each row, times an integer from 1 to 16 for each block."""

    low, high = -7, 7

    def __init__(self, weight: Array, block: int) -> None:
        self.block = block
        self.scales = _peaks(weight)[0] / (self.high * _LARGEST_MULTIPLIER)
        self.multipliers = np.ones((weight.shape[1], len(weight) // block), np.uint8)

    def choose_steps(self, first: int, values: Array, importance: Array | None) -> Array:
        unclipped = np.ceil(_peaks(values) / (self.high * self.scales) - 1e-4)
        changes = (-1, 0) if importance is None else (-3, -2, -1, 0, 1)
        near = np.clip([unclipped + change for change in changes], 1, _LARGEST_MULTIPLIER)
        steps = self._best(near * self.scales, values, importance)
        start = first // values.shape[1]
        self.multipliers[:, start : start + len(values)] = np.rint(steps[:, 0] / self.scales).T
        return steps

    @classmethod
    def stored(
        cls, grids: Sequence[Grid], codes: Array, places: Places
    ) -> tuple[Weight, Attribute]:
        mine = [grid for grid in grids if isinstance(grid, cls)]
        scales = np.concatenate([grid.scales for grid in mine])[places]
        multipliers = np.concatenate([grid.multipliers for grid in mine])[places]
        encoding = Blockwise(0, multipliers.shape[1], from_array(scales), from_array(multipliers))
        return from_array(codes), QuantizedType.of("s8", encoding)


class GgufGrid(Grid):
    """The CPU target's: a float16 scale for each block of 32."""

    block = blocks.BLOCK

    def __init__(self, weight: Array, format: str) -> None:
        self.format = format
        self.low, self.high = blocks.FORMATS[format].lowest, blocks.FORMATS[format].highest
        self.scales = np.zeros((weight.shape[1], len(weight) // blocks.BLOCK), np.float32)

    def choose_steps(self, first: int, values: Array, importance: Array | None) -> Array:
        scales, start = blocks.choose_scales(values.mT, self.format), first // blocks.BLOCK
        scales[scales == 0] = np.finfo(np.float16).smallest_subnormal
        self.scales[:, start : start + len(values)] = scales.T
        return scales[:, None]

    @classmethod
    def stored(
        cls, grids: Sequence[Grid], codes: Array, places: Places
    ) -> tuple[Weight, Attribute]:
        mine = [grid for grid in grids if isinstance(grid, cls)]
        scales = np.concatenate([grid.scales for grid in mine])[places]
        packed = blocks.encode(codes, scales, mine[0].format)
        return blocks.as_blocks(from_array(packed), mine[0].format, codes.shape[1]), f32


def npu_grid(precision: Precision, weight: Array) -> Grid:
    precision = precision.fitting(len(weight))
    if precision.block:
        return LpbqGrid(weight, precision.block)
    return ChannelGrid(-127, 127) if precision.weight_bits == 8 else ChannelGrid(-8, 7)


def table_grid(precision: Precision, weight: Array) -> Grid:
    """Two 4-bit codes can share a byte, and be told apart by arithmetic, only within ±7."""
    is_narrow = precision.for_table(len(weight)).weight_bits == 4
    return ChannelGrid(-7, 7) if is_narrow else ChannelGrid(-127, 127)
