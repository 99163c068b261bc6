"""Sharing a text out among a bundle's steps, so that each runs on a cache that others filled."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import attrs

from npuc.dialects.step.host import Rows
from npuc.dialects.step.program import Program
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.runtime.planning import plan_prefill
from npuc.runtime.stepper import Stepper

_TOKENS_DECODED = 8


@attrs.frozen(eq=False)
class Visit:
    """One run of a step, on `count` tokens from `start` on."""

    program: Program
    start: int
    count: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.count)


def as_prompt(programs: Sequence[Program], count: int) -> list[Visit]:
    """The steps that a run takes for a prompt."""
    visits, done = [], 0
    for program, rows in plan_prefill(programs, 0, count):
        visits.append(Visit(program, done, rows))
        done += rows
    return visits


def in_turn(programs: Sequence[Program], count: int, seen: Collection[str] = ()) -> list[Visit]:
    """A prefill step, then the decode and verify steps, then the prefill steps again, and so on.

    The first is one that is not among those `seen`, and has the least room for cached tokens.
    """
    prefills = sorted((p for p in programs if p.kind == "prefill"), key=lambda p: p.past)
    others = [program for program in programs if program.kind != "prefill"]
    first = min(prefills or others, key=lambda program: program.name in seen)
    again = [p for p in prefills if p.past and (p is not first or len(prefills) == 1)]
    decoded = max(1, min(_TOKENS_DECODED, count // 4 // max(1, len(others))))
    left = count - sum(decoded if p.rows == 1 else min(p.rows, 2 * decoded) for p in others)
    share = max(1, -(-left // (1 + len(again))))
    visits: list[Visit] = []

    def visit(program: Program, done: int) -> int:
        wanted = share if program.kind == "prefill" else decoded * min(program.rows, 2)
        for _ in range(wanted if program.rows == 1 else 1):
            rows = min(wanted, program.rows, count - done, program.context - done)
            if rows > 0 and program.fits(done, rows):
                visits.append(Visit(program, done, rows))
                done += rows
        return done

    done = visit(first, 0)
    for turns in ([*others, *again], *[[*prefills[::-1], *others]] * count):
        for program in turns:
            done = visit(program, done)
    return visits


def run_visits(
    stepper: Stepper, visits: Sequence[Visit], tokens: Sequence[int]
) -> Iterator[tuple[Visit, Array]]:
    """Each visit with its logits, from an empty cache."""
    stepper.start(len(tokens))
    for visit in progress.track(visits):
        rows = Rows.in_line(tokens[visit.rows], visit.start, range(visit.count))
        logits = stepper.step(rows.tokens, rows.positions, rows.parents, rows.wanted, visit.program)
        stepper.commit(range(visit.count))
        yield visit, logits
