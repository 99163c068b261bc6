"""Drafts from the text so far, and from what the model said of earlier drafts."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from npuc.ir.arrays import Array
from npuc.runtime.drafters.drafter import Draft, Drafter

# How often the text goes on as it did before, by the number of tokens that match.
_REPEAT_CHANCE = (0.0, 0.25, 0.5, 0.68, 0.78, 0.84, 0.88, 0.91, 0.94)
_LONGEST_MATCH = len(_REPEAT_CHANCE) - 1
_LATEST_MATCHES = 8
# How far to trust a prediction made after the same last token, and after the same last two.
_RECYCLED_TRUST = {1: 0.4, 2: 0.6}
_COMMON_TRUST = 0.5
_KEPT_PREDICTIONS = 6
_LOGIT_MARGIN = 4.0

_Context = tuple[int, ...]


class Retrieval(Drafter):
    """Grows the likeliest tree from three sources, each filling in where the last is unsure.

    They are earlier places in the prompt or the output that end in the same tokens; the model's
    predictions after those tokens in earlier steps, rejected rows included; and the tokens that it
    has predicted most often.
    """

    name = "retrieval"

    def __init__(self) -> None:
        self._followers: defaultdict[_Context, list[int]] = defaultdict(list)
        self._indexed = 1
        self._predictions: dict[_Context, dict[int, float]] = {}
        self._common = Counter[int]()
        self._predicted = 0

    def draft(self, text: Sequence[int], rows: int) -> Draft:
        self._index(text)
        draft = Draft([text[-1]])
        common = self._common.most_common(rows)
        prior = {token: _COMMON_TRUST * weight / self._predicted for token, weight in common}
        waiting: list[tuple[float, int, _Context]] = []
        row, chance, context = 0, 1.0, tuple(text[-_LONGEST_MATCH:])
        while len(draft) < rows:
            for token, share in self._next_tokens(context, prior).items():
                longer = (*context, token)[-_LONGEST_MATCH:]
                heapq.heappush(waiting, (-chance * share, row, longer))
            if not waiting:
                break
            negated, parent, context = heapq.heappop(waiting)
            chance = -negated
            row = draft.add(context[-1], parent, chance)
        return draft

    def observe(self, text: Sequence[int], checked: Draft, logits: Array) -> None:
        # Last row first, so that where rows share a context the likeliest has the last word.
        for row in reversed(range(len(checked))):
            parent, likeliest = checked.parents[row], _likeliest(logits[row])
            before = text[-2:-1] if parent < 0 else [checked.tokens[parent]]
            for context in ((checked.tokens[row],), (*before, checked.tokens[row])):
                self._predictions[context] = likeliest
            self._common.update(likeliest)
            self._predicted += 1

    def _index(self, text: Sequence[int]) -> None:
        for place in range(self._indexed, len(text)):
            for length in range(1, min(place, _LONGEST_MATCH) + 1):
                self._followers[tuple(text[place - length : place])].append(text[place])
        self._indexed = len(text)

    def _next_tokens(self, context: _Context, prior: dict[int, float]) -> dict[int, float]:
        chances = dict(prior)

        def blend(shares: dict[int, float], trust: float) -> None:
            for token in chances:
                chances[token] *= 1 - trust
            for token, share in shares.items():
                chances[token] = chances.get(token, 0) + trust * share

        for length, trust in _RECYCLED_TRUST.items():
            if predicted := self._predictions.get(context[-length:]):
                blend(predicted, trust)
        matched = [n for n in range(1, len(context) + 1) if context[-n:] in self._followers]
        # The shortest match offers more branches, and the longest is the surest.
        for length in dict.fromkeys(matched[:1] + matched[-1:]):
            latest = self._followers[context[-length:]][-_LATEST_MATCHES:]
            shares = {token: count / len(latest) for token, count in Counter(latest).items()}
            blend(shares, _REPEAT_CHANCE[length])
        return chances


def _likeliest(logits: Array) -> dict[int, float]:
    """The few best tokens, with their shares among themselves."""
    near = np.flatnonzero(logits >= logits.max() - _LOGIT_MARGIN)
    best = near[np.argsort(-logits[near], kind="stable")[:_KEPT_PREDICTIONS]]
    weights = np.exp(logits[best] - logits.max())
    return dict(zip(best.tolist(), (weights / weights.sum()).tolist(), strict=True))
