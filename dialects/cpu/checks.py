"""What a whole CPU function must satisfy to be emitted, since its IR may have been edited."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import f32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, OpResult, SSAValue

from npuc.dialects import cpu, llm
from npuc.dialects.cpu.base import LIVE, is_dense, storage_of
from npuc.dialects.cpu.buffers import ALIGNMENT, ARENA, AT, bytes_of, lifetimes
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op
from npuc.ir.rewriting import returned
from npuc.ir.syntax import to_python
from npuc.ir.tensors import element_of, is_static, shape_of

_MOST_ERRORS = 10
_Faults = Iterator[tuple[Operation, str]]


def extents(function: FuncOp) -> set[tuple[SSAValue, int]]:
    """The extents that the function's ops read, each with the most rows that it may give."""
    readers = (op for op in function.body.ops if isinstance(op, cpu.AttentionOp | cpu.WantedRowsOp))
    return {(op.extent, shape_of(op.result)[0]) for op in readers}


def extent_of(function: FuncOp) -> tuple[SSAValue, int] | None:
    """The step's extent, if the function takes it."""
    return next((pair for pair in extents(function) if pair[0] in function.args), None)


def takes_strided(op: Operation, index: int) -> bool:
    if isinstance(op, cpu.ViewOp):
        return op.start is not None
    return isinstance(op, cpu.KernelOp) and index in op.STRIDED


def has_own_buffer(function: FuncOp, index: int) -> bool:
    """Whether a kernel writes the whole of this output, and no earlier output shares it."""
    outputs = returned(function).operands
    buffer, _ = storage_of(outputs[index])
    return (
        isinstance(buffer.owner, cpu.KernelOp)
        and bytes_of(buffer) == bytes_of(outputs[index])
        and all(storage_of(earlier)[0] is not buffer for earlier in outputs[:index])
    )


def arena_offset(value: SSAValue) -> int:
    """Where the plan puts a result, or -1 if it says nothing."""
    assert isinstance(value, OpResult)
    places = to_python(value.op.attributes.get(AT))
    is_listed = isinstance(places, list) and len(places) == len(value.op.results)
    return places[value.index] if is_listed and isinstance(places[value.index], int) else -1


def check_function(function: FuncOp) -> None:
    faults = list(_op_faults(function)) or list(_plan_faults(function))
    if faults:
        raise InputError(*(at_op(op, message) for op, message in faults[:_MOST_ERRORS]))


def _floats_of(op: cpu.KernelOp) -> list[SSAValue]:
    """The tensors to which `bind-cpu-steps` may leave another type, for a later pass to mend."""
    if op.STORED is None:
        return []
    operands = [x for index, x in enumerate(op.operands) if index not in op.STORED]
    return operands if isinstance(op, cpu.CacheEntriesOp) else [*operands, *op.results]


def _op_faults(function: FuncOp) -> _Faults:
    ports = [*function.args, *returned(function).operands]
    if not all(is_static(port) and element_of(port) != cpu.BlocksType() for port in ports):
        yield function, "a CPU function's inputs and outputs need fixed sizes and plain elements"
    extent = extent_of(function)
    if any(pair != extent and not llm.weight_of(pair[0]) for pair in extents(function)):
        yield function, "a CPU function takes one extent, for one number of rows"
    for op in function.body.ops:
        if not isinstance(op, cpu.KernelOp | cpu.ViewOp | llm.WeightOp | ReturnOp):
            yield op, f"{op.name} is not a kernel call: run lower-to-cpu"
        if any(not is_dense(v) and not takes_strided(op, i) for i, v in enumerate(op.operands)):
            yield op, f"{op.name} needs adjacent rows: run lower-to-cpu, which copies them"
        if isinstance(op, cpu.ViewOp | llm.WeightOp) and element_of(op.result) == cpu.BlocksType():
            yield op, "only cpu.quantize_rows can make blocks"
        if isinstance(op, cpu.KernelOp) and any(element_of(v) != f32 for v in _floats_of(op)):
            yield op, f"{op.name} works on f32: run dequantize-cpu before lower-to-cpu"
        if isinstance(op, cpu.RowOp) and op.live is not None:
            rows = shape_of(op.operands[op.BY_ROW[0]])[:1]
            if op.live.data not in LIVE or extent is None or rows != extent[1:]:
                yield op, 'live must be "rows" or "wanted", on an op over the rows of a step'
    if not all(has_own_buffer(function, i) for i in range(len(returned(function).operands))):
        yield returned(function), "each output needs a buffer of its own: run lower-to-cpu"


def _plan_faults(function: FuncOp) -> _Faults:
    arena = to_python(function.attributes.get(ARENA))
    if not isinstance(arena, int) or arena < 0:
        yield function, f"@{function.sym_name.data} has no {ARENA}: run plan-buffers"
        return
    alive: list[tuple[range, int]] = []
    for value, (written, last_read) in lifetimes(function).items():
        assert isinstance(value, OpResult)
        span = range(start := arena_offset(value), start + bytes_of(value))
        alive = [(other, end) for other, end in alive if end >= written]
        if start < 0 or start % ALIGNMENT or span.stop > arena:
            yield value.op, f"its result has no aligned place in {arena} bytes: run plan-buffers"
        elif any(other.start < span.stop and start < other.stop for other, _ in alive):
            yield value.op, "its result overwrites a tensor that is still needed: run plan-buffers"
        alive.append((span, last_read))
