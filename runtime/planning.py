"""Choosing among a bundle's steps: the cheapest that fit."""

import math
from collections.abc import Iterator, Sequence

from npuc.dialects.step.program import Program
from npuc.ir.diagnostics import InputError

# A prompt stays on the target that has the prefill steps, unless none of those fits.
_OFF_TARGET = 1e9


def cheapest(programs: Sequence[Program], cached: int, rows: int) -> Program | None:
    """The step for `rows` tokens of generation, on the target that decodes."""
    targets = {program.target for program in programs if program.kind != "prefill"}
    fitting = (p for p in programs if p.fits(cached, rows) and (not targets or p.target in targets))
    return min(fitting, key=lambda step: (step.cost(rows), step.rows, step.context), default=None)


def plan_prefill(programs: Sequence[Program], cached: int, count: int) -> list[tuple[Program, int]]:
    """The steps that append `count` tokens at the least cost, each with its number of tokens."""
    end = cached + count
    targets = {program.target for program in programs if program.kind == "prefill"}
    limits = {program.past for program in programs}

    def moves(start: int) -> Iterator[tuple[Program, int]]:
        for program in programs:
            most = min(program.rows, end - start, program.context - start)
            if most > 0 and start <= program.past:
                yield program, most
                # Stopping short can pay, if that is the last place where a wide step still fits.
                yield from ((program, at - start) for at in limits if start < at < start + most)

    cost_from = {end: 0.0}
    move_from: dict[int, tuple[Program, int]] = {}
    for start in reversed(range(cached, end)):
        cost_from[start] = math.inf
        for program, rows in moves(start):
            penalty = 0 if not targets or program.target in targets else _OFF_TARGET
            cost = program.cost(rows) + penalty + cost_from[start + rows]
            if cost < cost_from[start]:
                cost_from[start], move_from[start] = cost, (program, rows)
    if cost_from[cached] == math.inf:
        raise InputError(f"no sequence of the bundle's steps reaches token {end}")
    plan = []
    while cached < end:
        plan.append(move_from[cached])
        cached += plan[-1][1]
    return plan
