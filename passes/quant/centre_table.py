"""A repair: what all of a table's rows share is kept out of their 8 bits, and added afterwards."""

from collections.abc import Callable
from functools import partial

import numpy as np

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import Lookup
from npuc.ir.arrays import Array
from npuc.ir.rewriting import Build
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.repairs import CENTRE_TABLE, Repair
from npuc.passes.quant.statistics import PEAK_OF_ROTATED, row_energies, some

_ROWS_JUDGED = 512
_LEAST_GAIN = 8.0


def prescribe(op: Lookup, table: Array) -> list[Callable[[], None]]:
    rows = some(table, _ROWS_JUDGED)
    whole, own = (float(np.median(row_energies(x))) for x in (rows, rows - np.median(rows, axis=0)))
    if whole <= _LEAST_GAIN * own or not own or float_weight(op.table) is None:
        return []
    after = (PEAK_OF_ROTATED / 2 ** (precision_of(op).weight_bits - 1)) ** 2 / 12
    return [partial(Repair.of_noise(CENTRE_TABLE, None, after * whole / own, after).prescribe, op)]


def centre(op: Lookup, table: Weight) -> None:
    shared = np.median(some(table.read(), _ROWS_JUDGED), axis=0)
    channels.change(op, op.MATRIX, lambda weight: weight + from_array(-shared))
    build, uses, name = Build.after(op), list(op.result.uses), op.result.name_hint or "rows"
    constant = llm.constant(build, from_array(shared), shared.shape, name=f"{name}.centre")
    total = build(llm.AddOp, op.result, constant, name=f"{name}.sum")
    for use in uses:
        use.operation.operands[use.index] = total
