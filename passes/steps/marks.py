"""The attributes that say where an op runs, and why."""

from typing import Any

from xdsl.dialects.builtin import StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation

from npuc.dialects.step.ops import HostOp
from npuc.dialects.step.variants import BINARY, PART, TARGET
from npuc.ir.syntax import to_python

WHY = "why"
"""On an op, or on a function for all its ops that have none: the reason for its `target`."""


def place(op: Operation, target: str, why: str) -> None:
    op.attributes |= {TARGET: StringAttr(target), WHY: StringAttr(why)}


def reason_for(op: Operation) -> str | None:
    holders = (holder for holder in (op, op.parent_op()) if holder is not None)
    return next((str(to_python(h.attributes[WHY])) for h in holders if WHY in h.attributes), None)


def marks_of(op: Operation) -> dict[str, Any]:
    """The placement that an op hands on to those that replace it."""
    return {key: op.attributes[key] for key in (TARGET, WHY, PART, BINARY) if key in op.attributes}


def placeable_ops(function: FuncOp) -> list[Operation]:
    """Its arithmetic. Host ops stay in the step, and constants go to whatever uses them."""
    return [op for op in function.body.ops if op.operands and not isinstance(op, HostOp | ReturnOp)]
