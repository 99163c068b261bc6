"""How to generate. docs/guides/running.md and assistant.md describe each setting."""

from __future__ import annotations

import json
import numbers
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import attrs

from npuc.ir.diagnostics import InputError, unknown_name
from npuc.runtime.drafters.drafter import Drafter
from npuc.runtime.sampling import Sampling
from npuc.tools.assistant.schemas import check_limits, read_schema
from npuc.tools.assistant.toolbox import are_enforced, chosen_names, read_tools

DEFAULT_MAX_TOKENS = 256
_UNLIMITED = 2**31 - 1
MOST_STOPS, LONGEST_STOP = 64, 1024
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop or ()
    if not isinstance(strings, Sequence) or not all(isinstance(s, str) and s for s in strings):
        raise InputError("stop must be a string or a list of strings, none of them empty")
    if len(strings) > MOST_STOPS or any(len(string) > LONGEST_STOP for string in strings):
        raise InputError(
            f"there may be {MOST_STOPS} stop strings, of {LONGEST_STOP} characters each"
        )
    return tuple(strings)


def _functions(tools: Any) -> tuple[dict[str, Any], ...]:
    return () if tools is None else read_tools(tools)


@attrs.frozen(kw_only=True)
class Settings:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = attrs.field(default=(), converter=_stop_strings)
    raw: bool = False
    template_variables: Mapping[str, Any] | None = None
    drop_turns: bool = False
    tools: tuple[dict[str, Any], ...] = attrs.field(default=None, converter=_functions)
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = attrs.field(default=None, converter=read_schema)
    max_tokens: int = attrs.Factory(
        lambda self: _UNLIMITED if self.is_constrained else DEFAULT_MAX_TOKENS, takes_self=True
    )
    speculate: str | Drafter | None = None
    ngram: int | None = None
    window: int | None = None
    gcap: int | None = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> Settings:
        """From a caller's keywords, which may be anything."""
        for name, value in given.items():
            if name not in _KINDS:
                raise unknown_name("setting", name, _KINDS)
            if not _can_be(value, _KINDS[name]):
                raise InputError(f"the setting {name} cannot be {value!r}")
        return Settings(**given)

    def __attrs_post_init__(self) -> None:
        if self.max_tokens < 0:
            raise InputError(f"--max-tokens must be 0 or more, not {self.max_tokens}")
        self.sampling()
        chosen_names(self.tool_choice, self.tools)
        try:
            json.dumps([self.template_variables, self.json_schema, self.tools], allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"template variables, tools and schemas must be JSON: {error}"
            ) from None
        check_limits(self.json_schema, *(tool.get("parameters") for tool in self.tools))
        for name in _OWN_VARIABLES:
            if name in (self.template_variables or ()):
                raise InputError(f"npuc sets the template variable '{name}' itself")

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or are_enforced(self.tool_choice, self.tools)

    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in attrs.fields_dict(Sampling)})


_KINDS = get_type_hints(Settings)


def _can_be(value: object, kind: Any) -> bool:
    if isinstance(kind, UnionType):
        return any(_can_be(value, each) for each in get_args(kind))
    if get_origin(kind) is Mapping:
        return isinstance(value, Mapping)
    # NumPy's numbers will do, and 0 or 1 for a truth value.
    wider = {int: numbers.Integral, float: numbers.Real, bool: object}
    return not isinstance(kind, type) or isinstance(value, wider.get(kind, kind))
