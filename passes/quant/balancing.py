"""Sharing a projection's input's outliers with its weight, or setting the worst of them apart."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import attrs
import numpy as np
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import Projection
from npuc.ir.arrays import Array
from npuc.passes.quant import channels
from npuc.passes.quant.precision import DEFAULT, Precision, precision_of
from npuc.passes.quant.repairs import SPLIT, Repair
from npuc.passes.quant.split_channels import MOST_CHANNELS, Branch
from npuc.passes.quant.split_experts import ExpertsBranch
from npuc.passes.quant.statistics import (
    as_rows,
    peaks_of,
    relative,
    rounding_noise,
    row_energies,
    row_weights,
)
from npuc.passes.quant.sweep import Sweep

_STRENGTHS = (0.0, 0.5, 1.0)
_PEAK_CUTS = (1, 3, 9, 27, 81)
_ROWS_JUDGED = 32
_STANDS_OUT = 3.0  # times the largest of the channels that could not be split off
# A split must remove this share of the signal's energy in noise, and of the noise that it leaves.
_LEAST_GAIN, _LEAST_RELATIVE_GAIN = 1e-4, 0.25


@attrs.frozen
class Spread:
    """How large a tensor's channels get, and how large its elements usually are."""

    peaks: Array
    usual_energy: float

    @staticmethod
    def of(arrays: Sequence[Array]) -> Spread:
        rows = as_rows(arrays)
        return Spread(peaks_of(rows), float(np.median(row_energies(rows))) / rows.shape[1])

    def noise(self, chosen: Array) -> float:
        """The share of noise in these channels, if they are held apart from the others."""
        share = len(chosen) / len(self.peaks)
        return share * rounding_noise(self.peaks[chosen].max()) / (self.usual_energy + 1e-30)


@attrs.frozen
class _Product:
    """A projection's input and some rows of its weight, as far as their rounding goes."""

    peaks: Array
    energy: Array
    usual_energy: Array
    """Over the rows that are not giants."""
    weight: Array
    precision: Precision

    @staticmethod
    def of(
        peaks: Array, energy: Array, usual: Array, columns: Array, precision: Precision
    ) -> _Product:
        """A rotation may yet mix a weight's rows, so those judged are drawn, with these sizes."""
        draws = np.random.default_rng(0).standard_normal((_ROWS_JUDGED, len(columns)), np.float32)
        energy = energy + 0.1 * energy.mean()  # a channel that was quiet here may not always be
        usual = usual + 0.1 * np.median(usual)
        return _Product(peaks, energy, usual, np.abs(columns * draws), precision)

    @property
    def signal(self) -> float:
        return float(self.energy @ np.square(self.weight).sum(axis=0)) + 1e-30

    def apart(self, chosen: Array) -> _Product:
        arrays = (self.peaks, self.energy, self.usual_energy, self.weight)
        peaks, energy, usual_energy, weight = (each[..., chosen] for each in arrays)
        return _Product(peaks, energy, usual_energy, weight, DEFAULT)

    def without(self, chosen: Array) -> _Product:
        kept = np.ones_like(self.peaks)
        kept[chosen] = 0
        return attrs.evolve(
            self, peaks=self.peaks * kept, energy=self.energy * kept, weight=self.weight * kept
        )

    def quietest(self, can_scale: bool) -> tuple[float, Array]:
        """The least noise that rounding both sides adds, and the divisors that give it."""
        peaks, read = self.peaks, np.square(self.weight).sum(axis=0)
        block = self.precision.block or len(peaks)

        def noise(factors: Array) -> float:
            from_x = rounding_noise((peaks / factors).max(), self.precision.activation_bits)
            blocks = (self.weight * factors).reshape(len(self.weight), -1, block)
            steps = blocks.max(axis=-1) / 2 ** (self.precision.weight_bits - 1)
            through_weights = (self.energy / factors**2).reshape(-1, block).sum(axis=-1)
            from_weights = np.square(steps).sum(axis=0) @ through_weights / 12
            # A value far below its step is rounded to zero, and no more than itself is lost.
            return float(read @ np.minimum(from_x * factors**2, self.usual_energy) + from_weights)

        even = relative((self.energy / (read + 1e-30)) ** 0.25)
        candidates = [
            np.maximum(even**strength, peaks * cut / ((peaks / even**strength).max() + 1e-30))
            for strength, cut in itertools.product(_STRENGTHS, _PEAK_CUTS)
            if can_scale
        ]
        judged = [(noise(factors), factors) for factors in candidates or [np.ones_like(peaks)]]
        return min(judged, key=lambda pair: pair[0])


