"""Running chosen steps of a bundle on a text, each on the cache that the others filled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from npuc.dialects.step.host import Rows
from npuc.dialects.step.program import Program
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.runtime.planning import plan_prefill
from npuc.runtime.stepper import Stepper

_FIXED_COST = 12


@attrs.frozen(eq=False)
class Visit:
    """One run of a step, on `count` tokens from `start` on."""

    program: Program
    start: int
    count: int

    @property
    def cost(self) -> int:
        """Roughly, in tokens of a long prompt."""
        return self.count + _FIXED_COST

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


def run_visits(
    stepper: Stepper, visits: Sequence[Visit], tokens: Sequence[int], positions: Sequence[int] = ()
) -> Iterator[tuple[Visit, Array]]:
    """Each visit with its logits, from an empty cache.

    A gap before a visit is filled with copies of the entries of the one before it. `tokens` has
    one for each place in the cache, and so do `positions`, which by default are those places.
    """
    last = 0
    stepper.start(len(tokens))
    for visit in progress.track(visits, lambda visit: visit.cost):
        for _ in range(stepper.cached, visit.start, last or 1):
            stepper.commit(range(last))
        rows = Rows.in_line(tokens[visit.rows], visit.start, range(visit.count))
        own = positions[visit.rows] or rows.positions
        logits = stepper.step(rows.tokens, own, rows.parents, rows.wanted, visit.program)
        stepper.commit(range(last := visit.count))
        yield visit, logits
