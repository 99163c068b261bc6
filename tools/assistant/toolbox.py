"""The tools that a reply may call, and how a chat tells the model of them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from npuc.importers.tokenizers.chat import Message
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.tools.assistant.call_format import CallFormat
from npuc.tools.assistant.call_parsing import Schemas

_NAME = re.compile(r"[\w.\-]{1,128}", re.ASCII)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_OTHER_NAMES = {"input_schema", "inputSchema", "schema", "properties"}
_SHAPE = 'give {"type": "function", "function": {"name": …, "description": …, "parameters": …}}'


def read_tools(tools: Any) -> tuple[dict[str, Any], ...]:
    """Each tool's function, from OpenAI's form or from the bare function."""
    if isinstance(tools, str | Mapping) or not isinstance(tools, Sequence):
        raise InputError("tools must be a list", help=_SHAPE)
    functions: dict[str, dict[str, Any]] = {}
    for place, tool in enumerate(tools, 1):
        is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
        function = tool.get("function", tool) if is_function else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            raise InputError(f"tool {place} is not a function with a name", help=_SHAPE)
        if not _NAME.fullmatch(name):
            raise InputError(f"the tool's name {name!r} must be letters, digits, '_', '-' or '.'")
        if name in functions:
            raise InputError(f"two tools are named '{name}'")
        if unread := sorted(function.keys() & _OTHER_NAMES):
            raise InputError(f"the tool '{name}' has '{unread[0]}'", help="call it 'parameters'")
        schema = function.get("parameters") or {}
        is_object = isinstance(schema, Mapping) and schema.get("type", "object") == "object"
        if not is_object or not isinstance(schema.get("properties", {}), Mapping):
            raise InputError(f"the parameters of the tool '{name}' must be the schema of an object")
        functions[name] = {k: v for k, v in function.items() if k != "type" and v is not None}
    return tuple(functions.values())


def chosen_names(choice: Any, functions: Sequence[Mapping[str, Any]]) -> list[str]:
    """The tools that `tool_choice` leaves."""
    names = [function["name"] for function in functions]
    if choice == "none" or (choice == "auto" and not names):
        return []
    if not names:
        raise InputError("tool_choice needs tools")
    if choice in ("auto", "required"):
        return names
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if name not in names:
        others = ["auto", "none", "required"] if isinstance(choice, str) else []
        raise unknown_name("tool_choice", str(name), [*others, *names])
    return [str(name)]


def are_enforced(choice: Any, functions: Sequence[Mapping[str, Any]]) -> bool:
    """Whether calls are kept to their schemas."""
    return bool(choice != "none") and (choice != "auto" or any(f.get("strict") for f in functions))


@attrs.frozen
class Toolbox:
    functions: Sequence[Mapping[str, Any]]
    form: CallFormat
    choice: Any
    in_parallel: bool

    @property
    def allowed(self) -> Schemas:
        names = chosen_names(self.choice, self.functions)
        return {
            function["name"]: {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
            for function in self.functions
            if function["name"] in names
        }

    @property
    def is_required(self) -> bool:
        return bool(self.choice != "auto")

    def listed(self) -> list[dict[str, Any]]:
        """As chat templates take them. Some of those fail on a member that is left out."""
        usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
        functions = ({"name": None, **usual, **function} for function in self.functions)
        return [
            {"type": "function", "function": {k: v for k, v in function.items() if k != "strict"}}
            for function in functions
        ]

    def explained(self, messages: Sequence[Message]) -> list[Message]:
        """The chat, with the tools described in its system message."""
        lines = [
            "You can call these tools:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in self.listed()),
            "To call one, write:",
            _written(self.form, "NAME", {"PARAMETER": "VALUE"}),
        ]
        has_own = bool(messages) and messages[0]["role"] == "system"
        own = [messages[0]["content"], ""] if has_own else []
        return [{"role": "system", "content": "\n".join(own + lines)}, *messages[has_own:]]


def uses_tools(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


def for_template(messages: Sequence[Message], form: CallFormat) -> list[Message]:
    """The chat's past calls and their results, as the model's template can write them."""
    result: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        calls = [_past_call(call) for call in message.get("tool_calls") or ()]
        if form.is_in_template or not uses_tools(message):
            result.append({**message, "tool_calls": calls} if calls else message)
        elif calls:
            written = [_written(form, **call["function"]) for call in calls]
            text = "\n".join(filter(None, [message["content"], *written]))
            result.append({"role": message["role"], "content": text})
        else:
            earlier = f"{result.pop()['content']}\n" if before and before["role"] == "tool" else ""
            text = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
            result.append({"role": "user", "content": text})
    return result


def _past_call(call: Any) -> dict[str, Any]:
    """OpenAI's API gives the arguments as JSON text, and templates want them parsed."""
    try:
        function = call.get("function", call)
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise InputError("a message's tool call must have a name, and a JSON object of arguments")
    named = {"id": call["id"]} if "id" in call else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _written(form: CallFormat, name: str, arguments: Mapping[str, Any]) -> str:
    text = json.dumps(arguments, ensure_ascii=False)
    return f"{form.opening}{name}{form.middle}{text}{form.closing}"
