"""Evening out recurrent state, which has one scale for all its heads or channels."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
from xdsl.ir import Operation

from npuc.dialects import llm
from npuc.dialects.interfaces.state import Levelled
from npuc.ir.arrays import Array
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.statistics import as_rows, peaks_of, relative
from npuc.passes.quant.sweep import Sweep


def run_and_level(op: Operation, sweep: Sweep) -> list[Callable[[], None]]:
    """Run any op. If it has state, the edits make that state's parts alike in size."""
    if not isinstance(op, Levelled):
        sweep.run(op)
        return _level_channels(op, sweep) if isinstance(op, llm.CausalConvOp) else []
    seen = defaultdict[str, list[Array]](list)
    sweep.run(op, lambda _, name, values: seen[name].append(np.abs(values).max(axis=(0, 2))))
    peaks = {name: np.max(each, axis=0) for name, each in seen.items()}
    is_finite = all(np.isfinite(each).all() for each in peaks.values())
    return [partial(op.level, peaks)] if is_finite else []


def _level_channels(op: llm.CausalConvOp, sweep: Sweep) -> list[Callable[[], None]]:
    route = channels.ScaleRoute.to_private(op.input)
    if route is None or float_weight(op.taps) is None:
        return []
    # What a product's channel loses, one of its two factors must lose: they go halfway.
    strength = 1.0 if channels.is_adjustable(route.op) else 0.5
    factors = route.tied(relative(peaks_of(as_rows(sweep[op.input])) ** strength, widest=64))
    return [partial(route.scale, 1 / factors), partial(channels.multiply, op, 1, factors[:, None])]
