"""What a reply is asked for besides text. libnpuc does the work, behind `host/assistant.c`."""

from __future__ import annotations

import ctypes
import functools
import json
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_void_p
from typing import Any, NamedTuple, TypedDict

from npuc.importers.tokenizers.chat import Message
from npuc.ir.diagnostics import InputError
from npuc.runtime.binding import last_error, native
from npuc.runtime.device.engine import engine_path


class SchemaError(InputError):
    """A schema cannot be enforced, which may show only once its reply is under way."""


class ToolCall(TypedDict):
    id: str
    name: str
    arguments: dict[str, Any]


class Terms(NamedTuple):
    """The library's settings of these names, after the model's format."""

    format: str = "{}"
    tools: str | None = None
    tool_choice: str | None = None
    json_schema: str | None = None
    single_call: bool = False


class News(NamedTuple):
    reasoning: str
    text: str
    fault: str | None = None
    calls: Sequence[ToolCall] = ()


@functools.cache
def _engine() -> c_void_p:
    return c_void_p(ctypes.CDLL(str(engine_path()))._handle)


def as_json(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} must be JSON: {error}") from None


def encoded(text: str) -> bytes:
    """Half of a surrogate pair becomes an escape, as JSON has them."""
    return text.encode(errors="backslashreplace")


class Brief:
    """It follows one reply. `prompt_end` shows whether the template has opened its reasoning."""

    def __init__(self, terms: Terms, prompt_end: str = "") -> None:
        self.terms, self.prompt_end = terms, prompt_end
        make = native().npuc_host_assistant
        make.restype = c_void_p
        self.handle = c_void_p(make())
        weakref.finalize(self, native().npuc_host_dismiss, self.handle)
        texts = (None if text is None else encoded(text) for text in terms[:4])
        engine = _engine() if terms.tools or terms.json_schema else None
        facts = self._ask("brief", *texts, terms.single_call, engine)
        self.tags: list[str] = facts["tags"]
        """The special tokens that the reply's text must spell out."""
        self.names: list[str] = facts["names"]
        self.is_constrained: bool = facts["is_constrained"]

    def arranged(self, messages: Sequence[Message]) -> Mapping[str, Any]:
        """The template's `messages`, and its `tools` if it is to list them."""
        variables: Mapping[str, Any] = self._ask("arrange", encoded(as_json(messages, "messages")))
        return variables

    def hear(self, text: str | None) -> News:
        """What more of the reply's text releases. None says that it has ended."""
        end, more = encoded(self.prompt_end), None if text is None else encoded(text)
        *news, message = self._ask("hear", end, len(end), more, len(more or ""), kind=SchemaError)
        listed = json.loads(message)["tool_calls"] if message else ()
        calls: list[Any] = [{"id": call["id"], **call["function"]} for call in listed]
        return News(*news)._replace(calls=calls)

    def call(self, name: str, *arguments: Any, kind: type[InputError] = InputError) -> None:
        if getattr(native(), f"npuc_host_{name}")(self.handle, *arguments):
            raise kind(last_error())

    def _ask(self, name: str, *arguments: Any, kind: type[InputError] = InputError) -> Any:
        self.call(name, *arguments, byref(answer := c_char_p()), kind=kind)
        return json.loads(answer.value or "")
