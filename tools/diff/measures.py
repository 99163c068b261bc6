"""How far an entry's rows are from the float model's, for each kind of output but logits."""

from __future__ import annotations

from abc import ABC, abstractmethod

import attrs
import numpy as np

from npuc.dialects.model import ports
from npuc.ir.arrays import Array

FARTHEST = 1000.0


class Measure(ABC):
    """Each method takes `[texts, size]`, as a caller gets it."""

    def distances(self, found: Array, exact: Array) -> Array:
        """Each row's squared error, over the mean squared gap between two texts' exact rows.

        So 0 is exact, and 1 is as wrong as another text's row would be.
        """
        if found.shape != exact.shape:
            return np.full(len(exact), FARTHEST)
        found, exact = (self._linear(rows.astype(np.float64)) for rows in (found, exact))
        spread = exact.var(axis=0).sum() if len(exact) > 1 else self._usual_spread(exact[0])
        errors = np.square(found - exact).sum(axis=1) / max(2 * spread, 1e-12)
        return np.asarray(np.fmin(errors, FARTHEST))

    def _linear(self, rows: Array) -> Array:
        return rows

    def _usual_spread(self, row: Array) -> float:
        """What stands for the variance among texts, where there is only one."""
        return float(row @ row)

    @abstractmethod
    def figures(self, found: Array, exact: Array) -> dict[str, float]:
        """The ones that people know this kind of output by."""


class OfEmbeddings(Measure):
    def figures(self, found: Array, exact: Array) -> dict[str, float]:
        unit = ports.Embedding(normalize=True).finished
        cosines = (unit(found) * unit(exact)).sum(axis=1)
        return {"cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}


@attrs.frozen
class OfScores(Measure):
    """A sigmoid is undone first, since it would hide errors in the scores that are far from 0."""

    is_sigmoid: bool

    def _linear(self, rows: Array) -> Array:
        chances = np.clip(rows, 1e-6, 1 - 1e-6)
        return np.log(chances / (1 - chances)) if self.is_sigmoid else rows

    def _usual_spread(self, row: Array) -> float:
        return 1 + float(row @ row)

    def figures(self, found: Array, exact: Array) -> dict[str, float]:
        ranks = np.stack([found.ravel(), exact.ravel()]).argsort().argsort()
        return {"spearman": float(np.ravel(np.corrcoef(ranks))[1])} if exact.size > 2 else {}


def measure_of(entry: ports.Entry) -> Measure:
    score = entry.port(ports.Score)
    return OfScores(score.activation == "sigmoid") if score else OfEmbeddings()
