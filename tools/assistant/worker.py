"""What runs in the process that compiles schemas, and masks tokens by them."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_int, c_int32, c_void_p, string_at
from typing import Any

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from npuc.targets.text.tokenizer import token_spellings
from npuc.targets.text.words import NotReproducibleError
from npuc.tools.assistant.brief import Brief, Terms, encoded

_Encode = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, POINTER(c_int32), c_int)


def _words(numbers: Sequence[int]) -> Any:
    return (c_int32 * len(numbers))(*numbers)


class _Masker:
    current: _Masker

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        try:
            spelt = token_spellings(tokenizer, with_special=False)
        except NotReproducibleError as error:
            raise InputError(f"output cannot be constrained with {error}") from None
        spellings = [spelt.get(number, b"") for number in range(size)]
        self._tokenizer, self._holder = tokenizer, Brief(Terms(tools="[]"))
        ends, stops = [*itertools.accumulate(map(len, spellings))], sorted(tokenizer.end_tokens)
        self._lent = (b"".join(spellings), _words(ends), size, _words(stops), len(stops))
        self._callback = _Encode(self._encode)
        self._holder.call("lexicon", *self._lent, self._callback)
        self._allowed = _words([0] * -(-size // 32))

    def _encode(self, _: int, text: int, length: int, tokens: Any, capacity: int) -> int:
        try:
            made = self._tokenizer.encode(
                string_at(text, length).decode(), add_special_tokens=False
            )
        except InputError:
            return 0
        for place, token in enumerate(made[:capacity]):
            tokens[place] = token
        return len(made)

    def begin(self, brief: Brief) -> None:
        self._brief, end = brief, encoded(brief.prompt_end)
        brief.call("guide", self._holder.handle, end, len(end))

    def after(self, tokens: Sequence[int]) -> bytes | None:
        is_bound = c_bool()
        self._brief.call("allow", _words(tokens), len(tokens), self._allowed, byref(is_bound))
        return bytes(self._allowed) if is_bound else None


def load_vocabulary(definition: str, size: int, stop_tokens: list[int]) -> None:
    _Masker.current = _Masker(Tokenizer(definition, end_tokens=tuple(stop_tokens)), size)


def begin(terms: Sequence[Any], prompt_end: str) -> None:
    _Masker.current.begin(Brief(Terms(*terms), prompt_end))


def allowed_after(tokens: Sequence[int]) -> str | None:
    allowed = _Masker.current.after(tokens)
    return None if allowed is None else base64.b64encode(allowed).decode()
