"""Replies in the forms of OpenAI's completions and chats: whole, or as the chunks of a stream."""

from __future__ import annotations

import functools
import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.runtime.decoding import Logprob
from npuc.targets.text.tokenizer import token_spellings
from npuc.tools.running.reply import Reply
from npuc.tools.serve.errors import ApiError
from npuc.tools.serve.requests import Body, Completion

Document: TypeAlias = dict[str, Any]
_spellings = functools.lru_cache(maxsize=8)(token_spellings)


class Part(NamedTuple):
    """Of a reply: all of it, or what was added since the last part."""

    reasoning: str = ""
    text: str = ""
    logprobs: Sequence[Logprob] = ()

    @staticmethod
    def of(reply: Reply) -> Part:
        return Part(reply.reasoning, reply.text, reply.logprobs)


def parts_of(reply: Reply) -> Iterator[Part]:
    """Makes the reply. A token that shows nothing yet is told with the next that does."""
    told = Part()

    def news() -> Part:
        now: list[Any] = [*Part.of(reply)]
        return Part(*(whole[len(before) :] for whole, before in zip(now, told, strict=True)))

    for _ in reply.stream_tokens():
        if (part := news()).reasoning or part.text:
            told = Part.of(reply)
            yield part
    if any(part := news()):
        yield part


class Answer:
    """To one request. Its replies come in the order of its prompts, `n` for each."""

    prefix: str

    def __init__(self, model: str, tokenizer: Tokenizer, body: Body) -> None:
        self.model, self.tokenizer, self.body = model, tokenizer, body
        self.id, self.created = f"{self.prefix}{secrets.token_hex(12)}", int(time.time())

    def whole(self, replies: Iterable[Reply]) -> Document:
        raise NotImplementedError

    def events(self, replies: Iterable[Reply]) -> Iterator[str]:
        raise NotImplementedError

    def last_event(self, error: ApiError | None) -> str:
        raise NotImplementedError

    def spelling(self, token: int) -> bytes:
        return _spellings(self.tokenizer).get(token, b"")

    def token_text(self, token: int) -> str:
        """As OpenAI writes it, also where it is only a part of a character."""
        try:
            return self.spelling(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelling(token))

    def listed(self, logprobs: Iterable[Logprob]) -> list[Document]:
        """The form of chats and responses, which leaves out the token that ends a reply."""

        def one(token: int, logprob: float) -> Document:
            text, spelling = self.token_text(token), self.spelling(token)
            return {"token": text, "logprob": logprob, "bytes": [*spelling]}

        return [
            one(token, logprob) | {"top_logprobs": [one(*other) for other in likeliest.items()]}
            for token, logprob, likeliest in logprobs
            if token not in self.tokenizer.stop_tokens
        ]


