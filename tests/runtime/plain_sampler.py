"""Sampling by its definitions, with a sort: the oracle for the library's, which never sorts."""

import math

import numpy as np


class PlainSampler:
    def __init__(self, settings):
        self.settings, self._random = settings, np.random.default_rng(settings.seed % 2**64)

    def __call__(self, logits):
        if self.settings.temperature == 0:
            return int(logits.argmax())
        tokens, weights = distribution(logits, self.settings)
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def penalized(logits, settings, prompt, reply):
    """The repetition penalty is transformers', and counts the prompt. The others are OpenAI's."""
    logits, factor = logits.astype(np.float32), np.float32(settings.repetition_penalty)
    seen = [*{*prompt, *reply}]
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
    said, counts = np.unique(np.asarray(reply, np.int64), return_counts=True)
    costs = settings.presence_penalty + settings.frequency_penalty * counts
    logits[said] -= costs.astype(np.float32)
    return logits


def distribution(logits, settings):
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
