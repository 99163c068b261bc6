"""Keeping a reply to a JSON schema or to a tool call, and checking that it was.

A schema can take any time to compile or to validate, or crash the library that reads it. So all of
that is done in a sandbox, by worker.py.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from npuc.ir.sandbox import Sandbox, StoppedError
from npuc.tools.assistant.call_parsing import Bare, ToolCall
from npuc.tools.assistant.toolbox import Toolbox

CPU_SECONDS = 3
_LOADING_SECONDS = 60
_MEMORY = 4 << 30


class SchemaError(InputError):
    """A schema cannot be enforced, which may show only once its reply is under way."""


class Constraints:
    """Of one model, whose replies take turns. Its process starts when it is first needed."""

    def __init__(self) -> None:
        self._sandbox = Sandbox("npuc.tools.assistant.worker", _MEMORY)
        self._loaded: Tokenizer | None = None

    def close(self) -> None:
        self._sandbox.close()

    def mask(
        self, tokenizer: Tokenizer, vocabulary: int, schema: Any, toolbox: Toolbox | None
    ) -> Callable[[Sequence[int]], bytes | None]:
        """Gives the tokens that may follow a reply so far, as a bit for each, or None for all."""
        if not tokenizer.stop_tokens:
            raise InputError("the model has no stop token, so a constrained reply could never end")
        if self._loaded != tokenizer or not self._sandbox.is_running:
            size, stops = max(vocabulary, tokenizer.size), sorted(tokenizer.stop_tokens)
            self._call("load_vocabulary", tokenizer.definition, size, stops, limit=_LOADING_SECONDS)
            self._loaded = tokenizer
        calls, marker, seen = None, None, 0
        if toolbox:
            form = attrs.asdict(toolbox.form)
            calls = {"form": form, "schemas": toolbox.allowed, "in_parallel": toolbox.in_parallel}
            if toolbox.is_required:
                schema = None
            elif schema is None:
                marker = toolbox.form.marker or toolbox.form.opening
        self._call("begin", schema, calls, marker)

        def allowed(reply: Sequence[int]) -> bytes | None:
            nonlocal seen
            bits, seen = self._call("allowed_after", [*map(int, reply[seen:])]), len(reply)
            return None if bits is None else base64.b64decode(bits)

        return allowed

    def read(self, call: ToolCall, toolbox: Toolbox) -> ToolCall:
        """The call, with a value in place of each text that had no quotes."""
        arguments, pairs = call["arguments"], toolbox.form.pairs
        if pairs and (bare := [name for name, v in arguments.items() if isinstance(v, Bare)]):
            schema = toolbox.allowed[call["name"]]
            arguments = self._call("read_bare", schema, arguments, bare, pairs.null)
        return ToolCall(id=call["id"], name=call["name"], arguments=arguments)

    def fault(self, schema: Any, value: str | dict[str, Any]) -> str | None:
        """Why a reply's text, or a call's arguments, do not fit."""
        fault: str | None = self._call("fault", schema, value)
        return fault

    def _call(self, function: str, *arguments: Any, limit: int = CPU_SECONDS) -> Any:
        if not self._sandbox.is_running:
            self._loaded = None
        try:
            return self._sandbox.call(function, *arguments, cpu_seconds=limit)
        except InputError as error:
            raise SchemaError(*error.diagnostics) from None
        except StoppedError:
            limits = f"{limit} seconds or {_MEMORY >> 30} GiB"
            raise SchemaError(
                f"the schema needs more than the limit of {limits}", help="make it simpler"
            ) from None
