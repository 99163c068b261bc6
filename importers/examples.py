"""A user's own task, as a JSON Lines file of chats or of prompts with their completions."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from npuc.importers.tokenizers.chat import Message
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.files import read_text

LARGEST_FILE = 256 << 20
DATE = "2025-06-15"
"""Some chat templates write the date, and a compile or a score must be the same on any day."""
_OPENING = re.compile(r'[\s\[]*\{\s*(?:"[^\n]*?)?"(?:messages|prompt|completion)"\s*:')
_ROLES = ("system", "developer", "user", "assistant", "tool")
_FORMS = (
    'each line is {"messages": [{"role": "user", "content": …}, {"role": "assistant", '
    '"content": …}]}, or {"prompt": …, "completion": …}'
)


@attrs.frozen
class Encoded:
    """An example's prompt and then its answer, which begins at `first`."""

    tokens: list[int]
    first: int


@attrs.frozen
class Example:
    line: int
    prompt: str | tuple[Message, ...]
    answer: str
    variables: Mapping[str, Any] = attrs.field(factory=dict)
    """For the chat template, such as its tools."""

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)

    def encode(self, tokenizer: Tokenizer) -> Encoded:
        """A chat is prompted as `npuc run` would. A pair is one plain text."""
        if isinstance(self.prompt, str):
            prompt, whole = map(tokenizer.encode, (self.prompt, self.prompt + self.answer))
            # The prompt's last token may be part of the answer's first, as a trailing space is.
            pairs = enumerate(zip(prompt, whole, strict=False))
            shared = next((at for at, (alone, joined) in pairs if alone != joined), len(prompt))
            return Encoded(whole, max(shared, 1))
        if tokenizer.chat_template is None:
            raise InputError(
                f"the example on line {self.line} is a chat, and the model has no chat template",
                help='write it as {"prompt": …, "completion": …}',
            )
        prompt = tokenizer.encode_chat(self.prompt, variables=self.variables, date=DATE)
        answer = tokenizer.encode(self.answer, add_special_tokens=False)
        return Encoded([*prompt, *answer], len(prompt))


def holds_examples(text: str, file: Path = Path()) -> bool:
    """Whether what was given as plain text is rather meant as examples."""
    return file.suffix.lower() in (".jsonl", ".ndjson") or bool(_OPENING.match(text))


def read_examples(file: Path) -> list[Example]:
    if file.is_file() and file.stat().st_size > LARGEST_FILE:
        raise InputError(
            f"{file} is larger than {LARGEST_FILE >> 20} MB", help="a few hundred lines are enough"
        )
    examples = []
    for line, record in _records(read_text(file), file):
        try:
            examples.append(_example(line, record))
        except ValueError as error:
            raise _wrong(file, line, str(error)) from None
    if not examples:
        raise InputError(f"{file} holds no examples", help=_FORMS)
    return examples


def split_examples(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Half to calibrate on and half to gate on, each shuffled, with no prompt in both."""

    def key(example: Example) -> int:
        return zlib.crc32(json.dumps(example.prompt, sort_keys=True).encode())

    keys = sorted(set(map(key, examples)))
    if len(keys) < 2:
        raise InputError(
            "it takes at least two different prompts, to calibrate on some and gate on the rest"
        )
    shuffled, middle = sorted(examples, key=key), keys[len(keys) // 2]
    return [e for e in shuffled if key(e) < middle], [e for e in shuffled if key(e) >= middle]


def _records(text: str, file: Path) -> Iterator[tuple[int, Any]]:
    # Not `splitlines`, which also cuts at separators that JSON allows within a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = f"it is not a JSON object on one line ({getattr(error, 'msg', error)})"
                raise _wrong(file, number, cause) from None


def _wrong(file: Path, line: int, cause: str) -> InputError:
    message = f"cannot read this example: {cause}"
    return InputError(Diagnostic(message, place=f"{file}:{line}", help=(_FORMS,)))


def _example(line: int, record: Any) -> Example:
    match record:
        case {"messages": _, "completion": _}:
            raise ValueError("it has both `messages` and a `completion`")
        case {"messages": list(messages)}:
            return _chat(line, messages, record)
        case {"prompt": list(earlier), "completion": list(later)}:
            return _chat(line, [*earlier, *later], record)
        case {"prompt": str(prompt), "completion": str(answer)}:
            if not (prompt and answer.strip()):
                raise ValueError(f"its {'completion' if prompt else 'prompt'} is empty")
            return Example(line, prompt, answer)
        case {"messages": _}:
            raise ValueError("`messages` must be a list")
        case {"prompt": _, "completion": _}:
            raise ValueError("`prompt` and `completion` must both be strings, in quotes")
        case dict():
            raise ValueError(f"its keys are {', '.join(record) or 'none'}")
        case list():
            raise ValueError("it is a list: put each example on a line of its own")
    raise ValueError("it is not a JSON object")


def _chat(line: int, messages: list[Any], record: Mapping[str, Any]) -> Example:
    if len(messages) < 2:
        raise ValueError("a chat needs a prompt and then the assistant's answer")
    tools, variables = record.get("tools") or [], record.get("chat_template_kwargs") or {}
    if not (isinstance(tools, list) and isinstance(variables, dict)):
        raise ValueError("`tools` must be a list, and `chat_template_kwargs` an object")
    *prompt, last = map(_message, messages)
    if last["role"] != "assistant":
        raise ValueError(f"its last message is from '{last['role']}', not 'assistant'")
    if last.get("tool_calls"):
        raise ValueError("its answer has `tool_calls`: put the model's own spelling in `content`")
    if not last["content"].strip():
        raise ValueError("its answer is empty")
    variables |= {"tools": tools} if tools else {}
    return Example(line, tuple(prompt), last["content"].strip(), variables)


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("each message needs a `role`")
    if message["role"] not in _ROLES:
        raise ValueError(f"the role {message['role']!r} is not one of {', '.join(_ROLES)}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise ValueError("each message needs a `content` that is text")
    return {**message, "content": content}
