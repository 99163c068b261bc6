"""Asking libnpuc's planner which of a bundle's steps a run would take."""

from collections.abc import Sequence
from ctypes import byref, c_double, c_int
from typing import Any, get_args

from npuc.dialects.step.program import Kind, Program
from npuc.ir.diagnostics import InputError
from npuc.runtime.binding import Outline, last_error, native


def cheapest(programs: Sequence[Program], cached: int, rows: int) -> Program | None:
    """The step for `rows` tokens of generation, on the target that decodes."""
    step = c_int()
    _ask("npuc_host_cheapest", programs, cached, rows, byref(step))
    return programs[step.value] if step.value >= 0 else None


def plan_prefill(programs: Sequence[Program], cached: int, count: int) -> list[tuple[Program, int]]:
    """The steps that append `count` tokens at the least cost, each with its number of tokens."""
    moves = (c_int * 2 * count)()
    if count:
        _ask("npuc_host_plan", programs, cached, count, moves)
    return [(programs[step], rows) for step, rows in moves if rows]


def _ask(name: str, programs: Sequence[Program], *arguments: Any) -> None:
    outlines = (Outline * len(programs))(*map(_outline, programs))
    if getattr(native(), name)(outlines, len(programs), *arguments):
        raise InputError(last_error())


def _outline(step: Program) -> Outline:
    costs = (c_double * step.rows)(*map(step.cost, range(1, step.rows + 1)))
    kind, on_npu = get_args(Kind).index(step.kind), step.target == "npu"
    return Outline(kind, step.rows, step.past, step.context, on_npu, len(costs), costs)
