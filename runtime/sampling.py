"""Choosing a token from logits."""

from __future__ import annotations

import math

import attrs
import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, RefusalError


@attrs.frozen(kw_only=True)
class Sampling:
    """Temperature, then top-k, then top-p. Temperature 0 is greedy, and top-k 0 is off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k < 0:
            raise InputError(f"top-k must be 0 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and self.seed < 0:
            raise InputError(f"the seed must be 0 or more, not {self.seed}")


class Sampler:
    """Draws one random number a token, so a seed's text doesn't depend on how steps were cut."""

    def __init__(self, settings: Sampling) -> None:
        self.settings = settings
        self._random = np.random.default_rng(settings.seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise RefusalError("the model's logits are not finite", help="look with `npuc diff`")
        if self.settings.temperature == 0:
            return best
        tokens, weights = distribution(logits, self.settings)
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def distribution(logits: Array, settings: Sampling) -> tuple[Array, Array]:
    """The tokens that can be drawn, and their probabilities."""
    tokens = np.arange(len(logits))
    if 0 < settings.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
    if settings.top_k or settings.top_p < 1:
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")][: settings.top_k or None]
    with np.errstate(over="ignore"):
        weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / settings.temperature)
    if settings.top_p < 1:
        kept = np.searchsorted(np.cumsum(weights), settings.top_p * weights.sum()) + 1
        tokens, weights = tokens[:kept], weights[:kept]
    return tokens, weights / weights.sum()
