"""Perplexity, and distance from the float model, by llama.cpp's method."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

SHORTEST_WINDOW = 4
_ROWS_AT_ONCE = 32  # a row may be a megabyte


def windows(text: str, tokenizer: Tokenizer, size: int) -> list[list[int]]:
    """Whole windows of the text's tokens. Each begins with the start token, if there is one."""
    if size < SHORTEST_WINDOW:
        raise InputError(f"a window needs at least {SHORTEST_WINDOW} tokens, not {size}")
    tokens, start = tokenizer.encode(text), tokenizer.encode("")[:1]
    if len(tokens) < size:
        raise InputError(
            f"the text has {len(tokens)} tokens, fewer than one window of {size}",
            help="use a longer text, or a smaller --window",
        )
    starts = range(0, len(tokens) - size + 1, size)
    return [[*start, *tokens[at + len(start) : at + size]] for at in starts]


def first_scored(size: int) -> int:
    """The logits from this row up to the last but one are scored: each has enough context."""
    return size // 2


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    totals = np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)
    return np.asarray(shifted - np.log(totals).astype(np.float32))


def divergences(logits: Array, float_logits: Array) -> Array:
    """KL(float ‖ model) for each row, in nats."""
    found = np.empty(len(logits))
    for first in range(0, len(logits), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        ours, exact = log_softmax(logits[rows]), log_softmax(float_logits[rows])
        found[rows] = (np.exp(exact) * (exact - ours)).sum(-1, dtype=np.float64)
    return found


@attrs.define
class Score:
    """Totals over the scored tokens."""

    tokens: int = 0
    _loss: float = 0.0
    _float_loss: float = 0.0
    _kl: float = 0.0
    _same_top: int = 0

    def add(self, logits: Array, float_logits: Array, targets: Sequence[int]) -> None:
        ours, exact = log_softmax(logits), log_softmax(float_logits)
        rows = np.arange(len(targets))
        self.tokens += len(targets)
        self._loss -= float(ours[rows, targets].sum(dtype=np.float64))
        self._float_loss -= float(exact[rows, targets].sum(dtype=np.float64))
        self._kl += float((np.exp(exact) * (exact - ours)).sum(dtype=np.float64))
        self._same_top += int((logits.argmax(-1) == float_logits.argmax(-1)).sum())

    @property
    def perplexity(self) -> float:
        return math.exp(min(self._loss / self.tokens, 700))

    @property
    def float_perplexity(self) -> float:
        return math.exp(min(self._float_loss / self.tokens, 700))

    @property
    def kl(self) -> float:
        """KL(float ‖ model), in nats a token."""
        return self._kl / self.tokens

    @property
    def top1(self) -> float:
        """The share of places where both put the same token first."""
        return self._same_top / self.tokens
