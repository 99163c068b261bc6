"""Reading the tool calls in a reply, in the model's own format."""

from __future__ import annotations

import ast
import json
import math
import re
import secrets
import string
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias, TypedDict

from npuc.tools.assistant.call_format import CALL_ID, CallFormat, Pairs

Schemas: TypeAlias = Mapping[str, Mapping[str, Any]]
"""The schema of each tool's arguments, by its name."""
_WORD = r"[\w.\-]+"


class Bare(str):
    """A value that was written with no quotes. Only its schema can tell whether it is a string."""


class ToolCall(TypedDict):
    id: str
    name: str
    arguments: dict[str, Any]


def parse_calls(text: str, form: CallFormat, schemas: Schemas) -> tuple[list[ToolCall], str]:
    """The calls that `text` begins with, and what is left. A call with a fault is left."""
    reader, calls = _Reader(text, form, schemas), list[ToolCall]()
    with suppress(ValueError, RecursionError):
        for name, arguments in reader.objects() if reader.is_all_json else reader.calls():
            if name not in schemas or not isinstance(arguments, dict):
                break
            calls.append(ToolCall(id=_new_id(), name=name, arguments=arguments))
            text = reader.rest
        else:
            text = reader.rest.strip()
    return calls, text


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in CALL_ID)


def _loosely(literal: str) -> str:
    """A pattern that lets the model leave out the literal's white space."""
    parts = (r"\s?" if c.isspace() else re.escape(c) for c in literal)
    return "".join(parts).replace(CALL_ID, r"\w*")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):
        raise ValueError(f"{number[:20]} is too large")
    return value


_JSON = json.JSONDecoder(strict=False, parse_constant=_refuse_constant, parse_float=_finite)


class _Reader:
    def __init__(self, text: str, form: CallFormat, schemas: Schemas) -> None:
        self.rest, self._form, self._schemas = text.strip(), form, schemas
        self.is_all_json = bool(re.search(r'\{\s*"name":\s*"$', form.opening)) and not form.pairs

    def objects(self) -> Iterator[tuple[str, Any]]:
        """Models order and space the members of a JSON call as they please."""
        marker = self._form.marker or ""
        opening = _loosely(re.split(r"\[?\s*\{", self._form.opening)[0].strip())
        closing = _loosely(re.split(r"\}\s*\]?", self._form.closing)[-1].strip())
        self._expect(opening)
        while True:
            value = self._json()
            for call in value if isinstance(value, list) else [value]:
                if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                    raise ValueError("it is not a call")
                arguments = call.get("arguments", call.get("parameters", {}))
                yield call["name"], _JSON.decode(arguments) if type(arguments) is str else arguments
            self._take(rf"\s*{closing}")
            if not self._take(
                rf"[\s;,]*(?:{opening})?\s*(?=\{{)" if not marker else rf"\s*{opening}|\s*(?=\{{)"
            ):
                return

    def calls(self) -> Iterator[tuple[str, Any]]:
        form = self._form
        self._expect(_loosely(form.opening))
        while True:
            name = self._expect(_WORD)
            self._expect(_loosely(form.middle))
            yield name, self._pairs(name, form.pairs) if form.pairs else self._json()
            if not (form.between and self._take(_loosely(form.between) + r"(?=\w)")):
                break
        self._expect(_loosely(form.closing))

    def _pairs(self, name: str, pairs: Pairs) -> dict[str, Any]:
        odd = (re.escape(key) for key in _names(self._schemas.get(name)) if re.search(r"\W", key))
        parameter = f"(?:{'|'.join([*odd, _WORD])})(?={_loosely(pairs.after_key)})"
        key = f"(?={parameter})"
        ends = "|".join(_loosely(end) for end in (self._form.closing, self._form.between) if end)
        if not self._take(_loosely(pairs.before) + key):
            self._expect(f"{_loosely(pairs.none)}(?={ends})")
            return {}
        more, last = _loosely(pairs.separator) + key, f"{_loosely(pairs.after)}(?={ends})"
        after_value = re.compile(f"{_loosely(pairs.after_value)}(?={more}|{last})")
        arguments = {}
        while True:
            named = self._expect(parameter)
            self._expect(_loosely(pairs.after_key))
            arguments[named] = self._value(after_value, pairs.quotes)
            if not self._take(more):
                self._expect(last)
                return arguments

    def _value(self, ending: re.Pattern[str], quotes: tuple[str, str]) -> Any:
        """What looks like the value's end may lie inside it, so the first that parses is taken."""
        for end in ending.finditer(self.rest):
            written = self.rest[: end.start()]
            with suppress(ValueError):
                value = literal(written, quotes) if quotes[0] else Bare(written)
                self.rest = self.rest[end.end() :]
                return value
        raise ValueError("a value never ends")

    def _json(self) -> Any:
        text = self.rest.lstrip()
        value, end = _JSON.raw_decode(text)
        self.rest = text[end:]
        return value

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.match(pattern, self.rest):
            self.rest = self.rest[found.end() :]
        return found

    def _expect(self, pattern: str) -> str:
        if not (found := self._take(pattern)):
            raise ValueError("the call is malformed")
        return found[0]


def _names(schema: Any) -> Iterator[str]:
    """Of the properties, anywhere in it."""
    if isinstance(schema, Mapping) and isinstance(schema.get("properties"), Mapping):
        yield from map(str, schema["properties"])
    if isinstance(schema, Mapping | list):
        for each in schema.values() if isinstance(schema, Mapping) else schema:
            yield from _names(each)


def literal(written: str, quotes: tuple[str, str] = ("", "")) -> Any:
    """A value in JSON, in Python, or with tags for quotes and keys that have none."""
    if len(quotes[0]) > 1:
        tagged = rf"{re.escape(quotes[0])}(.*?){re.escape(quotes[1])}"
        pattern = rf'{tagged}|"(?:\\.|[^"\\])*"|({_WORD})(?=\s*:)'
        written = re.sub(
            pattern,
            lambda m: json.dumps(m[m.lastindex]) if m.lastindex else m[0],
            written,
            flags=re.S,
        )
    try:
        return _JSON.decode(written)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(written.strip())
        if isinstance(value, tuple) and not written.lstrip().startswith("("):
            raise ValueError("a comma makes no list")
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None
