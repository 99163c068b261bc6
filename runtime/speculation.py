"""Deciding how much of a draft is worth checking, and which of its rows the text then took."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from npuc.dialects.step.lookahead import NEEDS_TREES
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.drafters.drafter import Draft, Drafter
from npuc.runtime.drafters.lookahead import Lookahead
from npuc.runtime.planning import cheapest
from npuc.runtime.stepper import Stepper

_MEMORY = 0.9
"""How much of the record of past drafts is kept at each step."""


class Speculator:
    """Asks a drafter for guesses, and drops those that cost more than they are likely to save."""

    def __init__(self, drafter: Drafter, stepper: Stepper) -> None:
        if stepper.cache.has_state and isinstance(drafter, Lookahead):
            raise InputError(NEEDS_TREES, help="use --speculate retrieval")
        self._drafter, self._stepper = drafter, stepper
        self._verifiers = [p for p in stepper.programs if p.kind == "verify"]
        self._vocabulary = stepper.vocabulary
        # Tokens that drafts have lately got right, and that they had claimed they would.
        self._delivered = self._promised = 2.0
        self._whole = self._checked = Draft([0])

    def propose(self, text: Sequence[int], most_tokens: int) -> Draft:
        """The rows to check next, if at most so many more tokens are needed."""
        cached = self._stepper.cached
        lag = len(text) - 1 - cached  # known tokens that will go before the draft
        room = (min(p.rows, p.context - cached) for p in self._verifiers if cached <= p.past)
        rows = max(1, max(room, default=0) - lag) if most_tokens > 1 else 1
        self._whole = self._drafter.draft(text, rows)
        self._check(self._whole, text, rows)
        if self._stepper.cache.has_state:
            self._whole = self._whole.first_line()
        self._checked = self._whole.first(self._rows_that_pay(self._whole, lag))
        return self._checked

    def observe(self, text: Sequence[int], logits: Array, first_token: int) -> None:
        """Record a step. The first token also scores the guesses that were left unchecked."""
        self._drafter.observe(text, self._checked, logits)
        whole = self._whole
        guesses = [row for row, parent in enumerate(whole.parents) if parent == 0]
        promised = sum(whole.chances[row] or 0 for row in guesses)
        delivered = any(whole.tokens[row] == first_token for row in guesses)
        self._promised = _MEMORY * self._promised + promised
        self._delivered = _MEMORY * self._delivered + delivered

    def _rows_that_pay(self, draft: Draft, lag: int) -> int:
        chances = [chance for chance in draft.chances[1:] if chance is not None]
        if len(chances) < len(draft) - 1:
            return len(draft)
        honesty = self._delivered / max(self._promised, 1e-6)
        gains = [0.0, *accumulate(chances)]
        return max(
            range(1, len(draft) + 1),
            key=lambda rows: (1 + honesty * gains[rows - 1]) / self._cost(lag + rows),
        )

    def _cost(self, rows: int) -> float:
        program = cheapest(self._stepper.programs, self._stepper.cached, rows)
        return program.cost(rows) if program else float("inf")

    def _check(self, draft: Draft, text: Sequence[int], rows: int) -> None:
        if not isinstance(draft, Draft) or draft.tokens[0] != text[-1]:
            fault = "must return a Draft that starts from the text's last token"
        elif len(draft) > rows:
            fault = f"gave {len(draft)} rows where there is room for {rows}"
        elif not all(0 <= token < self._vocabulary for token in draft.tokens):
            fault = f"guessed a token outside the vocabulary of {self._vocabulary}"
        else:
            return
        raise InputError(f"the drafter '{self._drafter.name}' {fault}")


def follow(draft: Draft, rows: Sequence[int], token: int) -> list[int]:
    """The children of these rows that guessed `token`. Several rows may spell the same text."""
    pairs = enumerate(zip(draft.tokens, draft.parents, strict=True))
    return [row for row, (guess, parent) in pairs if guess == token and parent in rows]


def path_to(draft: Draft, row: int) -> list[int]:
    path = [row]
    while draft.parents[path[-1]] >= 0:
        path.append(draft.parents[path[-1]])
    return path[::-1]
