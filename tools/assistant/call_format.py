"""How a model writes a tool call. Its chat template shows it, when given a call to write."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import attrs

from npuc.ir.diagnostics import InputError

if TYPE_CHECKING:
    from npuc.importers.tokenizers.tokenizer import Tokenizer

PIECE = re.compile(r"<[^<>\n]*>|\[/?[A-Z_]+\]|.", re.DOTALL)
"""A character, or a tag that may be one token."""
CALL_ID = "aB3dE6gH9"
"""Stands for a call's id, in the formats that have one. Mistral's must have nine characters."""

_NAME, _FIRST, _SECOND, _TEXT, _NUMBER = "probe_tool", "key_a", "key_b", "some_text", 48151
_TYPES = {_FIRST: {"type": "string"}, _SECOND: {"type": "string"}}
_TOOL = {
    "name": _NAME,
    "description": "",
    "parameters": {"type": "object", "properties": _TYPES, "required": []},
}


@attrs.frozen
class Pairs:
    """Arguments written as `before KEY after_key VALUE after_value separator KEY … after`."""

    before: str
    after_key: str
    after_value: str
    separator: str
    after: str
    quotes: tuple[str, str]
    """Around a string."""
    none: str
    """In place of all that, for a call with no arguments."""
    null: str = "null"


@attrs.frozen
class CallFormat:
    """`opening NAME middle ARGUMENTS closing`, and `between` a call's arguments and the next.

    The arguments are a JSON object, unless there are `pairs`.
    """

    opening: str
    middle: str
    closing: str
    between: str | None
    pairs: Pairs | None = None
    is_in_template: bool = True
    """If not, npuc writes the calls and their results into the messages' text."""
    needs_explaining: bool = False
    """The template does not tell the model of the tools."""

    @property
    def marker(self) -> str | None:
        """The tag that begins the calls. With none, they must be the whole reply."""
        first = PIECE.findall(self.opening)[0]
        return first if len(first) > 1 else None

    def tags(self) -> set[str]:
        pairs = self.pairs
        inner = [*attrs.astuple(pairs)[:5], *pairs.quotes, pairs.none] if pairs else []
        parts = [self.opening, self.middle, self.closing, self.between or "", *inner]
        return {piece for part in parts for piece in PIECE.findall(part) if len(piece) > 1}


_OPENING, _CLOSING = '<tool_call>\n{"name": "', "}\n</tool_call>"
COMMON = CallFormat(
    _OPENING, '", "arguments": ', _CLOSING, f"{_CLOSING}\n{_OPENING}", is_in_template=False
)
"""The format that most open models have seen, for those whose template writes none."""


@functools.lru_cache(maxsize=4)
def call_format(tokenizer: Tokenizer) -> CallFormat:
    probe = _Probe(tokenizer)
    try:
        listing = tokenizer.decode(probe.tokens(), with_special=True)
    except InputError:
        listing = ""
    if _NAME in listing and (own := probe.format()):
        return own
    return attrs.evolve(
        COMMON, needs_explaining=_NAME not in listing or "<tool_call>" not in listing
    )


class _Probe:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def tokens(self, **reply: Any) -> list[int]:
        answer = {"role": "assistant", "content": _TEXT} | reply
        variables = {"tools": [{"type": "function", "function": _TOOL}]}
        messages = [{"role": "user", "content": "?"}, answer]
        return self._tokenizer.encode_chat(messages, reply=False, variables=variables)

    def written(self, *arguments: dict[str, Any]) -> str:
        """The assistant's turn with a call for each of `arguments`, or nothing if it is refused."""
        calls = [
            {"id": CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": each}}
            for each in arguments
        ]
        try:
            tokens = self.tokens(content="", tool_calls=calls)
        except InputError:
            return ""
        start = len(_shared(tokens, self.tokens()))
        turn = takewhile(lambda token: token not in self._tokenizer.stop_tokens, tokens[start:])
        return self._tokenizer.decode(turn, with_special=True).strip()

    def format(self) -> CallFormat | None:
        text_first = {_FIRST: _TEXT, _SECOND: _NUMBER}
        parts = _around(self.written(text_first), _NAME, _FIRST, _TEXT, _SECOND, str(_NUMBER))
        if not parts or not parts[0]:
            return None
        opening, before, to_text, _, after_key, ending = parts
        two = _around(self.written(text_first, text_first), str(_NUMBER), _NAME)
        if (whole := re.fullmatch(r'(.*)\{\s*"', before, re.DOTALL)) and after_key.strip() == '":':
            closing, between = (part.partition("}")[2] for part in (ending, two[1] if two else ""))
            return CallFormat(opening, whole[1], closing, between if two else None)
        number_first = self.written({_FIRST: _NUMBER, _SECOND: _TEXT})
        others = _around(number_first, str(_NUMBER), _SECOND, _TEXT)
        bare = _around(self.written({}), _NAME)
        if not others or not bare:
            return None
        quotes = (to_text.removeprefix(after_key), others[3].removesuffix(ending))
        after_value = "" if quotes[0] else _shared_text(others[1], ending)
        ending = ending.removeprefix(after_value)
        closing = _shared_text(ending, bare[1], from_end=True)
        after, none = (part.removesuffix(closing) for part in (ending, bare[1]))
        separator = others[1].removeprefix(after_value)
        null = "None" if "None" in self.written({_FIRST: None}) else "null"
        pairs = Pairs(before, after_key, after_value, separator, after, quotes, none, null)
        next_call = two[1].removeprefix(after_value + after) if two else None
        return CallFormat(opening, "", closing, next_call, pairs)


def _around(text: str, *words: str) -> Sequence[str] | None:
    """What stands before, between and after the words."""
    found = re.fullmatch("(.*?)".join(["", *words, ""]), text, re.DOTALL)
    return found.groups() if found else None


def _shared(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [a for a, _ in takewhile(lambda two: two[0] == two[1], zip(first, second, strict=False))]


def _shared_text(first: str, second: str, from_end: bool = False) -> str:
    step = -1 if from_end else 1
    return "".join(_shared(PIECE.findall(first)[::step], PIECE.findall(second)[::step])[::step])
