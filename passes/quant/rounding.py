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
from npuc.passes.quant.grids import Grid, Places
from npuc.passes.quant.products import TERMS, Factor, is_worthwhile, transposed

GridMaker: TypeAlias = Callable[[Array], Grid]

_BATCH = 32  # inputs whose earlier errors arrive in one matrix product
_NEAREST_ROWS, _NEAREST_INPUTS = 128, 512  # so that the work stays in the cache
_COMPENSATED_ELEMENTS = 1 << 21
_LEAST_DAMPING = 1e-4
_SAMPLED = 256  # inputs, to tell how much of each the others explain


@attrs.frozen
class Rounded:
    grids: list[Grid]
    codes: Array
    values: Array | None = None
    """The real values of the codes, if they were asked for."""
    places: Places = attrs.field(factory=lambda: slice(None))

    @staticmethod
    def stacked(parts: list[Rounded]) -> Rounded:
        """One's rows after another's."""
        values = np.concatenate([each.values for each in parts if each.values is not None])
        codes = np.concatenate([each.codes for each in parts])
        return Rounded([grid for each in parts for grid in each.grids], codes, values)

    def stored(self) -> tuple[Weight, Attribute]:
        return self.grids[0].stored(self.grids, self.codes, self.places)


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
    """Rounds the weights that read one input, given that input's second moments over `count` rows.

    `spread` is each input's variance in the same units, where its mean may be large.
    """

    def __init__(
        self,
        moments: Array,
        count: int,
        block: int | None,
        damping: float,
        refinements: int = 0,
        spread: Array | None = None,
    ) -> None:
        energy = np.diag(moments).copy()
        # The loudest inputs go first, while there are most others left to make up for them.
        by_block = energy.reshape(-1, block or 1)
        blocks = np.argsort(-by_block.sum(axis=1), kind="stable")
        within = np.argsort(-by_block[blocks], kind="stable")
        self._order = (blocks[:, None] * (block or 1) + within).reshape(-1)
        unit = np.float32(max(energy.mean(), 1e-30))
        ordered = np.empty(moments.shape, np.float32)
        for rows in _batches(len(ordered), _BATCH):
            np.divide(moments[self._order[rows]].take(self._order, 1), unit, ordered[rows])
        varying = (energy if spread is None else spread)[self._order] / unit
        varying += np.median(varying)
        damping += _doubt(ordered, varying, count)
        damped = np.diag(ordered) + damping * varying + _LEAST_DAMPING
        np.fill_diagonal(ordered, damped)
        self._is_rough = is_worthwhile(len(ordered) // 2)
        self._pulls = [_Feedback(ordered / damped[:, None], self._is_rough)] if refinements else []
        self._pulls *= refinements
        lower = _factorized(ordered)
        self._importance = np.square(np.diag(lower))
        lower /= np.diag(lower).copy()[:, None]
        self._feedback = _Feedback(lower, self._is_rough)

    def round(self, weight: Array, make_grid: GridMaker, threads: Threads | None = None) -> Rounded:
        real, codes = np.empty(weight.shape, np.float32), np.empty(weight.shape, np.int8)
        places = np.argsort(self._order)

        def round_rows(rows: slice) -> Grid:
            part = transposed(weight[rows].take(self._order, 1))
            packed = Factor.empty(part.T.shape, self._is_rough)
            steps, errors = self._round_in_order(part, grid := make_grid(part), packed)
            for pull in self._pulls:
                self._refine(pull, part, grid, steps, errors, packed)
            part -= errors
            transposed(part).take(places, 1, real[rows], "clip")
            np.rint(np.divide(part, steps, out=part), out=part)
            transposed(part.astype(np.int8)).take(places, 1, codes[rows], "clip")
            return grid

        batches = _batches(len(weight), max(1024, _COMPENSATED_ELEMENTS // weight.shape[1]))
        return Rounded(list((threads.map if threads else map)(round_rows, batches)), codes, real)

    def _round_in_order(self, weight: Array, grid: Grid, packed: Factor) -> tuple[Array, Array]:
        """The steps and the errors, which it also leaves in `packed`."""
        steps, errors = np.empty_like(weight), np.empty_like(weight)
        if grid.block is None:
            steps = grid.choose_steps(0, weight[None], self._importance)[0]
            steps = np.broadcast_to(steps, weight.shape)
        for panel in _batches(len(weight), TERMS):
            done, near = slice(panel.start), self._feedback.near(panel)
            targets = weight[panel] + self._feedback.far(panel, done, packed)
            own_weight, own_steps, own = weight[panel], steps[panel], errors[panel]
            for batch in _batches(len(own), grid.block or _BATCH):
                first = batch.start
                wanted = targets[batch] + near[batch, :first] @ own[:first]
                if grid.block:
                    start, counts = self._order[panel][batch].min(), self._importance[panel][batch]
                    own_steps[batch] = grid.choose_steps(int(start), wanted[None], counts)[0]
                for k, target in enumerate(wanted, first):
                    target += near[k, first:k] @ own[first:k]
                    np.subtract(own_weight[k], _nearest(target, own_steps[k], grid), out=own[k])
            packed.cut(terms=panel).fill(own.T)
        return steps, errors

    def _refine(
        self,
        pull: _Feedback,
        weight: Array,
        grid: Grid,
        steps: Array,
        errors: Array,
        packed: Factor,
    ) -> None:
        """Round each input again, with all the others fixed. The cost can only fall."""
        for panel in _batches(len(weight), TERMS):
            before, near = weight[panel] - errors[panel], pull.near(panel)
            targets = before + pull.far(panel, slice(panel.start), packed)
            targets += pull.far(panel, slice(panel.stop, None), packed)
            own_steps, own = steps[panel], errors[panel]
            for batch in _batches(len(own), _BATCH):
                first, wanted = batch.start, targets[batch] + near[batch] @ own
                changes = np.empty_like(wanted)
                for k, target in enumerate(wanted, first):
                    target += near[k, first:k] @ changes[: k - first]
                    np.subtract(before[k], _nearest(target, own_steps[k], grid), changes[k - first])
                own[batch] += changes
            packed.cut(terms=panel).fill(own.T)


class _Feedback:
    """A matrix that says how much of each input's error goes to each other input."""

    def __init__(self, matrix: Array, is_rough: bool) -> None:
        self._factor = Factor.of(matrix, is_rough)
        self._corners = [matrix[panel, panel].copy() for panel in _batches(len(matrix), TERMS)]

    def near(self, panel: slice) -> Array:
        return np.asarray(self._corners[panel.start // TERMS])

    def far(self, panel: slice, sources: slice, errors: Factor) -> Array:
        return self._factor.cut(panel, sources).times(errors.cut(terms=sources))


def _doubt(moments: Array, varying: Array, count: int) -> float:
    """The damping that keeps it from leaning on directions that the text merely didn't show.

    It grows with the inputs for each row seen, and with the share of an input that no other
    explains, since that part's chance correlations are what mislead.
    """
    chosen = slice(None, None, -(-len(moments) // min(_SAMPLED, count // 4 + 1)))
    sample = moments[chosen, chosen].astype(np.float64)
    sample += np.diag(1e-3 * varying[chosen] + 1e-6 * np.diag(sample) + _LEAST_DAMPING)
    unexplained = np.median(1 / np.diag(np.linalg.inv(sample)) / (varying[chosen] + 1e-30))
    return float(1.8 * min(unexplained, 0.5) * len(moments) / (len(moments) + 0.4 * count))


def _factorized(matrix: Array) -> Array:
    """It becomes the lower triangular L for which it was Lᵀ·L.

    NumPy's own Cholesky would work in float64, at a quarter the speed.
    """
    for panel in reversed(list(_batches(len(matrix), TERMS))):
        end, done = panel.stop, matrix[panel.stop :]
        rest = matrix[panel, :end] - done[:, panel].T @ done[:, :end]
        corner = np.linalg.cholesky(rest[:, panel][::-1, ::-1].astype(np.float64))[::-1, ::-1].T
        matrix[panel, :end] = np.linalg.inv(corner).T.astype(np.float32) @ rest
        matrix[panel, panel], matrix[panel, end:] = corner, 0
    return matrix


def _nearest(values: Array, steps: Array, grid: Grid) -> Array:
    """Overwrites `values`."""
    values /= steps
    np.minimum(np.maximum(np.rint(values, out=values), grid.low, out=values), grid.high, out=values)
    values *= steps
    return values
