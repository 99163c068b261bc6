"""The delta rule: a row at a time for a few rows, and as matrix products for a chunk of them.

Every tensor has the heads as its height. docs/reference/state.md derives the chunked form.
"""

from __future__ import annotations

import math

import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.dialects.encodings import PerTensor
from npuc.dialects.llm.delta_rule import MOST_ROWS_IN_TURN, UNIT_EPSILON, levels_of
from npuc.dialects.qnn.elements import BOOLEAN, CannotLowerError, Element, working_type
from npuc.dialects.qnn.graph import CLAMP, DataType, Tensor
from npuc.dialects.qnn.nodes import real_values
from npuc.dialects.qnn.semantics.rounding import coarse_gain
from npuc.passes.htp.lowering.decay import Decay, retained
from npuc.passes.htp.lowering.rewriter import TILE_DEPTH, QnnRewriter, element, name_of
from npuc.targets.lowering import lowering

_BLOCK = 64  # by the estimator, 32 and 128 are both slower
# Rounded to its own scale, a memory that fades by under half a code would never fade at all.
_FADED_SCALE = 1.146


@lowering("npu", llm.DeltaOp)
def lower_delta_rule(to: QnnRewriter, op: llm.DeltaOp) -> list[Tensor]:
    rule = _Rule(to, op)
    reads, memory = rule.in_turn() if rule.rows <= MOST_ROWS_IN_TURN else rule.in_blocks()
    carried = [to.cast(memory, element(state), name_of(state)) for state in op.results[1:]]
    return [rule.normalized(reads), *carried]


