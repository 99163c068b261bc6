"""What runs in the process that reads schemas: it masks tokens with llguidance, and validates."""

from __future__ import annotations

import base64
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from npuc.ir.diagnostics import InputError
from npuc.tools.assistant.call_format import CallFormat, Pairs
from npuc.tools.assistant.grammar import Grammar, unenforceable
from npuc.tools.assistant.schemas import MOST_PROPERTIES
from npuc.tools.assistant.validation import Validator
from npuc.tools.assistant.validation import read_bare as read_bare

_LIMITS = LLParserLimits(
    max_items_in_row=20 * MOST_PROPERTIES, step_max_items=500_000, verbose_errors=False
)
sys.setrecursionlimit(10_000)


class _Masker:
    """If the model may choose whether to call a tool, it is free until it writes `marker`."""

    tokens: LLTokenizer
    current: _Masker

    def __init__(self, grammar: str, marker: str | None) -> None:
        self._marker, self._free_text = marker, ""
        self._matcher = LLMatcher(self.tokens, grammar, log_level=0, limits=_LIMITS)
        self._allowed()  # some faults show only in a mask

    def after(self, tokens: Sequence[int]) -> bytes | None:
        for token in tokens:
            if self._marker:
                self._watch(token, self._marker)
            else:
                self._matcher.consume_token(token)
        return None if self._marker else self._allowed()

    def _watch(self, token: int, marker: str) -> None:
        self._free_text = self._free_text[-len(marker) :] + self.tokens.decode_str([token])
        if (start := self._free_text.find(marker)) >= 0:
            begun = self.tokens.tokenize_str(self._free_text[start:], parse_special=True)
            if self._matcher.validate_tokens(begun) == len(begun):
                self._matcher.consume_tokens(begun)
                self._marker = None

    def _allowed(self) -> bytes:
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise unenforceable(self._matcher.get_error())
        return allowed


@contextmanager
def _reading_a_schema() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise unenforceable("it refers to itself without end") from None
    except InputError:
        raise
    except Exception as error:
        raise unenforceable(f"it is malformed: {error}") from None


def load_vocabulary(definition: str, size: int, stop_tokens: list[int]) -> None:
    try:
        _Masker.tokens = LLTokenizer(definition, size, stop_tokens)
    except ValueError as error:
        raise InputError(f"output cannot be constrained with this tokenizer: {error}") from None


def begin(schema: Any, calls: Mapping[str, Any] | None, marker: str | None) -> None:
    """Start masking a reply that is to fit `schema`, or to be calls."""
    grammar, choices = Grammar(_Masker.tokens), []
    with _reading_a_schema():
        if calls:
            form = calls["form"]
            form = CallFormat(**form | {"pairs": form["pairs"] and Pairs(**form["pairs"])})
            choices.append(grammar.calls(form, calls["schemas"], calls["in_parallel"]))
        if schema is not None:
            choices.append(grammar.document(schema))
        _Masker.current = _Masker(LLMatcher.grammar_from_lark(grammar.lark(choices)), marker)


def allowed_after(tokens: Sequence[int]) -> str | None:
    allowed = _Masker.current.after(tokens)
    return None if allowed is None else base64.b64encode(allowed).decode()


def fault(schema: Any, value: Any) -> str | None:
    """`value` is a reply's text, or a call's arguments."""
    with _reading_a_schema():
        return Validator(schema).fault(value if isinstance(value, str) else json.dumps(value))
