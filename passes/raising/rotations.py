"""Finding out whether some ops are RoPE, by running them. How they spell it then doesn't matter."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.structure import Normalization, Product
from npuc.dialects.step.host import rope_table
from npuc.dialects.step.ops import RopeTableOp
from npuc.ir.arrays import Array
from npuc.ir.graphs import users
from npuc.ir.interpreter import Context, run_op
from npuc.ir.tensors import shape_of

_LINEAR = (
    *(llm.SliceOp, llm.TakeOp, llm.ConcatOp, llm.ReshapeOp, llm.TransposeOp),
    *(llm.NegOp, llm.AddOp, llm.SubOp, llm.MulOp, llm.RopeOp),
)
_DEEPEST = 24
_TRIED_POSITIONS = 64
_FARTHEST = 4095


@attrs.frozen
class Rotation:
    """Of each head: take `order`, multiply by `gains`, do `llm.rope`, and take `restored`."""

    order: Array
    gains: Array
    frequencies: Array
    restored: Array

    def applied(self, heads: Array, positions: Array) -> Array:
        cos, sin = (table[:, None] for table in rope_table(positions, self.frequencies))
        low, high = np.split(heads[..., self.order] * self.gains, 2, axis=-1)
        turned = np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
        return np.asarray(turned[..., self.restored])


@attrs.frozen
class Region:
    """The ops, in order, that make `result` a linear function of `source` at each position."""

    source: SSAValue
    positions: SSAValue
    result: SSAValue
    ops: Sequence[Operation]

    @staticmethod
    def ending_in(result: SSAValue, positions: SSAValue) -> Region | None:
        """The smallest whose source has as many channels as its result, if it reads positions."""
        linear: dict[Operation, list[SSAValue]] = {}
        _gather(result, positions, linear, _DEEPEST)
        if not any(len(operands) < len(op.operands) for op, operands in linear.items()):
            return None
        needed, ops = {result}, list[Operation]()
        for op, operands in reversed(linear.items()):
            if op.results[0] not in needed:
                return None
            needed = needed - {op.results[0]} | {*operands}
            factors = (_from_positions(x, positions) for x in op.operands if x not in operands)
            ops = [*(each for factor in factors for each in factor or ()), op, *ops]
            source = next(iter(needed))
            if len(needed) == 1 and _count(source) == _count(result):
                reads_positions = any(positions in each.operands for each in ops)
                in_order = [*dict.fromkeys(ops)]
                return Region(source, positions, result, in_order) if reads_positions else None
        return None

    @property
    def head_size(self) -> int:
        views = (op.result for op in users(self.result) if isinstance(op, llm.ReshapeOp))
        heads = (view for view in views if len(shape_of(view)) == 3)
        return max(shape_of(value)[-1] for value in (self.source, self.result, *heads))

    def run(self, heads: Array, positions: Array) -> Array:
        """On `[rows, heads, size]`."""
        values = {
            self.source: heads.reshape(-1, *shape_of(self.source)[1:]).astype(np.float32),
            self.positions: positions.astype(np.int32),
        }
        for op in self.ops:
            results = run_op(op, [values[operand] for operand in op.operands], Context())
            values.update(zip(op.results, results, strict=True))
        return values[self.result].reshape(heads.shape).astype(np.float64)

    def rotation(self) -> Rotation | str:
        """What it does, or why that is no RoPE."""
        size = self.head_size
        if size % 2:
            return f"a head has {size} elements, which is odd"
        shape = (_count(self.source) // size, size)
        tables = [op for op in self.ops if isinstance(op, llm.EmbeddingOp)]
        last = min((shape_of(op.table)[0] - 1 for op in tables), default=_FARTHEST)
        basis = np.broadcast_to(np.eye(size)[:, None], (size, *shape))
        # In each, row i is what element i of a head adds to the results.
        start, step, far = (self.run(basis, np.full(size, at))[:, 0] for at in (0, 1, last))
        targets = np.abs(start).argmax(axis=1)
        gains = start[np.arange(size), targets]
        if len(set(targets)) < size or not gains.all():
            return "at position 0, it does more than scale and reorder a head"
        step, far = (each[:, targets] / gains for each in (step, far))
        lows, highs = np.nonzero(np.triu(step, 1))
        still = np.setdiff1d(np.arange(size), [lows, highs])
        if 2 * len(lows) + len(still) != size or not len(lows):
            return "it does not turn a head's elements in pairs"
        rates, angles = (np.arctan2(x[lows, highs], x[lows, lows]) for x in (step, far))
        rates += ((angles - last * rates + np.pi) % (2 * np.pi) - np.pi) / last if tables else 0
        order = np.concatenate([lows, still[: len(still) // 2], highs, still[len(still) // 2 :]])
        frequencies = np.pad(self._as_stated(rates), (0, len(still) // 2))
        found = Rotation(order, gains[order], frequencies, np.argsort(targets[order]))
        positions = np.linspace(0, last, _TRIED_POSITIONS).astype(np.int32)
        heads = np.random.RandomState(0).uniform(-1, 1, (len(positions), *shape))
        error = np.abs(self.run(heads, positions) - found.applied(heads, positions)).max()
        # An angle in float32 is uncertain by this much, so a table of their cosines is too.
        allowed = (1e-5 + 3e-7 * last * bool(tables)) * np.abs(gains).max()
        return found if error <= allowed else "it does not turn every head steadily by position"

    def _as_stated(self, rates: Array) -> Array:
        """The frequencies of the host's tables, where these are those but for rounding."""
        tables = (op.option("frequencies") for op in self.ops if isinstance(op, RopeTableOp))
        if not (stated := np.array([each for table in tables for each in table])).size:
            return rates.astype(np.float32)
        stated = np.concatenate([stated, -stated])
        misses = np.abs((stated - rates[:, None] + np.pi) % (2 * np.pi) - np.pi)
        return np.asarray(stated[misses.argmin(axis=1)], np.float32)


def _count(value: SSAValue) -> int:
    return math.prod(shape_of(value)[1:])


def _gather(
    value: SSAValue, positions: SSAValue, linear: dict[Operation, list[SSAValue]], depth: int
) -> None:
    """Add the linear ops that lead to the value, in order, with the operands that vary."""
    if not depth or not isinstance(op := value.owner, _LINEAR) or op in linear:
        return
    operands = list(op.operands)
    if isinstance(op, llm.MulOp | llm.RopeOp):
        operands = [x for x in operands if _from_positions(x, positions) is None]
        if len(operands) != 1:
            return
    for operand in operands:
        _gather(operand, positions, linear, depth - 1)
    linear[op] = operands


def _from_positions(value: SSAValue, positions: SSAValue) -> list[Operation] | None:
    """The ops, in order, that compute it from only the positions and constants, if some do."""
    if value is positions:
        return []
    if not isinstance(op := value.owner, Operation) or isinstance(op, Product | Normalization):
        return None
    ops: list[Operation] = []
    for operand in reversed(op.operands):
        if (earlier := _from_positions(operand, positions)) is None:
            return None
        ops += earlier
    return [*ops, op]
