"""What a tokenizer puts around a text or a pair of texts, and how they are cut to a length."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs


@attrs.frozen
class Frame:
    """Tokens and their types, as in `[CLS] A [SEP] B [SEP]`. Text number n stands as −1 − n."""

    tokens: tuple[int, ...]
    types: tuple[int, ...]

    @staticmethod
    def around(texts: Sequence[list[int]], tokens: list[int], types: list[int]) -> Frame:
        """From an example: the texts' own tokens, and what the tokenizer makes of them together."""
        start, tokens, types = 0, [*tokens], [*types]
        for number, text in enumerate(texts):
            places = range(start, len(tokens))
            start = next(at for at in places if tokens[at : at + len(text)] == text)
            tokens[start : start + len(text)] = [-1 - number]
            del types[start + 1 : start + len(text)]
        return Frame(tuple(tokens), tuple(types))

    @property
    def size(self) -> int:
        """How many tokens it adds."""
        return sum(token >= 0 for token in self.tokens)

    def filled(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        parts = [texts[-1 - token] if token < 0 else [token] for token in self.tokens]
        types = [kind for part, kind in zip(parts, self.types, strict=True) for _ in part]
        return [*itertools.chain(*parts)], types


def cut_to(room: int, texts: Sequence[list[int]]) -> list[list[int]]:
    """As transformers' "longest_first": the longer text loses its end, until the two are level."""
    first, second = len(texts[0]), sum(map(len, texts[1:]))
    share = max(room - second, (room + 1) // 2) if first > second else room // 2
    return [texts[0][:share], *(text[: room - min(first, share)] for text in texts[1:])]
