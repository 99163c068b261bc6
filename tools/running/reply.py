"""A reply as it comes: its text, cut at a stop string, and its tool calls."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any, Self

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import RefusalError
from npuc.runtime.decoding import Logprob, Record
from npuc.runtime.stops import Watch
from npuc.tools.assistant.call_parsing import ToolCall, parse_calls
from npuc.tools.assistant.constraints import Constraints
from npuc.tools.assistant.toolbox import Toolbox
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
        constraints: Constraints,
    ) -> None:
        self._settings, self._constraints = settings, constraints
        self._source, self._toolbox = tokens, prompt.toolbox
        marks = self._toolbox.form.tags() if self._toolbox else ()
        continued = () if prompt.is_chat else prompt.tokens
        self._stream = tokenizer.stream(continued, marks) if tokenizer else None
        self._stops = Watch(settings.stop)
        self._calls = _CallWatch(self._toolbox) if self._toolbox else None
        self.record, self._text, self._seen = record, "", 0
        self.prompt_tokens, self.dropped = len(prompt.tokens), prompt.dropped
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

    def _add(self, text: str) -> None:
        self._text += self._calls.push(text) if self._calls else text

    def _end_text(self) -> None:
        if self._stream is None:
            return
        self._add(self._stops.push(self._stream.finish()))
        self._add("" if self._stops.has_found else self._stops.held)
        self._stream, rest = None, ""
        if self._calls and (toolbox := self._toolbox):
            calls, rest = parse_calls(self._calls.held, toolbox.form, toolbox.allowed)
            calls = calls if toolbox.in_parallel else calls[:1]
            self.tool_calls = [self._constraints.read(call, toolbox) for call in calls]
            self._text += rest
        if self._settings.is_constrained:
            self.fault = next(filter(None, self._faults(rest)), None)
        if self.fault and self.stop not in _CUT_SHORT:
            self.tool_calls = []
            raise self.failure()

    def _faults(self, unread: str) -> Iterator[str | None]:
        toolbox, schema = self._toolbox, self._settings.json_schema
        if toolbox and (self.tool_calls or toolbox.is_required or schema is None):
            is_begun = unread.lstrip().startswith(toolbox.form.marker or toolbox.form.opening)
            if is_begun or (unread if self.tool_calls else toolbox.is_required):
                yield "a tool call is unfinished or malformed"
            for call in self.tool_calls:
                fault = self._constraints.fault(toolbox.allowed[call["name"]], call["arguments"])
                yield fault and f"in the call of '{call['name']}', {fault}"
        else:
            yield self._constraints.fault(schema, self._text)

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
        return {"role": "assistant", "content": self.text} | (
            {"tool_calls": calls} if calls else {}
        )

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


class _CallWatch:
    """Holds back the text from where calls may begin, and the white space before that."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._form, self._space = toolbox.form, ""
        self._watch = Watch([self._form.marker] if self._form.marker else [])
        self._may_be_unmarked = self._form.marker is None

    def push(self, text: str) -> str:
        if self._may_be_unmarked and text.strip():
            self._may_be_unmarked = False
            self._watch.has_found = text.lstrip()[0] == self._form.opening[0]
        passed = self._space + self._watch.push(text)
        self._space = passed[len(passed.rstrip()) :]
        return passed.rstrip()

    @property
    def held(self) -> str:
        return self._space + self._watch.held
