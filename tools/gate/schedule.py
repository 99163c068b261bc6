"""Which step reads which tokens, so that each is tried at both ends of its context."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from npuc.dialects.step.program import Program
from npuc.ir.arrays import Array
from npuc.tools.diff.visits import Visit

MOST_TOKENS = 4096
"""The float model's logits for all of them are held at once, at up to a megabyte each."""
# Steps that generate are slow, so they get few tokens: decode so many, and verify twice as many.
_DECODED_LATE, _DECODED_EARLY = 16, 8
_SHORT_PROMPT, _PREFILLED_EARLY = 16, 32
_COPIED = 64


@attrs.frozen
class Reading:
    """The visits that read one text from an empty cache.

    Where a visit starts beyond the end of the one before, the cache is filled up to it with copies
    of that one's entries. So the end of a long context costs little more than that of a short one.
    """

    visits: tuple[Visit, ...]

    @property
    def tokens(self) -> int:
        """How many are computed."""
        return sum(visit.count for visit in self.visits)

    @property
    def length(self) -> int:
        return int(self.visits[-1].rows.stop)

    def sources(self) -> Array:
        """For each place in the cache, which of the computed tokens has its entry there."""
        ends = [*(visit.start for visit in self.visits[1:]), self.length]
        runs, done = [], 0
        for visit, end in zip(self.visits, ends, strict=True):
            runs.append(done + np.arange(end - visit.start) % visit.count)
            done += visit.count
        return np.concatenate(runs)


@attrs.frozen
class _Turn:
    """A step's turn on `count` tokens from `start` on, which may take several visits."""

    program: Program
    start: int
    count: int

    def visits(self) -> list[Visit]:
        end, rows = self.start + self.count, self.program.rows
        return [Visit(self.program, at, min(rows, end - at)) for at in range(self.start, end, rows)]

    def fits(self) -> bool:
        return self.start >= 0 and all(self.program.fits(v.start, v.count) for v in self.visits())


def schedule(programs: Sequence[Program], tokens: int, reach: int | None = None) -> list[Reading]:
    """Readings of at least so many tokens in all: the longest first, and short prompts last.

    With a `reach`, no entries are copied, and so no text is longer than that.
    """
    context = max(program.context for program in programs)
    limit = min(context, reach or context)
    readings: list[Reading] = []
    for turns in _late_turns(programs, limit):
        spare = limit if reach else tokens - sum(each.tokens for each in readings)
        readings.append(_reading(programs, turns, spare))
    short = [_reading(programs, turns, limit) for turns in _early_turns(programs, limit)]
    while (wanted := tokens - sum(each.tokens for each in (*readings, *short))) > 0:
        readings.append(Reading(tuple(_prefill(programs, 0, min(limit, wanted)))))
    return [*readings, *short]


def _late_turns(programs: Sequence[Program], limit: int) -> Iterator[list[_Turn]]:
    """For each text, turns laid back from the end of each step's context, the narrowest last."""
    waiting = sorted(programs, key=lambda program: (-min(program.context, limit), program.rows))
    while waiting:
        turns, later, free = list[_Turn](), [], limit
        for program in waiting:
            room = min(program.context, limit)
            count = min(program.rows, room)
            if program.kind != "prefill":
                count = min(_DECODED_LATE * min(program.rows, 2), max(1, room // 4))
            last = (count - 1) // program.rows * program.rows
            start = min(min(free, room) - count, program.past - last)
            if (start >= 0 and 4 * (start + count) > 3 * room) or not turns:
                turn = _Turn(program, start, count) if start >= 0 else _Turn(program, 0, 1)
                turns.insert(0, turn)
                free = turn.start
            else:
                later.append(program)
        yield turns
        waiting = later


def _early_turns(programs: Sequence[Program], limit: int) -> Iterator[list[_Turn]]:
    """For each text, turns that follow a short prompt, while the cache is still mostly empty."""
    turns, prompt = list[_Turn](), min(_SHORT_PROMPT, limit // 8)
    for program in sorted(programs, key=lambda program: (program.context, program.rows)):
        room = min(program.context, limit) // 2
        wanted = _DECODED_EARLY * min(program.rows, 2)
        if program.kind == "prefill":
            wanted = min(_PREFILLED_EARLY, program.rows)
        first = _Turn(program, prompt, min(wanted, room // 4))
        if not (first.count and first.fits()):
            continue
        turn = attrs.evolve(first, start=turns[-1].start + turns[-1].count) if turns else first
        if turns and not (turn.start + turn.count <= room and turn.fits()):
            yield turns
            turns, turn = [], first
        turns.append(turn)
    if turns:
        yield turns


def _reading(programs: Sequence[Program], turns: Sequence[_Turn], tokens: int) -> Reading:
    """Gaps between the turns are read as a prompt until it has so many tokens, and then copied."""
    visits, done = list[Visit](), 0
    spare = tokens - sum(turn.count for turn in turns)
    for turn in turns:
        gap = turn.start - done
        size = min(_COPIED, max(each.rows for each in programs if each.context >= turn.start))
        runs = (gap - max(spare, 0)) // size
        copied = list(_prefill(programs, start := turn.start - runs * size, start + size))
        if runs > 1 and len(copied) == 1:
            between = [*_prefill(programs, done, start), *copied]
        else:
            between = [*_prefill(programs, done, turn.start)]
        spare -= sum(visit.count for visit in between)
        visits += [*between, *turn.visits()]
        done = turn.start + turn.count
    return Reading(tuple(visits))


def _prefill(programs: Sequence[Program], start: int, stop: int) -> Iterator[Visit]:
    """Visits from one place to another, as few as can be, for as long as a step fits."""
    while start < stop:
        rooms = ((p, min(p.rows, stop - start, p.context - start)) for p in programs)
        visits = [Visit(p, start, rows) for p, rows in rooms if rows > 0 and p.fits(start, rows)]
        if not visits:
            return
        yield (visit := max(visits, key=_worth))
        start += visit.count


def _worth(visit: Visit) -> tuple[int, ...]:
    program = visit.program
    return visit.count, program.kind == "prefill", -program.rows, -program.context
