"""Lookahead decoding (Fu, Bailis, Stoica and Zhang, 2024)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from npuc.dialects.step.lookahead import LookaheadShape
from npuc.ir.arrays import Array
from npuc.runtime.drafters.drafter import Draft, Drafter

# How often the latest guess starts right, goes on right, and an older one does as well as that.
_FIRST_CHANCE, _NEXT_CHANCE, _OLDER_CHANCE = 0.3, 0.6, 0.3


class Lookahead(Drafter):
    """Runs Jacobi iteration on a window of future tokens, and guesses from the n-grams it leaves.

    The window has `ngram - 1` levels, the oldest first. The oldest is a chain that starts at the
    text's last token, and each later level's token follows the one above it, so it is a tree.
    The CPU pays for each row, so there it has no window, and its guesses have chances.
    """

    name = "lookahead"

    def __init__(self, shape: LookaheadShape, has_window: bool = True) -> None:
        self.shape, self._has_window = shape, has_window
        self._levels: list[list[int]] = []
        self._pool: defaultdict[int, dict[tuple[int, ...], None]] = defaultdict(dict)
        self._pooled = 0
        self._newest_rows: list[int] = []

    def draft(self, text: Sequence[int], rows: int) -> Draft:
        shape, draft = self.shape, Draft([text[-1]])
        for start in range(self._pooled, len(text) - shape.ngram + 1):
            self._remember(text[start : start + shape.ngram])
            self._pooled = start + 1
        self._newest_rows = []
        if not self._has_window:
            return self._with_guesses(draft).first(rows)
        if rows < shape.rows:
            return draft
        self._levels = self._levels or [
            [text[(level + column - shape.window) % len(text)] for column in range(shape.window)]
            for level in range(shape.ngram - 1)
        ]
        self._levels[0][0] = text[-1]
        above = [0]
        for token in self._levels[0][1:]:
            above.append(draft.add(token, above[-1]))
        for level in self._levels[1:]:
            above = [draft.add(token, row) for token, row in zip(level, above, strict=True)]
        self._newest_rows = above
        return self._with_guesses(draft)

    def _with_guesses(self, draft: Draft) -> Draft:
        for age, guess in enumerate(reversed(self._pool[draft.tokens[0]])):
            row, first = 0, _FIRST_CHANCE * _OLDER_CHANCE**age
            for depth, token in enumerate(guess):
                row = draft.add(token, row, first * _NEXT_CHANCE**depth)
        return draft

    def observe(self, text: Sequence[int], checked: Draft, logits: Array) -> None:
        if not self._newest_rows or self._newest_rows[-1] >= len(checked):
            return
        newest = [int(logits[row].argmax()) for row in self._newest_rows]
        for ngram in zip(*self._levels, newest, strict=True):
            self._remember(ngram)
        self._levels = [*self._levels[1:], newest]

    def _remember(self, ngram: Sequence[int]) -> None:
        """Keep the `gcap` most recent continuations of each token."""
        guesses, guess = self._pool[ngram[0]], tuple(ngram[1:])
        guesses.pop(guess, None)
        guesses[guess] = None
        if len(guesses) > self.shape.gcap:
            del guesses[next(iter(guesses))]
