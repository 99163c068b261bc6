"""A bundle's tokenizer, and prompts as its tokens."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from npuc.dialects.model.ports import Pixels
from npuc.importers.tokenizers.chat import Message
from npuc.importers.tokenizers.formats import format_of
from npuc.importers.tokenizers.tokenizer import FILES as TOKENIZER_FILES
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.assistant.brief import Brief
from npuc.tools.running.seeing import Image, take_images
from npuc.tools.running.settings import Settings

_ENDING = 32
"""So many of a prompt's last tokens hold whatever opens a reply's reasoning."""


@attrs.frozen
class Prompt:
    tokens: list[int]
    is_chat: bool = False
    brief: Brief | None = None
    """None if the reply is all text."""
    dropped: int = 0
    """The messages that were left out, from the first after the system's."""
    images: Sequence[Array] = attrs.field(default=(), eq=False, repr=False)


def load_tokenizer(bundle: Bundle) -> Tokenizer | None:
    if TOKENIZER_FILES[0] not in bundle.manifest.files:
        return None
    bundle.check(TOKENIZER_FILES)
    return Tokenizer.load(bundle.path)


def encode_prompt(
    prompt: Any,
    tokenizer: Tokenizer | None,
    settings: Settings,
    context: int,
    port: Pixels | None = None,
) -> Prompt:
    """`port` is the one by which the model takes images, if it has one."""
    is_ids = not isinstance(prompt, str) and not any(isinstance(item, Mapping) for item in prompt)
    if tokenizer is None:
        if is_ids and not (settings.stop or settings.json_schema is not None):
            return _without_template([int(token) for token in prompt], settings)
        raise InputError(
            "the model has no tokenizer, so it cannot take text",
            help="put tokenizer.json beside its weights, and compile it again",
        )
    if is_ids:
        return _without_template([int(token) for token in prompt], settings)
    if isinstance(prompt, str) and (settings.raw or tokenizer.chat_template is None):
        if not settings.raw:
            remarks.warn("the model has no chat template, so it continues the prompt as with --raw")
        return _without_template(tokenizer.encode(prompt), settings)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages, images = take_images([*map(_checked, messages)], port, settings.max_tiles)
    return _encode_chat(messages, images, tokenizer, settings, context)


def _without_template(tokens: list[int], settings: Settings) -> Prompt:
    if settings.tools or settings.template_variables:
        unused = "tools" if settings.tools else "template variables"
        raise InputError(f"{unused} go through the chat template, which this prompt does not")
    return Prompt(tokens, brief=None if settings.json_schema is None else settings.brief())


def _checked(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError('each message must be like {"role": "user", "content": "Hello"}')
    return {**message, "content": ""} if message.get("content") is None else message


def _encode_chat(
    messages: Sequence[Message],
    images: Sequence[Image],
    tokenizer: Tokenizer,
    settings: Settings,
    context: int,
) -> Prompt:
    offers_tools = bool(settings.tools) and settings.tool_choice != "none"
    uses_tools = offers_tools or any(m["role"] == "tool" or m.get("tool_calls") for m in messages)
    form = format_of(tokenizer, with_calls=uses_tools)
    brief = settings.brief(form) if form or settings.json_schema is not None else None
    if offers_tools and form["calls"]["needs_explaining"]:
        remarks.warn(
            "the model's chat template has no tool calls, so npuc describes the tools in the "
            "system message; a model that was not trained on them may ignore them"
        )
    opening = next(
        (n for n, each in enumerate(messages) if each["role"] != "system"), len(messages)
    )

    def images_from(first: int) -> list[Image]:
        return [image for image in images if not opening <= image.message < first]

    @functools.cache
    def starting_at(first: int) -> list[int]:
        kept = [*messages[:opening], *messages[first:]]
        variables = dict(settings.template_variables or {})
        if brief and uses_tools:
            variables |= brief.arranged(kept)
        texts, mark = [each.text for each in images_from(first)], images[0].mark if images else ""
        return tokenizer.encode_chat(
            variables.pop("messages", kept), variables=variables, images=texts, mark=mark
        )

    first, room = opening, context - min(settings.max_tokens, context // 4)
    turns = [n for n in range(opening + 1, len(messages)) if messages[n]["role"] == "user"]
    if settings.drop_turns and turns and len(starting_at(first)) > room:
        # What is left must be read again, so enough goes to make room for several more turns.
        fits = bisect.bisect(
            turns[:-1], False, key=lambda n: len(starting_at(n)) <= room - context // 4
        )
        first = turns[fits]
    tokens = starting_at(first)
    if brief:
        brief.prompt_end = tokenizer.decode(tokens[-_ENDING:], with_special=True)
    pixels = [image.pixels for image in images_from(first)]
    return Prompt(tokens, True, brief, first - opening, pixels)
