"""The KL of each token that the gate has scored, and the verdict on each part of the bundle."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from npuc.ir.arrays import Array
from npuc.tools.diff.visits import Visit
from npuc.tools.gate.floats import Text
from npuc.tools.gate.schedule import Reading

_STRETCHES = 4
_SURE = 2.0


@attrs.frozen(eq=False)
class Trial:
    """How some of one visit's tokens scored. `rows` are theirs in the text."""

    reading: Reading
    text: Text
    visit: Visit
    rows: Array
    positions: Array
    kl: Array
    same_top: Array

    def only(self, chosen: Array) -> Trial:
        arrays = (self.rows, self.positions, self.kl, self.same_top)
        return Trial(self.reading, self.text, self.visit, *(each[chosen] for each in arrays))


@attrs.frozen(eq=False)
class Part:
    """Tokens that are judged together, such as one step's in one quarter of its context."""

    trials: list[Trial]

    def _all(self, field: str) -> Array:
        return np.concatenate([getattr(trial, field) for trial in self.trials])

    @property
    def tokens(self) -> int:
        return sum(len(trial.kl) for trial in self.trials)

    @property
    def kl(self) -> float:
        return float(self._all("kl").mean())

    @property
    def top1(self) -> float:
        return float(self._all("same_top").mean())

    @property
    def span(self) -> tuple[int, int]:
        """Its first position and its last."""
        return int(self._all("positions").min()), int(self._all("positions").max())

    def least_kl(self, errors: float = 1) -> float:
        """Less so many standard errors, since a few tokens may be unlucky ones."""
        return self.kl - errors * float(self._all("kl").std()) / math.sqrt(self.tokens)

    def figures(self) -> dict[str, Any]:
        return {"kl": round(self.kl, 6), "top1": round(self.top1, 4), "tokens": self.tokens}

    def by_step(self) -> dict[str, Part]:
        """In the order of their first runs."""
        groups = defaultdict[str, list[Trial]](list)
        for trial in self.trials:
            groups[trial.visit.program.name].append(trial)
        return {name: Part(trials) for name, trials in groups.items()}

    def by_stretch(self) -> list[Part]:
        """By the quarter of the longest context among its steps."""
        context = max(trial.visit.program.context for trial in self.trials)
        groups = defaultdict[int, list[Trial]](list)
        for trial in self.trials:
            for stretch in np.unique(stretches := trial.positions * _STRETCHES // context):
                groups[stretch].append(trial.only(stretches == stretch))
        return [Part(groups[stretch]) for stretch in sorted(groups)]

    def pieces(self) -> Iterable[Part]:
        """Each step, and each step in each stretch of its context."""
        for step in self.by_step().values():
            yield from (step, *step.by_stretch())

    def failing(self, limit: float) -> list[Part]:
        """The pieces over the limit or, if only the whole is, the steps that make it so."""
        over: list[Part] = []
        for step in self.by_step().values():
            stretches = [each for each in step.by_stretch() if each.least_kl() > limit]
            over += stretches or ([step] if step.least_kl() > limit else [])
        if over or self.kl <= limit:
            return over
        return [step for step in self.by_step().values() if step.kl > limit]

    def is_settled(self, limit: float) -> bool:
        """Whether more text could hardly change the verdict."""
        if any(piece.least_kl(_SURE) > _SURE * limit for piece in self.pieces()):
            return True
        return not self.failing(limit) and all(p.kl <= _SURE * limit for p in self.pieces())
