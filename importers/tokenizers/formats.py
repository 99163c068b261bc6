"""How a model writes a tool call, and its reasoning. Its chat template shows, when given one.

libnpuc does all the rest, from what `format_of` gives it.
"""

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

_USUAL_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
)
"""Around reasoning, for the templates that only remove it, and never write it."""
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_NAME, _TEXT, _THOUGHT, _NUMBER = "probe_tool", "some_text", "some_thought", 48151
_FIRST, _SECOND, _THIRD = "key_a", "key_b", "key_c"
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
    comma: str = ", "
    """Between the items of a list."""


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
    nested: Pairs | None = None
    """Of the objects and lists within an argument, if those are not JSON either."""
    is_in_template: bool = True
    """If not, npuc writes the calls and their results into the messages' text."""
    needs_explaining: bool = False
    """The template does not tell the model of the tools."""

    @property
    def marker(self) -> str | None:
        """The tag that begins the calls. With none, they must be the whole reply."""
        first = PIECE.findall(self.opening)[0]
        return first if len(first) > 1 else None

    @property
    def wrapper(self) -> tuple[str, str] | None:
        """If a whole call is JSON, name and all: what stands before that, and after."""
        if self.pairs or not re.search(r'\{\s*"name":\s*"$', self.opening):
            return None
        before, after = re.split(r"\[?\s*\{", self.opening), re.split(r"\}\s*\]?", self.closing)
        return before[0].strip(), after[-1].strip()

    def parts(self) -> list[str]:
        pairs = self.pairs
        inner = [*attrs.astuple(pairs)[:5], *pairs.quotes, pairs.none] if pairs else []
        return [self.opening, self.middle, self.closing, self.between or "", *inner]


_OPENING, _CLOSING = '<tool_call>\n{"name": "', "}\n</tool_call>"
COMMON = CallFormat(
    _OPENING, '", "arguments": ', _CLOSING, f"{_CLOSING}\n{_OPENING}", is_in_template=False
)
"""The format that most open models have seen, for those whose template writes none."""


def format_of(tokenizer: Tokenizer, with_calls: bool = True) -> dict[str, Any]:
    """As `assistant/format.c` reads it."""

    def special_tokens(parts: Sequence[str]) -> dict[str, int]:
        tags = (piece for part in parts for piece in PIECE.findall(part) if len(piece) > 1)
        tokens = {tag: tokenizer.token_id(tag) for tag in tags}
        return {tag: n for tag, n in tokens.items() if n is not None and not tokenizer.decode([n])}

    entry: dict[str, Any] = {}
    if marks := reasoning_marks(tokenizer):
        entry["reasoning"] = {"marks": marks, "tags": special_tokens(marks)}
    if with_calls:
        form = call_format(tokenizer)
        derived = {"marker": form.marker, "wrapper": form.wrapper}
        entry["calls"] = attrs.asdict(form) | derived | {"tags": special_tokens(form.parts())}
    return entry


@functools.lru_cache(maxsize=4)
def reasoning_marks(tokenizer: Tokenizer) -> tuple[str, str] | None:
    """What opens a reply's reasoning, and what closes it."""
    template = tokenizer.chat_template or ""
    for marks in _USUAL_MARKS:
        if any(map(template.__contains__, marks)) or tokenizer.token_id(marks[1]) is not None:
            return marks
    return _Probe(tokenizer).marks() if any(key in template for key in _REASONING_KEYS) else None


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

    def marks(self) -> tuple[str, str] | None:
        question, encode = {"role": "user", "content": "?"}, self._tokenizer.encode_chat
        answer = {"role": "assistant", "content": _TEXT}
        try:
            tokens = encode(
                [question, answer | dict.fromkeys(_REASONING_KEYS, _THOUGHT)], reply=False
            )
            others = encode([question]), encode([question, answer, question])
        except InputError:
            return None
        start = min(len(_shared(tokens, other)) for other in others)
        parts = _around(self._tokenizer.decode(tokens[start:], with_special=True), _THOUGHT, _TEXT)
        opening, closing, _ = (part.strip() for part in parts or ("", "", ""))
        return (opening, closing) if opening and closing else None

    def nested(self, outer: Pairs) -> Pairs | None:
        """Gemma's tags quote a string at any depth."""
        opening, closing = outer.quotes
        written = self.written({_FIRST: {_SECOND: _NUMBER, _THIRD: [_TEXT, _TEXT]}})
        if not (parts := _around(written, _FIRST, _SECOND, str(_NUMBER), _THIRD, _TEXT, _TEXT)):
            return None
        _, before, after_key, separator, to_text, comma, ending = parts
        if to_text != f"{after_key}[{opening}" or not ending.startswith(closing + "]}"):
            return None
        before = before.removeprefix(outer.after_key)
        comma = comma.removeprefix(closing).removesuffix(opening)
        return Pairs(before, after_key, "", separator, "}", outer.quotes, "{}", outer.null, comma)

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
        nested = self.nested(pairs) if len(quotes[0]) > 1 else None
        return CallFormat(opening, "", closing, next_call, pairs, nested)


def _around(text: str, *words: str) -> Sequence[str] | None:
    """What stands before, between and after the words."""
    found = re.fullmatch("(.*?)".join(["", *words, ""]), text, re.DOTALL)
    return found.groups() if found else None


def _shared(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [a for a, _ in takewhile(lambda two: two[0] == two[1], zip(first, second, strict=False))]


def _shared_text(first: str, second: str, from_end: bool = False) -> str:
    step = -1 if from_end else 1
    return "".join(_shared(PIECE.findall(first)[::step], PIECE.findall(second)[::step])[::step])
