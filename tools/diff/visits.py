"""Running chosen steps of a bundle on a text, each on the cache that the others filled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from npuc.dialects.model.ports import Text
from npuc.dialects.step.host import Rows
from npuc.dialects.step.program import Program
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.planning import cheapest, plan_prefill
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


def as_prompt(programs: Sequence[Program], text: Text) -> list[Visit]:
    """The steps that a run takes for a prompt. Rows that see one another get one of their own."""
    visits, done = [], 0
    ahead = text.place("ahead")
    while done < len(ahead):
        count = int(np.argmax(np.append(ahead[done:], 1) > 0) or ahead[done] + 1)
        plan = plan_prefill(programs, done, count)
        if ahead[done]:
            if not (whole := cheapest(programs, done, count)):
                raise InputError(f"no step takes an image's {count} tokens after {done} others")
            plan = [(whole, count)]
        for program, rows in plan:
            visits.append(Visit(program, done, rows))
            done += rows
    return visits


def run_visits(
    stepper: Stepper, visits: Sequence[Visit], text: Text
) -> Iterator[tuple[Visit, Array]]:
    """Each visit with its logits, from an empty cache.

    A gap before a visit is filled with copies of the entries of the one before it. The text has
    a token for each place in the cache.
    """
    last = 0
    stepper.start(len(text.tokens))
    for visit in progress.track(visits, lambda visit: visit.cost):
        for _ in range(stepper.cached, visit.start, last or 1):
            stepper.commit(range(last))
        own = text.run(visit.rows)
        rows = Rows.in_line(own.tokens, visit.start, range(visit.count))
        lists = rows.tokens, own.positions().tolist(), rows.parents, rows.wanted
        logits = stepper.step(*lists, visit.program, *[own] * bool(own.added))
        stepper.commit(range(last := visit.count))
        yield visit, logits
