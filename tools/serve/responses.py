"""OpenAI's /v1/responses. A request is turned into a chat's, and the reply into items."""

from __future__ import annotations

import itertools
import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import Field

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.tools.running.reply import Reply
from npuc.tools.serve.answers import (
    Answer,
    Document,
    cached_tokens,
    calls_of,
    is_cut_short,
    parts_of,
)
from npuc.tools.serve.errors import ApiError
from npuc.tools.serve.requests import Chat, Effort, Fields, Strict

KEPT_BYTES = 64 << 20
_Included = Literal["message.output_text.logprobs", "reasoning.encrypted_content"]


class Store:
    """The latest responses, each with the messages up to it. It is only ever in memory."""

    def __init__(self) -> None:
        self._kept: dict[str, str] = {}

    def add(self, response: Document, messages: list[Document]) -> None:
        self._kept[response["id"]] = json.dumps({"response": response, "messages": messages})
        total = 0
        for id_, text in reversed([*self._kept.items()]):
            if (total := total + len(text)) > KEPT_BYTES:
                self._kept.pop(id_, None)

    def find(self, id_: str, *, forget: bool = False) -> Document:
        if (text := (self._kept.pop if forget else self._kept.get)(id_, None)) is None:
            cause = f"only the latest {KEPT_BYTES >> 20} MiB of stored responses are kept"
            raise ApiError(404, f"there is no response '{id_:.80}': {cause}", code="not_found")
        found: Document = json.loads(text)
        return found


class _Text(Strict):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Strict):
    effort: Effort | None = None
    summary: str | None = None


class Asking(Fields):
    setting_names = Chat.setting_names

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[_Included] | None = None
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    store: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    def messages(self, store: Store) -> list[Document]:
        """The chat so far. An earlier response's instructions are not part of it."""
        earlier = self.previous_response_id
        given = self.input
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return _with_items(store.find(earlier)["messages"] if earlier else [], items)

    def as_chat(self, messages: list[Document]) -> Chat:
        form = dict(self.text.format or {}) if self.text else {}
        if form.get("type") == "json_schema":
            form = {"type": form.pop("type"), "json_schema": form}
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        is_scored = "message.output_text.logprobs" in (self.include or ())
        fields = (self.model_extra or {}) | {
            "messages": system + messages,
            "max_completion_tokens": self.max_output_tokens,
            "response_format": form or None,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "logprobs": is_scored,
            "top_logprobs": self.top_logprobs if is_scored else None,
            "stream": self.stream,
            "drop_turns": None if self.truncation is None else self.truncation == "auto",
        }
        return Chat.read(json.dumps(fields).encode())


def _with_items(messages: list[Document], items: Iterable[Document]) -> list[Document]:
    """A turn's reasoning, text and calls are items of their own, and become one message."""

    def turn() -> Document:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match {"type": "message"} | item:
            case {"type": "message", "role": str(role), "content": content}:
                is_begun = messages and role == "assistant" and "content" not in messages[-1]
                if not is_begun:
                    messages.append({"role": role})
                messages[-1]["content"] = _content(content)
            case {"type": "function_call", "call_id": id_, "name": name, "arguments": arguments}:
                function = {"name": name, "arguments": arguments}
                turn().setdefault("tool_calls", []).append({"id": id_, "function": function})
            case {"type": "function_call_output", "call_id": id_, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id_, "content": _content(output)})
            case {"type": "reasoning", "content": [{"text": str(text)}]}:
                messages.append({"role": "assistant", "reasoning_content": text})
            case {"type": "reasoning"}:
                pass  # another server's, which only that one can read
            case {"type": kind}:
                known = "a whole message, function_call, function_call_output or reasoning"
                raise ApiError(400, f"an item of type {kind!r:.60} is not {known}", "input")
    return messages


def _content(content: Any) -> Any:
    def part(given: Any) -> Any:
        match given:
            case {"type": "input_text" | "output_text"}:
                return {"type": "text", "text": given.get("text")}
            case {"type": "input_image", "image_url": url}:
                return {
                    "type": "image_url",
                    "image_url": {"url": url, "detail": given.get("detail")},
                }
        return given

    return [*map(part, content)] if isinstance(content, list) else content


