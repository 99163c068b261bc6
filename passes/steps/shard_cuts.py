"""Choosing where to cut a function, so that its shards are few and even."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import attrs
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, SSAValue

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import PerTensor
from npuc.dialects.interfaces.structure import SplitsByOutput
from npuc.dialects.llm.mixtures import mixtures_in
from npuc.dialects.step.ops import HostOp
from npuc.dialects.step.variants import target_of
from npuc.ir.diagnostics import InputError
from npuc.ir.graphs import producers
from npuc.ir.locations import at_op
from npuc.ir.remarks import remark
from npuc.ir.rewriting import Build, erase_unused, replace
from npuc.ir.sizes import size_text
from npuc.ir.tensors import element_of, shape_of
from npuc.ir.weights import Weight
from npuc.passes.steps.shard_sizes import Size

MOST_SHARDS = 128
_TILE = 32
_RAISE_IT = "raise --max-shard-size"
SizeOf: TypeAlias = Callable[[llm.WeightOp], Size]


@attrs.frozen
class Run:
    """Consecutive ops, and the size of their weights."""

    ops: tuple[Operation, ...]
    size: Size

    @staticmethod
    def joined(runs: Sequence[Run]) -> Run:
        return Run(tuple(op for run in runs for op in run.ops), sum((r.size for r in runs), Size()))


def cut(function: FuncOp, limit: Size, size_of: SizeOf) -> list[Run]:
    """The fewest shards within `limit`, with the largest as small as it can be.

    Cuts fall where one wide tensor alone is live, which in a decoder is the residual stream, unless
    what lies between two such places is itself too large. An op that is too large is split first.
    """

    def alone(op: Operation) -> Run:
        weights = (each for each in set(producers(op)) if isinstance(each, llm.WeightOp))
        return Run((op,), sum(map(size_of, weights), Size()) if target_of(op) == "npu" else Size())

    whole = Run.joined([alone(op) for op in _arithmetic(function)]).size
    if whole.share_of(limit) > MOST_SHARDS:
        amounts = f"{size_text(whole.packed)} of weights in shards of {size_text(limit.packed)}"
        raise InputError(f"{amounts} would make more than {MOST_SHARDS} shards", help=_RAISE_IT)
    for op in _arithmetic(function):
        if (share := alone(op).size.share_of(limit)) > 1:
            _split(op, share)
    erase_unused(function)
    units: list[Run] = []
    for block in _between_narrow_places(_arithmetic(function)):
        runs = [alone(op) for op in block]
        units += (
            [joined] if (joined := Run.joined(runs)).size.share_of(limit) <= 1 else _by_weight(runs)
        )
    for unit in units:
        if unit.size.share_of(limit) > 1:
            message = f"its weights, {size_text(unit.size.packed)}, cannot be cut to fit a shard"
            raise InputError(attrs.evolve(at_op(unit.ops[0], message), help=(_RAISE_IT,)))
    return _balanced(units, limit)


def _arithmetic(function: FuncOp) -> list[Operation]:
    return [op for op in function.body.ops if not isinstance(op, HostOp | llm.WeightOp | ReturnOp)]


def _between_narrow_places(ops: list[Operation]) -> Iterator[list[Operation]]:
    last_user = {operand: op for op in ops for operand in op.operands}
    live: set[SSAValue] = set()
    block: list[Operation] = []
    for op in ops:
        block.append(op)
        live -= {operand for operand in op.operands if last_user[operand] is op}
        live |= {result for result in op.results if result in last_user}
        if sum(shape_of(value)[-1:] != (1,) for value in live) <= 1:
            yield block
            block = []
    if block:
        yield block


def _by_weight(runs: list[Run]) -> list[Run]:
    """Each op that has weights, with those that follow it and have none. Experts stay together."""
    within = {op for each in mixtures_in(run.ops[0] for run in runs) for op in each.ops[1:]}
    weighty = (at for at, run in enumerate(runs) if run.size.handed and run.ops[0] not in within)
    starts = sorted({0, len(runs), *weighty})
    return [Run.joined(runs[start:stop]) for start, stop in pairwise(starts)]


def _balanced(units: list[Run], limit: Size) -> list[Run]:
    def packed(fullness: float) -> list[list[Run]]:
        shards: list[list[Run]] = []
        size = Size()
        for unit in units:
            size += unit.size
            if not shards or (
                size != unit.size and unit.size.handed and size.share_of(limit) > fullness
            ):
                shards.append([])
                size = unit.size
            shards[-1].append(unit)
        return shards

    fewest = len(packed(1.0))
    low, high = max((unit.size.share_of(limit) for unit in units), default=0.0), 1.0
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (low, middle) if len(packed(middle)) <= fewest else (middle, high)
    return [Run.joined(shard) for shard in packed(high)]


def _split(op: Operation, share: float) -> None:
    """An embedding or a projection becomes several, each for a run of its outputs. It is exact."""
    if not isinstance(op, SplitsByOutput):
        return
    axes = op.output_axes()
    if not all(isinstance(op.operands[index].owner, llm.WeightOp) for index in axes):
        return
    outputs = shape_of(op.result)[-1]
    most = int(outputs / share)
    tile = _TILE if most >= _TILE else 1
    if most == 0:
        return
    count = math.ceil(outputs / (most // tile * tile))
    width = math.ceil(outputs / count / tile) * tile
    build, pieces = Build.before(op), []
    for number, start in enumerate(range(0, outputs, width)):
        operands = [
            _slice(build, value, axes[index], start, min(start + width, outputs), number)
            if index in axes
            else value
            for index, value in enumerate(op.operands)
        ]
        name, element = _piece_name(op.result, number), element_of(op.result)
        pieces.append(build(type(op), *operands, element=element, name=name, **op.attributes))
    remark(op, f"split in {len(pieces)}, to fit the shards")
    replace(op, build(llm.ConcatOp, *pieces, axis=-1))


def _piece_name(value: SSAValue, number: int) -> str | None:
    return value.name_hint and f"{value.name_hint}.part{number}"


def _slice(
    build: Build, value: SSAValue, axis: int, start: int, stop: int, number: int
) -> SSAValue:
    weight, shape = llm.weight_of(value), list(shape_of(value))
    assert weight is not None
    shape[axis] = stop - start
    element = _sliced_element(element_of(value), axis, start, stop)
    return llm.constant(
        build, weight.slice(axis, start, stop), shape, element, _piece_name(value, number)
    )


def _sliced_element(element: Attribute, axis: int, start: int, stop: int) -> Attribute:
    if not isinstance(element, qdq.QuantizedType):
        return element
    encoding = element.encoding
    if isinstance(encoding, PerTensor) or encoding.axis != axis:
        return element
    fields = attrs.asdict(encoding, recurse=False)
    fields |= {k: v.slice(0, start, stop) for k, v in fields.items() if isinstance(v, Weight)}
    return qdq.QuantizedType.of(element.storage_name, type(encoding)(**fields))
