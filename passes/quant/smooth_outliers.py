"""Move outliers from activations into weights."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.ir.arrays import Array
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.samples import SamplingPass
from npuc.passes.quant.scope import cache_is_fixed, rewritable_functions
from npuc.passes.quant.statistics import as_rows, typical_rows
from npuc.passes.quant.sweep import Sweep, is_only_returned

_Edit: TypeAlias = Callable[[], None]

_STRENGTHS = (0.0, 0.5, 1.0)
_PEAK_CUTS = (1, 3, 9, 27, 81)
_ROWS_JUDGED = 128
_WIDEST_RATIO = 16.0


@dataclass(frozen=True)
class SmoothOutliers(SamplingPass):
    """Divides an activation's large channels, and multiplies what reads them. Exact in float.

    Keys are levelled against the queries and values against the output projection, so that one
    scale suits a whole cache. A projection's input is scaled against its weight by whichever
    factors promise the least rounding noise at its `precision`.

    ```mlir
    %up = llm.weight random(1, [4, 8]) : tensor<4x8xf32>
    %down = llm.weight random(2, [8, 4]) : tensor<8x4xf32>
    // becomes
    %up = llm.weight mul(random(1, [4, 8]), [[1.0], [0.125], [1.0], [1.0]]) : tensor<4x8xf32>
    %down = llm.weight mul(random(2, [8, 4]), [1.0, 8.0, 1.0, 1.0]) : tensor<8x4xf32>
    ```
    """

    name = "smooth-outliers"
    tokens: int = 384

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        levels_cache = not cache_is_fixed(op)
        for function in rewritable_functions(op):
            sweep, edits = Sweep(function, self.samples(op, function)), list[_Edit]()
            for each in sweep.ops():
                if isinstance(each, llm.AttentionOp) and levels_cache:
                    edits += [*_level_keys(each, sweep), *_level_values(each, sweep)]
                if not is_only_returned(each):
                    sweep.run(each)
                    if isinstance(each, llm.SwiGluOp | llm.RmsNormOp):
                        edits += _balance(each, sweep)
            for edit in edits:
                edit()


def _relative(sizes: Array) -> Array:
    """Factors about 1 in proportion to `sizes`, within bounds that a dead channel cannot break."""
    sizes = np.nan_to_num(sizes, nan=0, posinf=0) + 1e-20
    return np.asarray(np.clip(sizes / np.median(sizes), 1 / _WIDEST_RATIO, _WIDEST_RATIO))


def _turning_writer(value: SSAValue) -> llm.LinearOp | llm.RmsNormOp | None:
    """What can scale the channels of queries or keys, ahead of any RoPE."""
    if isinstance(value.owner, llm.RopeOp) and value.has_one_use():
        value = value.owner.input
    if isinstance(norm := value.owner, llm.RmsNormOp):
        return norm if value.has_one_use() and float_weight(norm.weight) else None
    return channels.sole_writer(value)


def _level_keys(op: llm.AttentionOp, sweep: Sweep) -> list[_Edit]:
    query, key = _turning_writer(op.query), _turning_writer(op.key)
    _, kv_heads, size = shape_of(op.key)
    if query is None or key is None or size % 2:
        remark(op, "keys not smoothed: queries or keys come from no weight of their own")
        return []
    # RoPE turns element i with element i + size/2: a pair shares a factor, and keeps its length.
    lengths = np.hypot(*np.split(np.concatenate(sweep[op.key]), 2, axis=-1))
    reach = lengths.max(axis=0) + lengths.mean(axis=0) + 3 * lengths.std(axis=0)
    if isinstance(query, llm.RmsNormOp) or isinstance(key, llm.RmsNormOp):
        reach = np.tile(reach.max(axis=0), (kv_heads, 1))  # the heads share a norm's weight
    factors = np.tile(_relative(reach), 2)
    by_query_head = np.repeat(factors, shape_of(op.query)[1] // kv_heads, axis=0)
    return [
        partial(channels.scale_inputs, writer, gains[0])
        if isinstance(writer, llm.RmsNormOp)
        else partial(channels.scale_outputs, writer, gains)
        for writer, gains in ((key, 1 / factors), (query, by_query_head))
    ]


def _level_values(op: llm.AttentionOp, sweep: Sweep) -> list[_Edit]:
    writer, readers = channels.sole_writer(op.value), channels.readers_of_heads(op.result)
    if writer is None or not readers:
        remark(op, "values not smoothed: they do not lie between two projections")
        return []
    values = np.concatenate(sweep[op.value])
    _, kv_heads, size = values.shape
    read = sum(np.square(sweep[reader.weight][0]).sum(axis=0) for reader in readers)
    read = np.reshape(read, (kv_heads, -1, size)).sum(axis=1)
    factors = _relative((np.square(values).mean(axis=0) / (read + 1e-30)) ** 0.25)
    # A rotation will even out the channels of a head, but not one head against another.
    factors *= _relative(np.linalg.norm(values / factors, axis=-1).max(axis=0))[:, None]
    by_query_head = np.repeat(factors, shape_of(op.query)[1] // kv_heads, axis=0)
    return [
        partial(channels.scale_outputs, writer, 1 / factors),
        *(partial(channels.scale_inputs, reader, by_query_head) for reader in readers),
    ]


def _balance(op: llm.SwiGluOp | llm.RmsNormOp, sweep: Sweep) -> list[_Edit]:
    readers = channels.readers_of(op.result)
    if isinstance(op, llm.RmsNormOp):
        divide = partial(channels.scale_inputs, op) if float_weight(op.weight) else None
    else:
        writer = channels.sole_writer(op.up)
        divide = partial(channels.scale_outputs, writer) if writer else None
    if divide is None or not readers:
        return []
    factors = _quietest_factors(as_rows(sweep[op.result]), readers, sweep)
    return [
        partial(divide, 1 / factors),
        *(partial(channels.scale_inputs, reader, factors) for reader in readers),
    ]


def _quietest_factors(x: Array, readers: Sequence[llm.LinearOp], sweep: Sweep) -> Array:
    """The divisors for which rounding `x` and the weights adds the least noise to the products."""
    weights = [sweep[reader.weight][0] for reader in readers]
    weight = np.abs(np.concatenate([w[:: max(1, len(w) // _ROWS_JUDGED)] for w in weights]))
    precision = precision_of(readers[0]).fitting(x.shape[1])
    block = precision.block or x.shape[1]
    peaks, energy = np.abs(x).max(axis=0), np.square(typical_rows(x)).mean(axis=0)
    energy += 0.1 * energy.mean()  # a channel that was quiet here may not always be
    read = np.square(weight).sum(axis=0)

    def noise(factors: Array) -> float:
        x_step = (peaks / factors).max() / 2 ** (precision.activation_bits - 2)
        block_peaks = (weight * factors).reshape(len(weight), -1, block).max(axis=-1)
        weight_steps = block_peaks / 2 ** (precision.weight_bits - 1)
        through_weights = (energy / factors**2).reshape(-1, block).sum(axis=-1)
        from_weights = np.square(weight_steps).sum(axis=0) @ through_weights
        return float(x_step**2 * (read @ factors**2) + from_weights)

    even = _relative((energy / (read + 1e-30)) ** 0.25)
    candidates = (
        np.maximum(even**strength, peaks * cut / ((peaks / even**strength).max() + 1e-30))
        for strength, cut in itertools.product(_STRENGTHS, _PEAK_CUTS)
    )
    return np.asarray(
        min(candidates, key=noise) if np.isfinite(peaks).all() else np.ones_like(peaks)
    )
