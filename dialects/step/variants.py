"""What the attributes of functions and ops say about steps, graphs and placement."""

from __future__ import annotations

from collections.abc import Collection
from typing import get_args

import attrs
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from npuc.dialects.step import ops as step
from npuc.dialects.step.program import Kind
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.tensors import size_in_bytes

VARIANT = "step.variant"
TARGET = "target"
"""On an op or a function: "npu", which is the default, or "cpu"."""
PART = "part"
"""On an op: a number. Ops of different parts go to different graphs."""
BINARY = "binary"
"""On an op or a graph: the number of the context binary that holds it, from 0."""
IO_NAME = "io.name"
"""On a graph's arguments and results: their outside names."""


@attrs.frozen
class Variant:
    """One static shape of a step: `rows` tokens at a time, within `context` tokens."""

    kind: Kind = attrs.field(validator=attrs.validators.in_(get_args(Kind)))
    rows: int = attrs.field(validator=[attrs.validators.instance_of(int), attrs.validators.gt(0)])
    context: int = attrs.field(validator=attrs.validators.instance_of(int))

    def mark(self, function: FuncOp) -> None:
        function.attributes[VARIANT] = to_attribute(attrs.asdict(self))


def variant_of(function: FuncOp) -> Variant | None:
    if VARIANT not in function.attributes:
        return None
    try:
        return Variant(**to_python(function.attributes[VARIANT]))
    except (TypeError, ValueError):
        example = '{kind = "prefill", rows = 128, context = 1024}'
        raise InputError(
            Diagnostic(
                f"the {VARIANT} of @{function.sym_name.data} is malformed",
                place=source_of(function),
                help=(f"write it like {example}; the kinds are {', '.join(get_args(Kind))}",),
            )
        ) from None


def target_of(op: Operation) -> str:
    """Where the op runs: its own `target`, or else its function's."""
    for holder in (op, op.parent_op()):
        if holder is not None and TARGET in holder.attributes:
            return str(to_python(holder.attributes[TARGET]))
    return "npu"


def is_step(function: FuncOp) -> bool:
    """Whether the host runs it. Any other function is a graph."""
    return VARIANT in function.attributes or any(
        isinstance(op, step.HostOp) for op in function.body.ops
    )


def graphs(module: ModuleOp, target: str | None = None) -> list[FuncOp]:
    """The functions that a device runs."""
    return [f for f in functions(module) if not is_step(f) and target in (None, target_of(f))]


def caches(module: ModuleOp) -> list[step.CacheOp]:
    return [op for op in module.ops if isinstance(op, step.CacheOp)]


def sequence_accesses(function: FuncOp) -> list[step.CacheAccessOp]:
    """Its reads and writes of the caches that grow with each step."""
    accesses = (op for op in function.body.ops if isinstance(op, step.CacheAccessOp))
    return [op for op in accesses if op.buffer.describe().lifetime == "sequence"]


def most_past(function: FuncOp) -> int:
    """The most cached tokens that a specialized step can follow."""
    variant, limits = variant_of(function), dict[str, int]()
    for op in sequence_accesses(function):
        if isinstance(op, step.CacheWriteOp) and op.buffer.option("holds") != "hidden":
            limits.setdefault(op.symbol, 0)
        elif isinstance(op, step.CacheReadOp):
            buffer, tokens = op.buffer.describe(), op.tokens_in(op.result)
            is_enough = buffer.forgets and tokens == buffer.entries
            limits[op.symbol] = variant.context - 1 if variant and is_enough else tokens
    return min(limits.values(), default=0)


def io_names(function: FuncOp) -> tuple[list[str], list[str]]:
    """A graph's outside names for its inputs and outputs. Unassigned ones are numbered."""

    def names(assigned: ArrayAttr[DictionaryAttr] | None, count: int, stem: str) -> list[str]:
        found = [entry.data.get(IO_NAME) for entry in assigned] if assigned else [None] * count
        return [
            name.data if isinstance(name, StringAttr) else f"{stem}_{index}"
            for index, name in enumerate(found)
        ]

    signature = function.function_type
    return (
        names(function.arg_attrs, len(signature.inputs), "input"),
        names(function.res_attrs, len(signature.outputs), "output"),
    )


def has_another_role(value: SSAValue, outputs: Collection[SSAValue]) -> bool:
    """Whether it is an input, a constant or already an output, and so can't be made an output."""
    return not isinstance(value, OpResult) or not value.op.operands or value in outputs


def constant_bytes(graph: FuncOp) -> int:
    return sum(size_in_bytes(r) for op in graph.body.ops if not op.operands for r in op.results)