class ResponseAnswer(Answer):
    prefix = "resp_"

    def __init__(self, model: str, tokenizer: Tokenizer, asked: Asking, store: Store) -> None:
        self._asked, self._store, self._messages = asked, store, asked.messages(store)
        self._output, self._numbers = list[Document](), itertools.count()
        self._reasoning_tokens = 0
        super().__init__(model, tokenizer, asked.as_chat(self._messages))

    def whole(self, replies: Iterable[Reply]) -> Document:
        *_, (_, last) = self._changes(*replies)
        response: Document = last["response"]
        return response

    def events(self, replies: Iterable[Reply]) -> Iterator[str]:
        return itertools.starmap(self._event, self._changes(*replies))

    def last_event(self, error: ApiError | None) -> str:
        if error is None:
            return ""
        cause = {"code": error.code or "server_error", "message": str(error)}
        failed = self._response("failed") | {"error": cause}
        return self._event("failed", {"response": failed, **error.document()})

    def _event(self, kind: str, fields: Document) -> str:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: {json.dumps(event)}\n\n"

    def _changes(self, reply: Reply) -> Iterator[tuple[str, Document]]:
        for kind in ("created", "in_progress"):
            yield kind, {"response": self._response("in_progress")}
        for kind, of_kind in itertools.groupby(self._pieces(reply), lambda piece: piece[0]):
            yield from self._text_item(kind, of_kind, reply)
        if not self._output and not reply.tool_calls:
            yield from self._text_item("output_text", (), reply)
        for call in calls_of(reply):
            yield from self._call_item(call["id"], **call["function"])

        status = "incomplete" if is_cut_short(reply) else "completed"
        response = self._response(status) | {"usage": _usage(reply, self._reasoning_tokens)}
        if is_cut_short(reply):
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if response["store"] and reply.stop != "cancelled":
            self._store.add(response, _with_items(self._messages, self._output))
        yield status, {"response": response}

    def _pieces(self, reply: Reply) -> Iterator[tuple[str, str, list[Document]]]:
        for part in parts_of(reply):
            if part.reasoning:
                self._reasoning_tokens = len(reply.tokens)
                yield "reasoning_text", part.reasoning, []
            if part.text:
                yield "output_text", part.text, self.listed(part.logprobs)

    def _text_item(
        self, kind: str, pieces: Iterable[tuple[str, str, list[Document]]], reply: Reply
    ) -> Iterator[tuple[str, Document]]:
        part: Document = {"type": kind, "text": ""}
        if is_answer := kind == "output_text":
            item = _item("msg", type="message", role="assistant", content=[])
            part |= {"annotations": [], "logprobs": []}
        else:
            item = _item("rs", type="reasoning", summary=[], content=[])
        index = {"output_index": len(self._output)}
        place = index | {"item_id": item["id"], "content_index": 0}
        yield "output_item.added", index | {"item": item}
        yield "content_part.added", place | {"part": part}
        text, logprobs = "", list[Document]()
        for _, piece, scored in pieces:
            text, logprobs = text + piece, logprobs + scored
            yield f"{kind}.delta", place | {"delta": piece, "logprobs": scored}
        part = part | {"text": text} | ({"logprobs": logprobs} if is_answer else {})
        yield f"{kind}.done", place | {"text": text, "logprobs": logprobs}
        yield "content_part.done", place | {"part": part}
        status = "incomplete" if is_cut_short(reply) else "completed"
        yield self._done(item | {"content": [part], "status": status})

    def _call_item(self, id_: str, name: str, arguments: str) -> Iterator[tuple[str, Document]]:
        item = _item("fc", type="function_call", call_id=id_, name=name, arguments="")
        index: Document = {"output_index": len(self._output)}
        place = index | {"item_id": item["id"]}
        yield "output_item.added", index | {"item": item}
        yield "function_call_arguments.delta", place | {"delta": arguments}
        yield "function_call_arguments.done", place | {"name": name, "arguments": arguments}
        yield self._done(item | {"arguments": arguments, "status": "completed"})

    def _done(self, item: Document) -> tuple[str, Document]:
        self._output.append(item)
        return "output_item.done", {"output_index": len(self._output) - 1, "item": item}

    def _response(self, status: str) -> Document:
        asked = self._asked.model_dump(exclude_none=True)
        told = ("instructions", "previous_response_id", "max_output_tokens", "reasoning", "text")
        usual = dict.fromkeys((*told, "temperature", "top_p", "error", "incomplete_details"))
        usual |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        usual |= {"store": True, "metadata": {}, "usage": None}
        return {name: asked.get(name, value) for name, value in usual.items()} | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [*self._output],
        }


def _item(prefix: str, **fields: Any) -> Document:
    return {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields}


def _usage(reply: Reply, reasoning_tokens: int) -> Document:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens(reply), "cache_write_tokens": 0},
        "output_tokens": len(reply.tokens),
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": reply.prompt_tokens + len(reply.tokens),
    }
