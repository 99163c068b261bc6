"""Keeping a reply to a JSON schema or to a tool call.

libnpuc limits the time that a schema may take, but cannot stop llguidance, or limit its memory. A
server's schemas are strangers', so here the library's mask runs in a sandbox, behind worker.py.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from npuc.ir.sandbox import Sandbox, StoppedError
from npuc.runtime.decoding import Mask
from npuc.tools.assistant.brief import Brief
from npuc.tools.assistant.brief import SchemaError as SchemaError

CPU_SECONDS = 3
_LOADING_SECONDS = 60
_MEMORY = 4 << 30


class Constraints:
    """Of one model, whose replies take turns. Its process starts when it is first needed."""

    def __init__(self) -> None:
        self._sandbox = Sandbox("npuc.tools.assistant.worker", _MEMORY)
        self._loaded: Tokenizer | None = None

    def close(self) -> None:
        self._sandbox.close()

    def mask(self, tokenizer: Tokenizer, vocabulary: int, brief: Brief) -> Mask:
        if self._loaded != tokenizer or not self._sandbox.is_running:
            words = (tokenizer.definition, vocabulary, sorted(tokenizer.stop_tokens))
            self._call("load_vocabulary", *words, limit=_LOADING_SECONDS)
            self._loaded = tokenizer
        self._call("begin", brief.terms, brief.prompt_end)
        seen = 0

        def allowed(reply: Sequence[int]) -> bytes | None:
            nonlocal seen
            bits, seen = self._call("allowed_after", [*map(int, reply[seen:])]), len(reply)
            return None if bits is None else base64.b64decode(bits)

        return allowed

    def _call(self, function: str, *arguments: Any, limit: int = CPU_SECONDS) -> Any:
        if not self._sandbox.is_running:
            self._loaded = None
        try:
            return self._sandbox.call(function, *arguments, cpu_seconds=limit)
        except InputError as error:
            if f"limit of {limit} seconds" in error.diagnostics[0].message:
                self._sandbox.close()  # llguidance may still be at work there
            raise SchemaError(*error.diagnostics) from None
        except StoppedError:
            limits = f"{limit} seconds or {_MEMORY >> 30} GiB"
            raise SchemaError(
                f"the schema needs more than the limit of {limits}", help="make it simpler"
            ) from None
