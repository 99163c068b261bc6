"""The interface of drafters, which guess the next tokens so that one step can check several."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import attrs

from npuc.ir.arrays import Array


@attrs.define
class Draft:
    """A tree of tokens, one a row. Row 0 is the last token of the text; parents come first.

    A row's chance is the drafter's estimate that the text will go through it. Rows may be dropped
    from the end when they don't pay for themselves, so add the likeliest first. If any row has no
    chance, the draft is checked whole.
    """

    tokens: list[int]
    parents: list[int] = attrs.Factory(lambda: [-1])
    chances: list[float | None] = attrs.Factory(lambda: [1.0])

    def add(self, token: int, parent: int = 0, chance: float | None = None) -> int:
        """Guess that `token` follows the row `parent`. Returns the new row."""
        if not 0 <= parent < len(self.tokens):
            raise ValueError(f"the draft has no row {parent}")
        self.tokens.append(int(token))
        self.parents.append(parent)
        self.chances.append(chance)
        return len(self.tokens) - 1

    def first(self, rows: int) -> Draft:
        return Draft(self.tokens[:rows], self.parents[:rows], self.chances[:rows])

    def __len__(self) -> int:
        return len(self.tokens)


class Drafter(ABC):
    """Guesses tokens. A wrong guess costs time, and never changes the output.

    A plugin's subclass is made with no arguments, once for each reply, by `--speculate NAME`.
    """

    name: ClassVar[str]
    plugin_kind: ClassVar[str] = "drafter"
    built_in_names: ClassVar[tuple[str, ...]] = ("none", "model", "retrieval", "lookahead")

    @abstractmethod
    def draft(self, text: Sequence[int], rows: int) -> Draft:
        """At most `rows` rows, starting from `Draft([text[-1]])`. `text` includes the prompt."""

    def observe(self, text: Sequence[int], checked: Draft, logits: Array) -> None:  # noqa: B027
        """Learn from a step: `logits[i]` is what follows row i. `text` is as `draft` saw it."""
