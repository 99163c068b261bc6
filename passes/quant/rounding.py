"""Rounding a weight matrix to a grid: to the nearest codes, or with errors compensated.

Compensation is GPTQ's (Frantar et al., 2022). With H the second moments of a projection's inputs,
a row's error e costs e·H·eᵀ. Writing H = U·D·Uᵀ, with U unit upper triangular, turns that into
Σₖ Dₖ (eₖ + Σⱼ₍ⱼ<ₖ₎ eⱼ Uⱼₖ)², so each input is rounded after adding in the errors made so far.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

import attrs
import numpy as np
from xdsl.ir import Attribute

from npuc.ir.arrays import Array
from npuc.ir.parallel import Threads
from npuc.ir.weights import Weight
from npuc.passes.quant.grids import Grid

GridMaker: TypeAlias = Callable[[Array], Grid]

_BATCH = 64  # inputs whose earlier errors arrive in one matrix product
_NEAREST_ROWS, _NEAREST_INPUTS = 128, 512  # so that the work stays in the cache
_COMPENSATED_ELEMENTS = 1 << 21
_LEAST_DAMPING = 1e-4
_PANEL = 256


@attrs.frozen
class Rounded:
    grids: list[Grid]
    codes: Array
    values: Array | None = None
    """The real values of the codes, if they were asked for."""

    def stored(self) -> tuple[Weight, Attribute]:
        return self.grids[0].stored(self.grids, self.codes)


def _batches(count: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))


def round_to_nearest(weight: Array, make_grid: GridMaker, with_values: bool = False) -> Rounded:
    result = Rounded([], np.empty(weight.shape, np.int8), weight.copy() if with_values else None)
    for rows in _batches(len(weight), _NEAREST_ROWS):
        part = weight[rows].T
        result.grids.append(grid := make_grid(part))
        for inputs in _batches(len(part), _NEAREST_INPUTS if grid.block else len(part)):
            # NumPy is slow along a short last axis, so blocks are laid across the rows.
            values = np.ascontiguousarray(part[inputs]) if grid.block else part
            blocks = values.reshape(-1, grid.block or len(part), values.shape[1])
            steps = grid.choose_steps(inputs.start, blocks, None)
            codes = blocks / steps
            np.rint(codes, out=codes).clip(grid.low, grid.high, out=codes)
            result.codes[rows, inputs] = codes.astype(np.int8).reshape(values.shape).T
            if result.values is not None:
                result.values[rows, inputs] = (codes * steps).reshape(values.shape).T
    return result


class Compensator:
    """Rounds the weights that read one input, given that input's second moments.

    `spread` is each input's variance in the same units, where its mean may be large.
    """

    def __init__(
        self, moments: Array, block: int | None, damping: float, spread: Array | None = None
    ) -> None:
        energy = np.diag(moments).copy()
        # The loudest inputs go first, while there are most others left to make up for them.
        by_block = energy.reshape(-1, block or 1)
        blocks = np.argsort(-by_block.sum(axis=1), kind="stable")
        within = np.argsort(-by_block[blocks], kind="stable")
        self._order = (blocks[:, None] * (block or 1) + within).reshape(-1)
        ordered, unit = moments.take(self._order, 0).take(self._order, 1), max(energy.mean(), 1e-30)
        ordered /= unit
        # Damping keeps it from leaning on directions that a short text merely didn't show.
        varying = (energy if spread is None else spread)[self._order] / unit
        damped = np.diag(ordered) + damping * (varying + np.median(varying)) + _LEAST_DAMPING
        np.fill_diagonal(ordered, damped)
        upper = _lower_factor(ordered[::-1, ::-1])[::-1, ::-1]
        self._importance = np.square(np.diag(upper))
        self._feedback = np.ascontiguousarray((upper / np.diag(upper)).T)
        ordered /= damped[:, None]
        self._pull = ordered

    def round(
        self, weight: Array, make_grid: GridMaker, refinements: int, threads: Threads | None = None
    ) -> Rounded:
        real, codes = np.empty(weight.shape, np.float32), np.empty(weight.shape, np.int8)
        places = np.argsort(self._order)

        def round_rows(rows: slice) -> Grid:
            part = np.ascontiguousarray(weight[rows].take(self._order, 1).T)
            steps, errors = self._round_in_order(part, grid := make_grid(part))
            for _ in range(refinements):
                self._refine(part, grid, steps, errors)
            part -= errors
            real[rows] = part[places].T
            codes[rows] = np.rint(part / steps).astype(np.int8)[places].T
            return grid

        batches = _batches(len(weight), max(1024, _COMPENSATED_ELEMENTS // weight.shape[1]))
        return Rounded(list((threads.map if threads else map)(round_rows, batches)), codes, real)

    def _round_in_order(self, weight: Array, grid: Grid) -> tuple[Array, Array]:
        steps, errors = np.empty_like(weight), np.empty_like(weight)
        if grid.block is None:
            steps[:] = grid.choose_steps(0, weight[None], self._importance)[0]
        for batch in _batches(len(weight), grid.block or _BATCH):
            first = batch.start
            wanted = weight[batch] + self._feedback[batch, :first] @ errors[:first]
            if grid.block:
                start = int(self._order[batch].min())
                steps[batch] = grid.choose_steps(start, wanted[None], self._importance[batch])[0]
            for k, target in enumerate(wanted, first):
                target += self._feedback[k, first:k] @ errors[first:k]
                np.subtract(weight[k], _nearest(target, steps[k], grid), out=errors[k])
        return steps, errors

    def _refine(self, weight: Array, grid: Grid, steps: Array, errors: Array) -> None:
        """Round each input again, with all the others fixed. The cost can only fall."""
        for batch in _batches(len(weight), _BATCH):
            first, before = batch.start, weight[batch] - errors[batch]
            wanted, changes = before + self._pull[batch] @ errors, np.empty_like(before)
            for k, target in enumerate(wanted, first):
                target += self._pull[k, first:k] @ changes[: k - first]
                changes[k - first] = before[k - first] - _nearest(target, steps[k], grid)
            errors[batch] += changes


def _lower_factor(matrix: Array) -> Array:
    """Cholesky's, a panel at a time. NumPy's own would work in float64, at a quarter the speed."""
    lower = np.zeros(matrix.shape, np.float32)
    for panel in _batches(len(matrix), _PANEL):
        done, first = lower[panel.start :, : panel.start], panel.start
        rest = matrix[first:, panel] - done @ lower[panel, :first].T
        corner = np.linalg.cholesky(rest[: rest.shape[1]].astype(np.float64))
        lower[first:, panel] = rest @ np.linalg.inv(corner).T.astype(np.float32)
        lower[panel, panel] = corner
    return lower


def _nearest(values: Array, steps: Array, grid: Grid) -> Array:
    """Overwrites `values`."""
    values /= steps
    np.minimum(np.maximum(np.rint(values, out=values), grid.low, out=values), grid.high, out=values)
    values *= steps
    return values
