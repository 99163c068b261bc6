"""A reply as it comes: its reasoning, its text, cut at a stop string, and its tool calls."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any, Self

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import RefusalError
from npuc.runtime.decoding import Logprob, Record
from npuc.runtime.stops import Watch
from npuc.tools.assistant.brief import News, ToolCall
from npuc.tools.running.prompts import Prompt
from npuc.tools.running.settings import Settings

_SHORTER = "or give the schema's strings and arrays a greatest length"
_CUT_SHORT: dict[str | None, tuple[str, str | None]] = {
    "max_tokens": ("at its limit of tokens", f"raise --max-tokens, {_SHORTER}"),
    "context": ("by a full context", f"compile with a larger --context, {_SHORTER}"),
    "cancelled": ("by its caller", None),
    None: ("by the next reply", None),
}
"""The endings that tell a caller that the reply is not whole."""


class InvalidReplyError(RefusalError):
    """A reply does not fit the schema that it was to be kept to."""


class Reply:
    """A generation under way. Iterate over it for text, or over `stream_tokens()` for ids."""

    def __init__(
        self,
        tokens: Generator[int, None, None],
        record: Record,
        tokenizer: Tokenizer | None,
        prompt: Prompt,
        settings: Settings,
    ) -> None:
        self._settings, self._source, self._brief = settings, tokens, prompt.brief
        marks = self._brief.tags if self._brief else ()
        continued = () if prompt.is_chat else prompt.tokens
        self._stream = tokenizer.stream(continued, marks) if tokenizer else None
        self._stops = Watch(settings.stop)
        self.record, self._text, self._seen = record, "", 0
        self.prompt_tokens, self.dropped = len(prompt.tokens), prompt.dropped
        self.reasoning = ""
        """What the model has thought so far, before its answer. It is no part of `text`."""
        self.tool_calls: list[ToolCall] = []
        self.fault: str | None = None
        """Once it has ended: why it does not fit its schema, if it had one."""

    def __iter__(self) -> Iterator[str]:
        shown = len(self._text)
        for _ in self.stream_tokens():
            if len(self._text) > shown:
                yield self._text[shown:]
                shown = len(self._text)
        if len(self._text) > shown:
            yield self._text[shown:]

    def stream_tokens(self) -> Iterator[int]:
        for token in self._source:
            self._seen += 1
            is_stop = self.record.stop == "stop_token" and self._seen == len(self.record.tokens)
            if self._stream and not is_stop:
                self._add(self._stops.push(self._stream.push(token)))
            if self._stops.has_found:
                self._source.close()
                self._end_text()
            yield token
        self._end_text()

    def _add(self, text: str | None) -> News:
        news = self._brief.hear(text) if self._brief else News("", text or "")
        self.reasoning += news.reasoning
        self._text += news.text
        return news

    def _end_text(self) -> None:
        if self._stream is None:
            return
        self._add(self._stops.push(self._stream.finish()))
        self._add("" if self._stops.has_found else self._stops.held)
        self._stream = None
        news = self._add(None)
        self.fault = news.fault
        if self.fault and self.stop not in _CUT_SHORT:
            raise self.failure()
        self.tool_calls = [*news.calls]

    def failure(self) -> InvalidReplyError:
        """The error for its `fault`."""
        if self.stop in _CUT_SHORT or self.stop == "stop_string":
            cause, remedy = _CUT_SHORT.get(self.stop, ("at a stop string", "leave that out"))
            return InvalidReplyError(
                f"the reply was cut short {cause}, so it does not fit its schema", help=remedy
            )
        return InvalidReplyError(f"the reply does not fit its schema: {self.fault}")

    def finish(self) -> Self:
        """Generate the rest."""
        for _ in self.stream_tokens():
            pass
        return self

    def cancel(self) -> None:
        """End it at the next step. Any thread may call this."""
        self.record.is_cancelled = True

    @property
    def text(self) -> str:
        """The text so far."""
        return self._text

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the chat's next message."""
        calls = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in (call.values() for call in self.tool_calls)
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}

    @property
    def tokens(self) -> list[int]:
        """The ids so far, with the stop token if one came."""
        return self.record.tokens[: self._seen]

    @property
    def logprobs(self) -> list[Logprob]:
        """One for each of `tokens`, if the setting of that name is given."""
        first = len(self.prompt_logprobs)
        return self.record.logprobs[first : first + self._seen]

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        """One for each token of the prompt but its first, if the setting of that name is given."""
        return self.record.logprobs[: (self.prompt_tokens - 1) * self._settings.prompt_logprobs]

    @property
    def stop(self) -> str | None:
        """Why it ended: "stop_token", "stop_string", "max_tokens", "context" or "cancelled"."""
        return "stop_string" if self._stops.has_found else self.record.stop

    @property
    def steps(self) -> int:
        """The decode and verify steps so far."""
        return len(self.record.step_rows)
