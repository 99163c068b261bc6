"""Choosing a token from logits."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import RefusalError
from npuc.ir.options import option

_HARSHEST = 100
_PENALTY: dict[str, Any] = {"metavar": "X", "least": -_HARSHEST, "most": _HARSHEST}
Mask: TypeAlias = Callable[[Sequence[int]], bytes | None]
"""Given a reply so far, a bit for each token that may come next, lowest first. None allows all."""


@attrs.frozen(kw_only=True)
class Sampling:
    """Penalties, temperature, top-k, top-p and min-p, in that order. By default each does nothing,
    and temperature 0 is greedy."""

    temperature: float = option(
        0.0, "above 0, tokens are drawn at random, the more so the higher", metavar="T", least=0
    )
    top_k: int = option(0, "draw among the K likeliest tokens; 0 for all", metavar="K", least=0)
    top_p: float = option(
        1.0, "draw among the likeliest tokens, up to a total of P", metavar="P", above=0, most=1
    )
    min_p: float = option(
        0.0, "draw among those at least P times as likely as the best", metavar="P", least=0, most=1
    )
    repetition_penalty: float = option(
        1.0,
        "as in transformers: divides the positive logits, and multiplies the negative, of tokens "
        "in the prompt or the reply",
        metavar="X",
        least=1 / _HARSHEST,
        most=_HARSHEST,
    )
    presence_penalty: float = option(
        0.0, "as at OpenAI: is taken from the logit of each token in the reply", **_PENALTY
    )
    frequency_penalty: float = option(
        0.0, "as at OpenAI: is taken from a token's logit for each time that it came", **_PENALTY
    )
    seed: int | None = option(None, "makes the draws repeatable", metavar="N", least=0)

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Sampler:
    """Draws one random number a token, so a seed's text doesn't depend on how steps were cut."""

    def __init__(self, settings: Sampling, mask: Mask | None = None) -> None:
        self.settings, self.mask = settings, mask
        self.seed = secrets.randbits(64) if settings.seed is None else int(settings.seed) % 2**64
        self._random = np.random.default_rng(self.seed)

    def __call__(self, logits: Array, prompt: Sequence[int] = (), reply: Sequence[int] = ()) -> int:
        if self.settings.has_penalties:
            logits = penalized(logits, self.settings, prompt, reply)
        if self.mask and (allowed := self.mask(reply)) is not None:
            bits = np.unpackbits(
                np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little"
            )
            logits = np.where(bits, logits, -np.inf)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise RefusalError("the model's logits are not finite", help="look with `npuc diff`")
        if self.settings.temperature == 0:
            return best
        tokens, weights = distribution(logits, self.settings)
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def penalized(
    logits: Array, settings: Sampling, prompt: Sequence[int], reply: Sequence[int]
) -> Array:
    """The repetition penalty is transformers', and counts the prompt. The others are OpenAI's."""
    logits, factor = logits.astype(np.float32), np.float32(settings.repetition_penalty)
    seen = [*{*prompt, *reply}]
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
    said, counts = np.unique(np.asarray(reply, np.int64), return_counts=True)
    costs = settings.presence_penalty + settings.frequency_penalty * counts
    logits[said] -= costs.astype(np.float32)
    return logits


def distribution(logits: Array, settings: Sampling) -> tuple[Array, Array]:
    """The tokens that can be drawn, and their probabilities."""
    tokens = np.arange(len(logits))
    if 0 < settings.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
    if settings.top_k or settings.top_p < 1 or settings.min_p:
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")][: settings.top_k or None]
    with np.errstate(over="ignore"):
        weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / settings.temperature)
    if settings.top_p < 1:
        kept = np.searchsorted(np.cumsum(weights), settings.top_p * weights.sum()) + 1
        tokens, weights = tokens[:kept], weights[:kept]
    if settings.min_p:
        least = float(logits.max()) + settings.temperature * math.log(settings.min_p)
        kept = np.count_nonzero(logits[tokens].astype(np.float64) >= least)
        tokens, weights = tokens[:kept], weights[:kept]
    return tokens, weights / weights.sum()
