"""Levelling attention's keys and values, so that one 8-bit scale suits a whole cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import attrs
import numpy as np
from xdsl.ir import Operation, SSAValue

from npuc.dialects.interfaces.quantization import Attends, RelativePositions
from npuc.dialects.llm import WeightAttr
from npuc.ir.arrays import Array
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant import channels
from npuc.passes.quant.channels import ScaleRoute
from npuc.passes.quant.repairs import CENTRE, WIDEN, Repair
from npuc.passes.quant.statistics import noise_share, relative, room_for_keys
from npuc.passes.quant.sweep import Sweep, evaluate

_Edit: TypeAlias = Callable[[], None]

_USUAL_RATIO, _WIDEST_RATIO = 16.0, 256.0
_ROWS_JUDGED = 96
_TURNS = 6
_TOO_NOISY = 10**-1.8
_LEAST_GAIN = 2.0  # a repair must at least halve the noise
_AUDIBLE, _LEAST_FINE_GAIN = 1e-4, 1.25
_ALIKE, _SMALL = 2e-4, 0.25  # of the usual values' energy


@attrs.frozen
class Positions:
    """The position of each row of the samples, and how many the model may be asked to take."""

    seen: Array
    span: int


@attrs.frozen
class _Keys:
    """A way to hold the keys: less `centre`, then divided by `factors`, up to `peak`."""

    factors: Array
    peak: float
    centre: Array | None = None


def level(
    op: Attends, sweep: Sweep, positions: Positions, may_repair: bool, finely: bool
) -> list[_Edit]:
    """The edits that level the cache, and prescribe what it needs beyond that.

    `finely` says that the cache's rounding will be among the largest errors, as with 8-bit weights.
    """
    by_value, edits = _level_values(op, sweep, finely)
    query, key = map(ScaleRoute.to_private, op.operands[:2])
    if query is None or key is None:
        remark(op, "keys not smoothed: queries or keys come from no weight of their own")
    low, high = _extremes(op.operands[1], sweep, positions)
    room = finely * room_for_keys(sweep[op.operands[1]])
    low, high = low - room, high + room
    group = sweep[op.operands[0]][0].shape[1] // len(low)

    def levelled(widest: float, centre: Array | None = None) -> _Keys:
        """Each channel gets all the codes. Its rare extremes are the keys that matter most."""
        sizes = np.maximum(high, -low) if centre is None else (high - low) / 2
        if query is None or key is None:
            return _Keys(np.ones_like(sizes), sizes.max(), centre)
        reach = query.tied(np.repeat(key.tied(sizes), group, axis=0))
        factors = relative(reach.reshape(len(sizes), group, -1).max(axis=1), widest)
        return _Keys(factors, (sizes / factors).max(), centre)

    chosen = levelled(_USUAL_RATIO)
    if may_repair:
        centre = (low + high) / 2 if op.ignores_shifts() else None
        dearer = [levelled(_WIDEST_RATIO), levelled(_WIDEST_RATIO, centre)]
        chosen, repairs = _cheapest_cure(_Trial(op, sweep, by_value), chosen, dearer, finely)
        edits += [partial(repair.prescribe, op) for repair in repairs]
    if query and key:
        by_query = np.repeat(chosen.factors, group, axis=0)
        edits += [partial(key.scale, 1 / chosen.factors), partial(query.scale, by_query)]
    return edits


def _extremes(keys: SSAValue, sweep: Sweep, positions: Positions) -> tuple[Array, Array]:
    """Each channel's least and greatest value, at whatever positions RoPE may turn the keys to."""
    seen, turn = np.concatenate(sweep[keys]), keys.owner
    makers = {x.owner for x in turn.operands[1:]} if isinstance(turn, Operation) else set()
    table = makers.pop() if len(makers) == 1 else None

    def ends_of(draw: int) -> tuple[Array, Array]:
        turned = seen
        if draw and isinstance(turn, Operation) and isinstance(table, RelativePositions):
            span, origins = positions.span, positions.seen
            if draw % 2 and (short := table.short_span()) and short < span:
                # Short texts turn faster, so a long text's keys count as not turned yet.
                span, origins = short, np.where(origins < short, origins, 0)
            wanted = np.random.default_rng(draw).integers(span, size=len(seen))
            angles = evaluate(table, [wanted - origins] * len(table.operands))
            (turned,) = evaluate(turn, [seen, *angles])
        return turned.min(axis=0), turned.max(axis=0)

    lows, highs = zip(
        *sweep.threads.map(ends_of, range(_TURNS * bool(positions.span) + 1)), strict=True
    )
    return np.min(lows, axis=0), np.max(highs, axis=0)


def _cheapest_cure(
    trial: _Trial, usual: _Keys, dearer: list[_Keys], finely: bool
) -> tuple[_Keys, list[Repair]]:
    """Stronger levelling is free, centring costs an op, and 16 bits double the layer's cache."""
    chosen, repairs = usual, []
    before = least = trial.noise(usual, 8)
    for keys in dearer:
        is_noisy = least > _TOO_NOISY
        gain = _LEAST_GAIN if is_noisy else _LEAST_FINE_GAIN
        is_tried = is_noisy or (finely and keys.centre is not None and least > _AUDIBLE)
        if is_tried and (noise := trial.noise(keys, 8)) * gain < least:
            chosen, least = keys, noise
    if chosen.centre is not None:
        centre = WeightAttr(from_array(np.asarray(chosen.centre / chosen.factors, np.float32)))
        repairs.append(Repair.of_noise(CENTRE, centre, before, least))
    if least > _TOO_NOISY and (wide := trial.noise(chosen, 16)) * _LEAST_GAIN < least:
        repairs.append(Repair.of_noise(WIDEN, None, least, wide))
    return chosen, repairs