class CompletionAnswer(Answer):
    prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def whole(self, replies: Iterable[Reply]) -> Document:
        done = [reply.finish() for reply in replies]
        choices = [
            _choice(index, self._content(index, reply, Part.of(reply), None), _finish_reason(reply))
            for index, reply in enumerate(done)
        ]
        return self._document(self.kind, choices) | {"usage": self._usage(done)}

    def events(self, replies: Iterable[Reply]) -> Iterator[str]:
        done = []
        for index, reply in enumerate(replies):
            for delta in self._deltas(index, reply):
                yield _event(self._document(self.chunk_kind, [_choice(index, delta)]))
            last = _choice(index, self._nothing(), _finish_reason(reply))
            yield _event(self._document(self.chunk_kind, [last]))
            done.append(reply)
        if self.body.wants_usage:
            yield _event(self._document(self.chunk_kind, []) | {"usage": self._usage(done)})

    def last_event(self, error: ApiError | None) -> str:
        return (_event(error.document()) if error else "") + "data: [DONE]\n\n"

    def _deltas(self, index: int, reply: Reply) -> Iterator[Document]:
        offset = None
        for part in parts_of(reply):
            yield (content := self._content(index, reply, part, offset))
            offset = (offset or 0) + len(content["text"])
        if offset is None and (content := self._content(index, reply, Part(), None))["text"]:
            yield content

    def _nothing(self) -> Document:
        return {"text": ""}

    def _content(self, index: int, reply: Reply, part: Part, offset: int | None) -> Document:
        """`offset` is how much text has gone before, or None at the start of a choice."""
        assert isinstance(self.body, Completion)
        text, scored = part.text, list[tuple[int, float | None, dict[int, float] | None]]()
        if offset is None and self.body.echo:
            prompt = self.body.given_prompts()[index // self.body.replies_a_prompt]
            is_text = isinstance(prompt, str)
            text = (prompt if is_text else self.tokenizer.decode(prompt, with_special=True)) + text
            first = (self.tokenizer.encode(prompt) if is_text else prompt)[0]
            scored += [(first, None, None), *reply.prompt_logprobs]
        if self.body.logprobs is None:
            return {"text": text}
        # A stop token stays in: harnesses ask for one token after their text, and cut it off.
        scored += part.logprobs
        logprobs = {
            "tokens": [self.token_text(token) for token, _, _ in scored],
            "token_logprobs": [logprob for _, logprob, _ in scored],
            "top_logprobs": [self._likeliest(*each) for each in scored],
            "text_offset": [*self._offsets([t for t, _, _ in scored], text, offset or 0)],
        }
        return {"text": text, "logprobs": logprobs}

    def _likeliest(
        self, token: int, logprob: float | None, others: dict[int, float] | None
    ) -> dict[str, float] | None:
        if logprob is None or others is None:
            return None
        # Where two tokens read alike, the likelier is written last and stays.
        pairs = reversed([*others.items(), (token, logprob)])
        return {self.token_text(each): value for each, value in pairs}

    def _offsets(self, tokens: list[int], text: str, first: int) -> Iterator[int]:
        """In characters. A token that the text doesn't show, such as a start token, takes none."""
        spelt, at, characters = text.encode(), 0, first
        for token in tokens:
            yield characters
            for piece in (spelling := self.spelling(token), spelling.removeprefix(b" ")):
                if spelt.startswith(piece, at):
                    at += len(piece)
                    characters += sum(byte & 0xC0 != 0x80 for byte in piece)
                    break

    def _document(self, kind: str, choices: list[Document]) -> Document:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _usage(self, replies: Sequence[Reply]) -> Document:
        firsts = replies[:: self.body.replies_a_prompt]
        read = sum(reply.prompt_tokens for reply in firsts)
        written = sum(len(reply.tokens) for reply in replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(map(cached_tokens, firsts))},
        }


class ChatAnswer(CompletionAnswer):
    prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _deltas(self, index: int, reply: Reply) -> Iterator[Document]:
        yield {"delta": {"role": "assistant", "content": ""}}
        for part in parts_of(reply):
            texts = {"reasoning_content": part.reasoning, "content": part.text}
            yield {"delta": {k: v for k, v in texts.items() if v}, **self._logprobs(part)}
        for number, call in enumerate(calls_of(reply)):
            yield {"delta": {"tool_calls": [{"index": number, **call}]}}

    def _nothing(self) -> Document:
        return {"delta": {}}

    def _content(self, index: int, reply: Reply, part: Part, offset: int | None) -> Document:
        message: Document = {"role": "assistant", "content": part.text, "refusal": None}
        if part.reasoning:
            message["reasoning_content"] = part.reasoning
        if reply.tool_calls:
            message |= {"content": part.text or None, "tool_calls": calls_of(reply)}
        return {"message": message, **self._logprobs(part)}

    def _logprobs(self, part: Part) -> Document:
        scored = {"content": self.listed(part.logprobs), "refusal": None}
        return {"logprobs": scored} if self.body.logprobs else {}


def calls_of(reply: Reply) -> list[Document]:
    calls: list[Document] = reply.message.get("tool_calls", [])
    for function in (call["function"] for call in calls):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return calls


def cached_tokens(reply: Reply) -> int:
    return reply.prompt_tokens - reply.record.prefilled if reply.record.prefilled else 0


def is_cut_short(reply: Reply) -> bool:
    return reply.stop in ("max_tokens", "context")


def _choice(index: int, content: Document, finish_reason: str | None = None) -> Document:
    return {"index": index, "logprobs": None, **content, "finish_reason": finish_reason}


def _finish_reason(reply: Reply) -> str:
    return "length" if is_cut_short(reply) else "tool_calls" if reply.tool_calls else "stop"


def _event(document: Document) -> str:
    return f"data: {json.dumps(document)}\n\n"