def balance(
    value: SSAValue, sweep: Sweep, spreads: dict[SSAValue, Spread], may_repair: bool
) -> list[Callable[[], None]]:
    """The edits that quieten the projections of `value`. `spreads` are of the tensors before it."""
    if experts := ExpertsBranch.ending_in(value):
        return _balance_experts(experts, sweep, may_repair)
    readers, route = channels.readers_of(value), channels.ScaleRoute.to(value)
    branch = Branch.ending_in(value) if may_repair else None
    if not readers or not (route or branch):
        return []
    if not np.isfinite((product := _product(as_rows(sweep[value]), readers, sweep)).peaks).all():
        return []
    noise, factors = product.quietest(route is not None)
    edits: list[Callable[[], None]] = []
    if branch:
        inner = [spreads[x] for x in branch.values if x is not value]
        if split := _worthwhile_split(product, noise, inner, route is not None):
            repair, factors = split
            edits.append(partial(repair.prescribe, branch.ops[-1]))
    if route:
        factors = route.tied(np.broadcast_to(factors, sweep[value][0].shape[1:] or factors.shape))
        edits.append(partial(route.scale, 1 / factors))
        by_input = factors.reshape(-1, factors.shape[-1])[0]
        edits += [partial(channels.scale_inputs, reader, by_input) for reader in readers]
    return edits


def _balance_experts(
    branch: ExpertsBranch, sweep: Sweep, may_repair: bool
) -> list[Callable[[], None]]:
    """All the experts share one range, so they are taken as one wide MLP, mostly at rest."""
    last, hidden = branch.last, branch.last.input
    assert isinstance(hidden.owner, Operation)
    experts = np.concatenate(sweep[last.indices]).reshape(-1)
    runs = [np.flatnonzero(experts == expert) for expert in range(last.count)]

    def by_expert(rows: Array, measure: Callable[[Array], Array]) -> Array:
        usual = measure(rows)  # for an expert that no row chose
        return np.concatenate([measure(rows[run]) if len(run) else usual for run in runs])

    def spread_of(value: SSAValue) -> Spread:
        whole = Spread.of(sweep[value])
        peaks = by_expert(as_rows(sweep[value]), peaks_of)
        is_chosen = np.repeat([len(run) > 0 for run in runs], len(whole.peaks))
        return Spread(np.where(is_chosen, peaks, np.median(peaks[is_chosen])), whole.usual_energy)

    x, peaks = as_rows(sweep[hidden]), spread_of(hidden).peaks
    if not np.isfinite(peaks).all():
        return []
    squares, shares = np.square(x), np.square(row_weights(x))[:, None]
    counted = (squares * each for each in (shares, np.floor(shares)))
    energy, usual = (by_expert(each, lambda rows: rows.mean(axis=0)) for each in counted)
    matrices = sweep[last.weight][0].reshape(last.count, -1, x.shape[1])
    chances = np.array([[len(run) + 1] for run in runs], np.float32) / len(experts)
    columns = np.sqrt(np.einsum("eoi,eoi->ei", matrices, matrices) * chances).reshape(-1)
    # Each expert's rows have scales of their own, as a block has.
    precision = attrs.evolve(precision_of(last), block=x.shape[1])
    product = _Product.of(peaks, energy, usual, columns, precision)
    noise, factors = product.quietest(can_scale=True)
    inner = [spread_of(each) for each in hidden.owner.operands if not llm.weight_of(each)]
    edits: list[Callable[[], None]] = []
    if may_repair and (split := _worthwhile_split(product, noise, inner, can_scale=True)):
        repair, factors = split
        edits.append(partial(repair.prescribe, hidden.owner))
    return [*edits, partial(branch.divide, factors)]


def _product(x: Array, readers: Sequence[Projection], sweep: Sweep) -> _Product:
    matrices = [sweep[reader.weight][0] for reader in readers]
    columns = np.sqrt(np.sum([row_energies(matrix.T) for matrix in matrices], axis=0))
    squares, shares = np.square(x), np.square(row_weights(x))
    energy, usual = (each @ squares / len(x) for each in (shares, np.floor(shares)))
    precision = precision_of(readers[0]).fitting(x.shape[1])
    return _Product.of(peaks_of(x), energy, usual, columns, precision)


def _worthwhile_split(
    product: _Product, noise: float, inner: list[Spread], can_scale: bool
) -> tuple[Repair, Array] | None:
    """The repair, and the divisors that suit both of its parts."""
    everything, reach = np.arange(len(product.peaks)), np.linalg.norm(product.weight, axis=0)
    sizes = [product.peaks, product.peaks * reach, *(spread.peaks for spread in inner)]
    most = min(MOST_CHANNELS, len(everything) // 4)
    excess = np.max([size / (np.sort(size)[-most - 1] + 1e-30) for size in sizes], axis=0)
    huge = np.sort([at for at in np.argsort(-excess)[:most] if excess[at] > _STANDS_OUT])
    if not len(huge):
        return None
    rest = np.setdiff1d(everything, huge)
    (main, factors), (side, side_factors) = (
        part.quietest(can_scale) for part in (product.without(huge), product.apart(huge))
    )
    signal = product.without(huge).signal
    before = noise / signal + sum(spread.noise(everything) for spread in inner)
    after = (main + side) / signal + sum(each.noise(rest) + each.noise(huge) for each in inner)
    if before - after < max(_LEAST_GAIN, _LEAST_RELATIVE_GAIN * after):
        return None
    factors[huge] = side_factors
    return Repair.of_noise(SPLIT, huge.tolist(), before, after), factors
