"""The bodies of OpenAI's requests, checked and turned into a prompt and settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from npuc.ir.options import declared
from npuc.runtime.sampling import Sampling
from npuc.tools.running.settings import TOOL_FIELDS
from npuc.tools.serve.errors import ApiError

# These tell OpenAI how to bill, store or speed up a request, and never change its answer.
_IGNORED = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
]
# These are not implemented, so each may only have the value that does nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "echo": False,
    "background": False,
    "verbosity": "medium",
    "suffix": "",
    "modalities": ["text"],
}
_REUSE_BLOCK = 32
"""Too many tokens to guess at once. A client sees how much of another's prompt it matched."""
MOST_REPLIES = 256
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _Schema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    body: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema", "response_format")
        return self.json_schema.body


class Fields(pydantic.BaseModel):
    """Any request's. A field that is null counts as left out."""

    model_config = Strict.model_config | {"extra": "allow"}
    setting_names: ClassVar[tuple[str, ...]]
    """The fields that are options of the same name, whose own class checks them."""

    model: str | None = None

    @classmethod
    def read(cls, text: bytes) -> Self:
        try:
            body = cls.model_validate_json(text)
        except pydantic.ValidationError as error:
            fault = error.errors(include_input=False)[0]
            place = ".".join(str(part) for part in fault["loc"] if part not in ("str", "int"))
            message = f"{place or 'the body'}: {fault['msg']}"
            raise ApiError(400, message, str(fault["loc"][0]) if place else None) from None
        for name, value in (body.model_extra or {}).items():
            neutral = _NEUTRAL.get(name)
            if (
                value is not None
                and name not in (*_IGNORED, *cls.setting_names)
                and (type(value), value) != (type(neutral), neutral)
            ):
                message = f"'{name}' is not supported, and could change the answer: leave it out"
                raise ApiError(400, message, name, "unsupported_parameter")
        return body


class Body(Fields):
    """What both kinds of request for a reply have."""

    usual_tokens: ClassVar[int | None] = None
    setting_names = (*declared(Sampling), "stop", "logit_bias", "adapter_strength")

    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    response_format: _ResponseFormat | None = None
    n: int | None = Field(None, ge=1, le=MOST_REPLIES)
    logprobs: Any = None

    @property
    def replies_a_prompt(self) -> int:
        return self.n or 1

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def given_prompts(self) -> list[Any]:
        raise NotImplementedError

    def replies(self, settings: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
        """The prompt and the settings of each. A prompt's replies have seeds that count on."""
        prompts, seed = self.given_prompts(), settings.get("seed")
        if (count := len(prompts) * self.replies_a_prompt) > MOST_REPLIES:
            message = f"a request may ask for {MOST_REPLIES} replies, not {count}: split it"
            raise ApiError(400, message, "prompt")
        return [
            (prompt, settings if seed is None else settings | {"seed": (seed + number) % 2**64})
            for prompt in prompts
            for number in range(self.replies_a_prompt)
        ]

    def settings(self, context: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        schema = self.response_format and self.response_format.wanted()
        usual = self.usual_tokens if schema is None else None
        given = self.model_extra or {}
        settings = {name: given.get(name) for name in self.setting_names}
        settings["max_tokens"] = (usual or context) if self.max_tokens is None else self.max_tokens
        settings["json_schema"] = schema
        settings["stop"] = given.get("stop") or None
        if type(seed := given.get("seed")) is int:
            settings["seed"] = seed % 2**64
        if given.get("top_k") == -1:  # how other servers turn it off
            settings["top_k"] = 0
        if given.get("top_p") == 0:  # only the likeliest token is left
            settings |= {"top_p": 1, "top_k": 1}
        return {**defaults, **_without_nulls(settings), "reuse_block": _REUSE_BLOCK}


class Completion(Body):
    usual_tokens = 16

    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Annotated[int | None, BeforeValidator(lambda n: None if n is False else n)] = None
    echo: bool | None = None

    def given_prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or all(isinstance(x, int) for x in self.prompt)
        return [self.prompt] if is_one else [*self.prompt]

    def settings(self, context: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return super().settings(context, defaults) | {
            "raw": True,
            "template_variables": None,
            "logprobs": self.logprobs,
            "prompt_logprobs": bool(self.echo) and self.logprobs is not None,
        }


class _Message(pydantic.BaseModel):
    """Clients send a reply back with all that it came with, so other fields are let by."""

    model_config = pydantic.ConfigDict(strict=True)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"a message from the {self.role} must have content", "messages")
        content: str | list[dict[str, Any]] = self.content or ""
        if isinstance(content, list):
            has_images = any(map(_image_in, content))
            content = [*map(_part_of, content)] if has_images else "".join(map(_text_of, content))
        return _without_nulls(dict(self) | {"tool_calls": self.tool_calls or None}) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": content,
        }


def _image_in(part: dict[str, Any]) -> dict[str, Any] | None:
    match part:
        case {"type": "image_url", "image_url": {"url": str()} as image}:
            return dict(image)
        case {"type": "image_url", "image_url": str(url)}:
            return {"url": url}
        case {"type": "image_url"}:
            raise ApiError(400, "a part of type 'image_url' lacks its url", "messages")
    return None


def _part_of(part: dict[str, Any]) -> dict[str, Any]:
    """It is made anew, since a part in Python may also name a file."""
    if image := _image_in(part):
        return {"type": "image_url", "image_url": {"url": image["url"]}}
    return {"type": "text", "text": _text_of(part)}


def _text_of(part: dict[str, Any]) -> str:
    kind = part.get("type")
    if kind not in ("text", "refusal"):
        raise ApiError(
            400, f"npuc reads text and image_url, and not a part of type {kind!r}", "messages"
        )
    if not isinstance(text := part.get(kind), str):
        raise ApiError(400, f"a part of type '{kind}' lacks its {kind}", "messages")
    return text


class Chat(Body):
    setting_names = (*Body.setting_names, *TOOL_FIELDS, "drop_turns", "max_tiles")

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)

    def images(self) -> list[dict[str, Any]]:
        lists = (each.content for each in self.messages if isinstance(each.content, list))
        return [image for parts in lists for part in parts if (image := _image_in(part))]

    def given_prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def settings(self, context: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        variables = defaults.get("template_variables", {}) | _thinking(self.reasoning_effort)
        details = [image.get("detail") for image in self.images()]
        renamed = {
            "max_tokens": self.max_completion_tokens,
            "template_variables": variables | (self.chat_template_kwargs or {}),
            "max_tiles": 1 if details and all(each == "low" for each in details) else None,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }
        settings = super().settings(context, defaults) | _without_nulls(renamed)
        return settings | _allowed_tools(settings.get("tool_choice"), settings.get("tools", ()))


def _thinking(effort: Effort | None) -> dict[str, Any]:
    """Under each name that chat templates have for it."""
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort not in ("none", "minimal"))
    return switches | {"reasoning_effort": effort} if effort else {}


def _allowed_tools(choice: Any, tools: Any) -> dict[str, Any]:
    """If the choice is a list of some of the tools, the model is told only of those."""
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return {}
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
            listed, names = tools if isinstance(tools, list) else [], [*map(_name_of, allowed)]
            if {*names} <= {*map(_name_of, listed)} - {None}:
                return {"tool_choice": mode, "tools": [t for t in listed if _name_of(t) in names]}
    message = "allowed_tools needs a mode, auto or required, and a list of the request's own tools"
    raise ApiError(400, message, "tool_choice")


def _name_of(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
