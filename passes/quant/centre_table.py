"""Keeping out of a table's 8 bits what all its rows share: an offset, or their channels' sizes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import Lookup
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.repairs import CENTRE_TABLE, Repair
from npuc.passes.quant.statistics import PEAK_OF_ROTATED, relative, row_energies, some

_ROWS_JUDGED = 512
_LEAST_GAIN, _LEAST_LEVELLING_GAIN = 8.0, 1.5


def prescribe(op: Lookup, table: Array) -> list[Callable[[], None]]:
    rows = some(table, _ROWS_JUDGED)
    whole, own = (float(np.median(row_energies(x))) for x in (rows, rows - np.median(rows, axis=0)))
    if whole <= _LEAST_GAIN * own or not own or float_weight(op.table) is None:
        return []
    after = (PEAK_OF_ROTATED / 2 ** (precision_of(op).weight_bits - 1)) ** 2 / 12
    return [partial(Repair.of_noise(CENTRE_TABLE, None, after * whole / own, after).prescribe, op)]


def level(op: Lookup, table: Array, used: Array) -> list[Callable[[], None]]:
    """For a table that no rotation will even out. `used` are the rows that the samples named."""
    sizes = relative(np.sqrt(np.square(some(table, _ROWS_JUDGED)).mean(axis=0)))
    before = np.square(np.abs(used).max(axis=1)).mean()
    after = np.square(np.abs(used / sizes).max(axis=1)).mean() * np.square(sizes).mean()
    if before < _LEAST_LEVELLING_GAIN * after or float_weight(op.table) is None:
        return []

    def edit() -> None:
        channels.multiply(op, op.MATRIX, 1 / sizes)
        _follow_with(op, llm.MulOp, sizes.astype(np.float32), "sizes")

    return [edit]


def centre(op: Lookup, table: Weight) -> None:
    shared = np.median(some(table.read(), _ROWS_JUDGED), axis=0)
    channels.change(op, op.MATRIX, lambda weight: weight + from_array(-shared))
    _follow_with(op, llm.AddOp, shared, "centre")


def _follow_with(op: Lookup, kind: type[TensorOp], values: Array, role: str) -> None:
    build, uses, name = Build.after(op), list(op.result.uses), op.result.name_hint or "rows"
    constant = llm.constant(build, from_array(values), values.shape, name=f"{name}.{role}")
    total = build(
        kind, op.result, constant, name=f"{name}.{'sum' if kind is llm.AddOp else 'sized'}"
    )
    for use in uses:
        use.operation.operands[use.index] = total
