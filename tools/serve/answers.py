"""A reply in OpenAI's forms: whole, or as the chunks of a stream."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

from npuc.tools.running.reply import Reply

Document: TypeAlias = dict[str, Any]


class CompletionAnswer:
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str) -> None:
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, reply: Reply) -> Document:
        choice = _choice(self._content(reply), _finish_reason(reply))
        return self._head | {"object": self.kind, "choices": [choice], "usage": _usage(reply)}

    def opening(self) -> Iterator[Document]:
        return iter(())

    def piece(self, text: str) -> Document:
        return self._chunk(self._delta(text))

    def closing(self, reply: Reply, with_usage: bool) -> Iterator[Document]:
        yield self._chunk(self._delta(""), _finish_reason(reply))
        if with_usage:
            yield self._chunk({}) | {"choices": [], "usage": _usage(reply)}

    def _content(self, reply: Reply) -> Document:
        return {"text": reply.text}

    def _delta(self, text: str) -> Document:
        return {"text": text}

    def _chunk(self, content: Document, finish_reason: str | None = None) -> Document:
        return self._head | {
            "object": self.chunk_kind,
            "choices": [_choice(content, finish_reason)],
        }


class ChatAnswer(CompletionAnswer):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Document]:
        yield self._chunk({"delta": {"role": "assistant", "content": ""}})

    def closing(self, reply: Reply, with_usage: bool) -> Iterator[Document]:
        for index, call in enumerate(_calls(reply)):
            yield self._chunk({"delta": {"tool_calls": [{"index": index, **call}]}})
        yield from super().closing(reply, with_usage)

    def _content(self, reply: Reply) -> Document:
        message: Document = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": _calls(reply)}
        return {"message": message}

    def _delta(self, text: str) -> Document:
        return {"delta": {"content": text} if text else {}}


def _choice(content: Document, finish_reason: str | None) -> Document:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _calls(reply: Reply) -> list[Document]:
    calls: list[Document] = reply.message.get("tool_calls", [])
    for function in (call["function"] for call in calls):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return calls


def _finish_reason(reply: Reply) -> str:
    if reply.stop in ("max_tokens", "context"):
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: Reply) -> Document:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": len(reply.tokens),
        "total_tokens": reply.prompt_tokens + len(reply.tokens),
        "prompt_tokens_details": {"cached_tokens": reply.prompt_tokens - reply.record.prefilled},
    }
