"""A repair: the residual stream's huge rows are scaled down, which the norms that read it undo.

A row's factor multiplies everything that is in that row or is later added to it. So the model
computes what it did, but for the norms' epsilon, however roughly the factor itself is held.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import attrs
import numpy as np
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.gradients import Elementwise
from npuc.dialects.interfaces.linearity import PassesScale
from npuc.dialects.interfaces.quantization import HasMatrix, Lookup, Projection
from npuc.dialects.interfaces.structure import Mixes, Normalization
from npuc.ir.arrays import Array
from npuc.ir.graphs import users
from npuc.ir.rewriting import Build
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.precision import DEFAULT
from npuc.passes.quant.repairs import SHRINK, Repair, mark_as_helper
from npuc.passes.quant.statistics import PEAK_OF_ROTATED, as_rows, rounding_noise, row_energies
from npuc.passes.quant.streams import is_sum

_TOO_NOISY = 10**-2.5
_LONGEST_ROW = 32.0  # times the usual row's root mean square, once shrunk
_HUGE = 8 * _LONGEST_ROW
_SMALLEST_FACTOR = 2.0**-14
_FACTOR_COPIES = 32


@attrs.frozen
class RowSizes:
    """The root mean square of a tensor's usual row, and of its longest."""

    usual: float
    longest: float

    @staticmethod
    def of(arrays: list[Array]) -> RowSizes:
        rows = as_rows(arrays)
        sizes = np.sqrt(row_energies(rows) / rows.shape[1])
        return RowSizes(float(np.median(sizes)) + 1e-30, float(sizes.max()))

    def noise(self, limit: float = np.inf) -> float:
        return rounding_noise(PEAK_OF_ROTATED * min(self.longest / self.usual, limit))


def prescribe(stream: list[SSAValue], sizes: dict[SSAValue, RowSizes]) -> list[Callable[[], None]]:
    """Mark each writer of huge rows, if the stream's sums lose too much to them."""
    sums = [sizes[x] for x in stream if is_sum(x.owner) and x in sizes]
    if (before := sum(each.noise() for each in sums)) < _TOO_NOISY:
        return []
    after, edits = sum(each.noise(_LONGEST_ROW) for each in sums), []
    for value in stream:
        if isinstance(value.owner, HasMatrix | Mixes) and _reached_from(value) is not None:
            joined = (sizes[user.results[0]].usual for user in users(value) if is_sum(user))
            usual = max([sizes[value].usual, *joined])
            if sizes[value].longest > _HUGE * usual:
                repair = Repair.of_noise(
                    SHRINK, float(f"{_LONGEST_ROW * usual:.3g}"), before, after
                )
                edits.append(partial(repair.prescribe, value.owner))
    return list(edits)


def _reached_from(value: SSAValue) -> dict[Operation, list[int]] | None:
    """The ops that a factor on the value's rows passes through, each with the operands it lacks.

    There are none unless norms alone read what comes of them.
    """
    assert isinstance(value.owner, Operation) and value.owner.parent  # noqa: PT018
    scaled, reached = {value}, {}
    for op in value.owner.parent.ops:
        given = {index for index, operand in enumerate(op.operands) if operand in scaled}
        if not given or (isinstance(op, Normalization) and given == {0}):
            continue
        is_linear = isinstance(op, Elementwise) and isinstance(op, PassesScale)
        routes = op.scale_routes() if is_linear and isinstance(op, PassesScale) else []
        if (route := next((each for each in routes if given <= set(each)), None)) is None:
            return None
        reached[op] = [index for index in route if index not in given]
        scaled.add(op.results[0])
    return reached


def shrink(writer: Operation, limit: float) -> bool:
    """Keep the writer's rows, and so the stream's, to a root mean square of about `limit`."""
    if not isinstance(writer, HasMatrix | Mixes):
        return False
    if (reached := _reached_from(writer.result)) is None:
        return False
    name = f"{writer.result.name_hint or 'rows'}.shrink"
    if isinstance(writer, Lookup) and (table := float_weight(writer.table)):
        factor = _shrink_table(writer, table, limit, name)
    elif isinstance(writer, Mixes) or channels.is_adjustable(writer):
        factor = _shrink_product(writer, limit, name)
    else:
        return False
    for op, lacking in reached.items():
        for index in lacking:
            x = op.operands[index]
            label = x.name_hint and f"{x.name_hint}.shrunk"
            op.operands[index] = Build.before(op)(llm.MulOp, x, factor, name=label)
    return True


def _shrink_table(op: Lookup, table: Weight, limit: float, name: str) -> SSAValue:
    lengths = np.sqrt(row_energies(table.read()) / shape_of(op.table)[1]) + 1e-30
    factors = np.clip(2 ** np.floor(np.log2(limit / lengths)), _SMALLEST_FACTOR, 1)[:, None]
    channels.multiply(op, op.MATRIX, factors)
    # Qualcomm's compiler gets the lookup of a single column wrong, so the table has several.
    build, shape = Build.after(op), (len(factors), _FACTOR_COPIES)
    copies = from_array(np.broadcast_to(factors.astype(np.float32), shape))
    table_of_factors = llm.constant(build, copies, shape, name=f"{name}.weight")
    found = build(llm.EmbeddingOp, table_of_factors, op.tokens, name=f"{name}.copies")
    return build(llm.MaxOp, found, axis=-1, name=name)


def _shrink_product(op: Projection | Mixes, limit: float, name: str) -> SSAValue:
    """The result, coarse as it is, tells the huge rows. It is then made again from shrunk ones."""
    build, y, uses = Build.after(op), op.result, list(op.result.uses)
    ends = (y, build(llm.NegOp, y, name=f"{name}.negated"))
    high, low = (build(llm.MaxOp, x, axis=-1, name=f"{name}.end{at}") for at, x in enumerate(ends))
    span = build(llm.AddOp, high, low, name=f"{name}.span")
    widest = from_array(np.array([2 * PEAK_OF_ROTATED * limit], np.float32))
    allowed = llm.constant(build, widest, [1], name=f"{name}.limit")
    total = build(llm.AddOp, span, allowed, name=f"{name}.total")
    factor = build(llm.DivOp, allowed, total, name=name)
    mark_as_helper(*ends, high, low, span, total)
    label = y.name_hint and f"{y.name_hint}.shrunk"
    if isinstance(op, Projection) and op.bias is None:
        x = build(llm.MulOp, op.input, factor, name=f"{name}.input")
        shrunk = build(llm.LinearOp, x, op.weight, name=label, precision=DEFAULT.name)
        mark_as_helper(x, shrunk)
    else:
        shrunk = build(llm.MulOp, y, factor, name=label)
    for use in uses:
        use.operation.operands[use.index] = shrunk
    return factor