class _Rule:
    def __init__(self, to: QnnRewriter, op: llm.DeltaOp) -> None:
        self.to, self.op, self.name = to, op, to.name
        self.heads, self.key_size, self.size = op.state_shape()
        self.rows = to.shape(op.value)[0]
        dtype = working_type(*(element(x).dtype for x in (*op.operands[:5], op.result)))
        self.dtype = DataType.QU16 if dtype.is_quantized else dtype
        # Lengths and products of unit vectors, with a little room for their rounding.
        self.unit = Element(
            self.dtype, PerTensor(1 / 32000, -32768) if dtype.is_quantized else None
        )
        self.values, self.writes, self.reads = map(self._inner, ("values", "writes", "reads"))
        self.query, self.key = self._unit_vectors(op.query), self._unit_vectors(op.key)
        value = self._by_head(op.value)
        steps = self._constant("per_level", 1 / levels_of(op))
        self.value = self._times(value, steps, "values", self.values)
        strength, pace = (self._by_token(x) for x in (op.strength, op.pace))
        probabilities = Element(self.dtype).probabilities()
        self.strength = to.compute("Sigmoid", [strength], f"{self.name}.strength", probabilities)
        rates = to.reshape(to.stored_as(to.whole(op.log_rates), self.dtype), (1, 1, self.heads, 1))
        self.decay = Decay.of(to, pace, rates, f"{self.name}.decay")
        self.past = self._past()

    def _inner(self, name: str) -> Element:
        if not self.dtype.is_quantized:
            return Element(self.dtype)
        if name not in self.op.attributes:
            raise CannotLowerError(
                f"it is quantized, but has no type for its {name}", "run `quantize`"
            )
        return Element(DataType.QU16, getattr(self.op, name).encoding).symmetric()

    def _past(self) -> Tensor:
        to, dims = self.to, self._dims(self.key_size, self.size)
        if not isinstance(self.op, llm.CarriedDeltaRuleOp):
            return to.array("no_memory", np.zeros(dims), self._inner("memory"))
        past = to.reshape(to.whole(self.op.past), dims)
        return past if past.dtype == self.dtype else to.cast(past, self._inner("memory"))

    def _dims(self, *matrix: int) -> tuple[int, ...]:
        return (1, self.heads, *matrix)

    def _constant(self, label: str, by_head: np.ndarray) -> Tensor:
        stored = Element(self.dtype).spanning(0, float(by_head.max()))
        return self.to.array(f"{self.name}.{label}", by_head.reshape(self._dims(1, 1)), stored)

    def _by_head(self, value: SSAValue) -> Tensor:
        to, (rows, count, size), name = self.to, self.to.shape(value), name_of(value)
        x = to.stored_as(to.reshape(to.whole(value), (*to.image(rows), count * size)), self.dtype)
        if rows == 1 and count == self.heads:
            return to.reshape(x, self._dims(1, size))
        heads = [
            to.piece(x, 3, at * count // self.heads, count, f"{name}.h") for at in range(self.heads)
        ]
        return to.reshape(to.concat(heads, 0, f"{name}.batch"), self._dims(rows, size))

    def _by_token(self, value: SSAValue) -> Tensor:
        """`[1, 1, heads, rows]`."""
        x = self.to.stored_as(self.to.shaped(value, 4), self.dtype)
        return self.to.transpose(x, [0, 1, 3, 2], f"{name_of(value)}.by_head")

    def _unit_vectors(self, value: SSAValue) -> Tensor:
        to, x, root = self.to, self._by_head(value), math.sqrt(self.key_size)
        operands, name = [x, to.ones(self.key_size, self.dtype)], f"{name_of(value)}.normal"
        epsilon = UNIT_EPSILON / self.key_size
        y = to.compute("RmsNorm", operands, name, self.unit.scaled(root), epsilon=epsilon, axes=[3])
        return self._times(y, to.number("scale", 1 / root, self.dtype), "unit", self.unit)

    def _times(self, left: Tensor, right: Tensor, label: str, result: Element) -> Tensor:
        return self.to.binary("Multiply", left, right, f"{self.name}.{label}", result)

    def _product(
        self, left: Tensor, right: Tensor, label: str, result: Element, **flips: bool
    ) -> Tensor:
        to, name = self.to, f"{self.name}.{label}"
        if to.choices.wide_products or right.dtype != DataType.QU16:
            return to.compute("MatMul", [left, right], name, result, **flips)
        whole = Element.of(right)
        high = to.cast(right, whole.stored_as(DataType.QU8), f"{name}.high")
        step = Element.of(high).affine.scale
        rounded = to.cast(high, Element.of(high).stored_as(DataType.QU16))
        rest = to.binary("Subtract", right, rounded, f"{name}.rest", whole.spanning(-step, step))

        def part(byte: Tensor) -> Tensor:
            # These chips also keep few bits of a gain, and its rounding would shift the result.
            gain = math.prod(Element.of(x).affine.scale for x in (left, byte)) / result.affine.scale
            exact = result.scaled(gain / float(coarse_gain(np.array(gain))))
            return to.compute("MatMul", [left, byte], f"{name}.part", exact, **flips)

        parts = part(high), part(to.stored_as(rest, DataType.QU8))
        return to.binary("Add", parts[0], parts[1], name, result)

    def _select(self, where: Tensor, chosen: Tensor, other: Tensor, label: str) -> Tensor:
        operands = [where, chosen, other]
        return self.to.compute(
            "ElementWiseSelect", operands, f"{self.name}.{label}", Element.of(chosen)
        )

    def _zero(self, like: Tensor) -> Tensor:
        return self.to.array("zero", np.zeros(1), Element.of(like))

    def _column(self, by_token: Tensor, rows: range) -> Tensor:
        x = self.to.slice(by_token, 3, rows.start, rows.stop, f"{by_token.name}.r{rows.start}")
        return self.to.reshape(x, self._dims(len(rows), 1))

    def _rows(self, x: Tensor, rows: range) -> Tensor:
        return self.to.slice(x, 2, rows.start, rows.stop, f"{x.name}.r{rows.start}")

    def _is_kept(self) -> Tensor:
        """`[1, 1, 1, rows]`."""
        to, numbers = self.to, np.arange(self.rows).reshape(1, 1, 1, -1)
        rows = to.array("row_numbers", numbers, Element(DataType.I32))
        if isinstance(self.op, llm.CarriedDeltaRuleOp):
            return to.binary("Less", rows, to.whole(self.op.kept), "is_kept", BOOLEAN)
        return to.array("is_kept", numbers >= 0, BOOLEAN)

    def _recalled(self, memory: Tensor, rows: range) -> list[Tensor]:
        """What these rows' keys find in the memory, and what their queries do."""
        to, name = self.to, f"{self.name}.recalled"
        probes = [self._rows(x, rows) for x in (self.key, self.query)]
        both = self._product(to.concat(probes, 2, f"{name}.probes"), memory, "recalled", self.reads)
        return [to.piece(both, 2, at, 2, f"{name}.p{at}") for at in (0, 1)]

    def _corrections(self, recalled: Tensor, retention: Tensor, rows: range) -> Tensor:
        faded = self._times(recalled, retention, "expected", self.reads)
        value = self._rows(self.value, rows)
        error = self.to.binary("Subtract", value, faded, f"{self.name}.error", self.values)
        return self._times(error, self._column(self.strength, rows), "correction", self.writes)

    def _read(self, recalled: Tensor, retention: Tensor, fresh: Tensor) -> Tensor:
        faded = self._times(recalled, retention, "old_reads", self.reads)
        return self.to.binary("Add", faded, fresh, f"{self.name}.reads", self.reads)

    def _updated(self, memory: Tensor, retention: Tensor, update: Tensor) -> Tensor:
        faded = self._times(memory, retention, "faded", Element.of(memory).scaled(_FADED_SCALE))
        return self.to.binary("Add", faded, update, f"{self.name}.memory", Element.of(memory))

    def in_turn(self) -> tuple[Tensor, Tensor]:
        """A row gets the same codes as it would in a step of its own, so drafts change nothing."""
        to, name = self.to, self.name
        retentions = self.decay.retention(to, f"{name}.retention")
        terms = self._times(self.query, self.key, "likeness.terms", self.unit)
        likeness = to.compute("ReduceSum", [terms], f"{name}.likeness", axes=[3], keep_dims=True)
        memory, carried, reads, is_kept = self.past, self.past, [], self._is_kept()
        for row in (range(at, at + 1) for at in range(self.rows)):
            retention = self._column(retentions, row)
            by_key, by_query = self._recalled(memory, row)
            written = self._corrections(by_key, retention, row)
            fresh = self._times(written, self._rows(likeness, row), "new_reads", self.reads)
            reads.append(self._read(by_query, retention, fresh))
            key = to.reshape(self._rows(self.key, row), self._dims(self.key_size, 1))
            update = self._times(key, written, "update", Element.of(memory))
            memory = self._updated(memory, retention, update)
            takes = to.slice(is_kept, 3, row.start, row.stop, "is_kept.row")
            carried = self._select(takes, memory, carried, "carried") if row.start else memory
        return to.concat(reads, 2, f"{name}.all_reads"), carried

    def in_blocks(self) -> tuple[Tensor, Tensor]:
        to, name = self.to, self.name
        blocks = [range(at, min(at + _BLOCK, self.rows)) for at in range(0, self.rows, _BLOCK)]
        memory, writes, reads = self.past, list[Tensor](), []
        for block in blocks:
            if writes:
                memory = self._after(memory, range(block.start - _BLOCK, block.start), writes[-1])
            written, read = self._block(memory, block)
            writes.append(written)
            reads.append(read)
        written = to.concat(writes, 2, f"{name}.all_writes")
        carried = self._after(self.past, range(self.rows), written, self._is_kept())
        return to.concat(reads, 2, f"{name}.all_reads"), carried

    def _sums(self, x: Tensor, terms: np.ndarray, label: str) -> Tensor:
        """Column j of the result adds up the elements of x's last axis that `terms[:, j]` picks."""
        stored = Element(DataType.QS8, PerTensor(1 / 64)) if x.encoding else Element.of(x)
        weight = self.to.array("terms", terms[None, None].astype(np.float32), stored)
        return self.to.convolve([x, weight], f"{self.name}.{label}{CLAMP}", Element.of(x))

    def _block(self, memory: Tensor, rows: range) -> tuple[Tensor, Tensor]:
        """What each of these rows writes, and what it reads."""
        to, name, count = self.to, self.name, len(rows)
        decay = to.slice(self.decay.coarse, 3, rows.start, rows.stop, f"{name}.decays")
        causal = np.tri(count)
        so_far = retained(to, self._sums(decay, causal.T, "so_far"), f"{name}.retention")
        retention = self._column(so_far, range(count))
        # Decay from row j to row i is summed anew for each pair: a difference would lose its bits.
        ones = to.array("causal", causal[None, None], Element(self.dtype).spanning(0, 1))
        seen = self._times(ones, to.reshape(decay, self._dims(1, count)), "seen", Element.of(decay))
        between = retained(to, self._sums(seen, np.tri(count, k=-1), "spans"), f"{name}.between")

        key, query = self._rows(self.key, rows), self._rows(self.query, rows)
        probes = to.concat([key, query], 2, f"{name}.recalled.probes")
        likeness = self._product(probes, key, "likeness", self.unit, transpose_in1=True)
        overlap, attention = (
            self._times(
                to.piece(likeness, 2, at, 2, f"{name}.likeness.p{at}"), between, label, self.unit
            )
            for at, label in enumerate(("overlap", "attention"))
        )
        attention = self._times(attention, ones, "causal", self.unit)
        by_key, by_query = self._recalled(memory, rows)
        corrections = self._corrections(by_key, retention, rows)
        written = self._product(self._inverse(overlap, rows), corrections, "writes", self.writes)
        fresh = self._product(attention, written, "new_reads", self.reads)
        return written, self._read(by_query, retention, fresh)

    def _inverse(self, overlap: Tensor, rows: range) -> Tensor:
        """(I + A)⁻¹, where A is the overlap below the diagonal times each row's strength.

        It is built up from diagonal blocks, which double in size each time. No entry that is kept
        ever passes 1, whereas the powers of A grow without bound when keys repeat.
        """
        to, numbers = self.to, np.arange(len(rows))
        unit = Element(self.dtype).spanning(-1, 0)
        against = to.compute("ElementWiseNeg", [self.strength], f"{self.name}.against", unit)
        links = self._times(overlap, self._column(against, rows), "links", self.unit)
        inverse = to.array("identity", np.eye(len(rows))[None, None], self.unit)
        for level in range(max(1, (len(rows) - 1).bit_length())):
            i, j = numbers[:, None] >> level, numbers >> level
            is_new = to.array("joins", ((i == j + 1) & (i % 2 == 1))[None, None], BOOLEAN)
            joined = links
            if level:
                joined = self._product(links, inverse, "half_joined", self.unit)
                joined = self._product(inverse, joined, "joined", self.unit)
            inverse = self._select(is_new, joined, inverse, "inverse")
        return inverse

    def _after(
        self, memory: Tensor, rows: range, written: Tensor, is_kept: Tensor | None = None
    ) -> Tensor:
        """The memory once it has taken in these rows, or those of them that are kept."""
        to, name, count = self.to, self.name, len(rows)

        def only_kept(x: Tensor) -> Tensor:
            return self._select(is_kept, x, self._zero(x), "kept") if is_kept else x

        decay = self.decay.each(
            lambda x: only_kept(to.slice(x, 3, rows.start, rows.stop, f"{name}.decays"))
        )
        whole = decay.each(lambda x: self._sums(x, np.ones((count, 1)), "whole_decay"))
        retention = self._column(whole.retention(to, f"{name}.whole_retention"), range(1))
        later = self._sums(decay.coarse, np.tri(count, k=-1), "later")
        weights = self._column(only_kept(retained(to, later, f"{name}.weights")), range(count))
        keys = self._times(self._rows(self.key, rows), weights, "faded_keys", self.unit)
        update = self._product(keys, written, "update", Element.of(memory), transpose_in0=True)
        return self._updated(memory, retention, update)

    def normalized(self, reads: Tensor) -> Tensor:
        """Epsilon differs with a head's level, so it joins the norm as a few more channels."""
        to, name, op = self.to, self.name, self.op
        if (gain := to.whole(op.gain)).data is None:
            raise CannotLowerError("its gain is not a constant")
        width = self.size + TILE_DEPTH
        floors = math.sqrt(
            op.option("epsilon") * self.key_size * self.size / TILE_DEPTH
        ) / levels_of(op)
        padding = np.broadcast_to(
            floors.reshape(self._dims(1, 1)), self._dims(self.rows, TILE_DEPTH)
        )
        stored = (
            self.reads.covering(self.reads.spanning(0, floors.max())).symmetric()
            if floors.max() > self.reads.range[1]
            else self.reads
        )
        x = to.concat(
            [to.cast(reads, stored), to.array(f"{name}.floors", padding, stored)],
            3,
            f"{name}.floored",
        )
        gains = np.pad(real_values(gain), (0, TILE_DEPTH)) * math.sqrt(self.size / width)
        gamma = to.array(f"{gain.name}.padded", gains, stored.spanning(gains.min(), gains.max()))
        result, epsilon = element(op.result).stored_as(self.dtype), float(floors.min()) ** 2 * 1e-4
        y = to.compute("RmsNorm", [x, gamma], f"{name}.normal", result, epsilon=epsilon, axes=[3])
        y = to.slice(y, 3, 0, self.size, f"{name}.heads")
        if self.rows == 1:
            return y
        y = to.reshape(y, (self.heads, *to.image(self.rows)[1:], self.size))
        return to.concat(
            [to.piece(y, 0, at, self.heads, f"{name}.h{at}") for at in range(self.heads)], 3, name
        )