class _Trial:
    """Runs the op on the start of two samples, with its operands rounded."""

    def __init__(self, op: Attends, sweep: Sweep, by_value: Array) -> None:
        self._op, self._by_value, self._threads = op, by_value, sweep.threads
        whole = list(zip(*(sweep[operand] for operand in op.operands), strict=True))
        longest = sorted(whole, key=lambda sample: -len(sample[0]))[:2]
        self._samples = [[x[:_ROWS_JUDGED] for x in sample] for sample in longest]
        self._exact = self._run(lambda *sample: sample)

    def _run(self, change: Callable[..., tuple[Array, ...]]) -> Array:
        results = self._threads.map(lambda x: evaluate(self._op, [*change(*x)]), self._samples)
        return np.concatenate([result for (result,) in results])

    def noise(self, keys: _Keys, bits: int) -> float:
        def rounded(query: Array, key: Array, value: Array, *rest: Array) -> tuple[Array, ...]:
            by_query = np.repeat(1 / keys.factors, query.shape[1] // key.shape[1], axis=0)
            key = key if keys.centre is None else key - keys.centre
            key = _rounded(key, keys.factors, bits, keys.peak)
            value = _rounded(value, self._by_value, bits)
            return _rounded(query, by_query, 15), key, value, *rest

        return noise_share(self._exact, self._run(rounded))


def _rounded(x: Array, factors: Array, bits: int, peak: float = 0) -> Array:
    step = factors * ((peak or np.abs(x / factors).max()) / 2 ** (bits - 1) + 1e-30)
    return np.asarray(np.rint(x / step) * step, np.float32)


def _level_values(op: Attends, sweep: Sweep, finely: bool) -> tuple[Array, list[_Edit]]:
    """The values' divisors, and the edits that apply them."""
    values = np.concatenate(sweep[op.operands[2]])
    centre = _centre_of_values(op, sweep, finely)
    route = ScaleRoute.to_private(op.operands[2])
    readers = channels.readers_of_heads(op.result, past_gate=True)
    if route is None or not readers:
        remark(op, "values not smoothed: they do not lie between two projections")
        return np.ones_like(values[0]), []
    centring = [] if centre is None else [partial(_centre_values, op, centre)]
    values = values if centre is None else values - centre
    _, kv_heads, size = values.shape
    weights = (sweep[reader.weight][0] for reader in readers)
    read = np.sum([np.einsum("ij,ij->j", weight, weight) for weight in weights], axis=0)
    read = np.reshape(read, (kv_heads, -1, size))
    factors = relative((np.square(values).mean(axis=0) / (read.sum(axis=1) + 1e-30)) ** 0.25)
    # A rotation will even out the channels of a head, but not one head against another.
    factors *= relative(np.linalg.norm(values / factors, axis=-1).max(axis=0))[:, None]
    factors = route.tied(factors)
    by_query_head = np.repeat(factors, read.shape[1], axis=0)
    return factors, [
        *centring,
        partial(route.scale, 1 / factors),
        *(partial(channels.scale_inputs, reader, by_query_head) for reader in readers),
    ]


def _centre_of_values(op: Attends, sweep: Sweep, finely: bool) -> Array | None:
    """What to take from every value, if anything. Both projections then have a bias.

    A decoder's heads rest on a text's first token, whose value is small and the same in any text.
    Its rounding error would reach every later row, unless it is made zero.
    """
    writer, readers = channels.sole_writer(op.operands[2]), channels.readers_of_heads(op.result)
    if not (writer and readers):
        return None
    values, lacking = sweep[op.operands[2]], [x for x in (writer, *readers) if x.bias is None]
    if op.option("bidirectional"):
        return None if lacking else np.asarray(np.concatenate(values).mean(axis=0))
    firsts, usual = np.array([x[0] for x in values]), np.square(values[0]).mean()
    centre: Array = np.median(firsts, axis=0)
    spread = np.median(np.square(firsts - centre).mean(axis=(1, 2)))
    if not (finely and spread < _ALIKE * usual and np.square(centre).mean() < _SMALL * usual):
        return None
    for each in lacking:
        channels.give_bias(each, Weight("full", (shape_of(each.weight)[:1], 0.0)))
    return centre


def _centre_values(op: Attends, centre: Array) -> None:
    """Attention's weights sum to 1, so what is taken from every value can go into the next bias."""
    writer = channels.sole_writer(op.operands[2])
    assert writer is not None
    by_query_head = np.repeat(centre, shape_of(op.result)[1] // len(centre), axis=0)
    channels.change(writer, 2, lambda bias: bias + from_array(-centre.reshape(-1)))
    for reader in channels.readers_of_heads(op.result):
        channels.add_to_bias(reader, from_array(by_query_head.reshape(-1)))
