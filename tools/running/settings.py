"""How to generate. Each field is a keyword in Python, and a flag of `npuc run`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from npuc.dialects.step.lookahead import LookaheadOptions
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.options import as_text, declared, option, sort_options
from npuc.runtime.drafter import Drafter
from npuc.runtime.sampling import Sampling, TokenOptions
from npuc.targets.bundle.adapters import MOST_STRENGTH
from npuc.tools.assistant.brief import Brief, Terms, as_json

DEFAULT_MAX_TOKENS = 256
_UNLIMITED = 2**31 - 1
MOST_STOPS, LONGEST_STOP = 64, 1024
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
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


def _tools(tools: Any) -> tuple[Any, ...]:
    if tools != ():
        Brief(Terms(tools=as_json(tools, "tools")))
    return tuple(tools)


@attrs.frozen(kw_only=True)
class Settings(Sampling, TokenOptions, LookaheadOptions):
    stop: tuple[str, ...] = option(
        (),
        f"ends the reply, and is left out of it; up to {MOST_STOPS} may be given",
        metavar="TEXT",
        converter=_stop_strings,
    )
    raw: bool = option(False, "continue the prompt as it is, with no chat template")
    template_variables: Mapping[str, Any] | None = option(
        None,
        "a variable of the chat template, as in enable_thinking=false; the value is JSON if it "
        "can be, or else text",
        metavar="NAME=VALUE",
        flag="--template-var",
    )
    drop_turns: bool = option(False, "drop a chat's oldest turns as the context fills")
    max_tiles: int = option(
        0,
        "the most tiles that an image is cut into; 0 leaves that to the model's processor",
        metavar="N",
        least=0,
        most=_UNLIMITED,
    )
    tools: tuple[Mapping[str, Any], ...] = option(
        (), "functions to call, in OpenAI's form", metavar="FILE|JSON", converter=_tools
    )
    tool_choice: str | Mapping[str, Any] = option(
        "auto", "auto, none, required, or a tool's name", metavar="CHOICE"
    )
    parallel_tool_calls: bool = option(True, "allow only one tool call in a reply")
    json_schema: Mapping[str, Any] | None = option(
        None, "keep the reply to this schema", metavar="FILE|JSON"
    )
    max_tokens: int = option(
        attrs.Factory(
            lambda self: _UNLIMITED if self.is_constrained else DEFAULT_MAX_TOKENS, takes_self=True
        ),
        f"the most tokens in the reply (default {DEFAULT_MAX_TOKENS}, or the rest of the context "
        "for a reply that is kept to a schema)",
        metavar="N",
        least=0,
    )
    speculate: str | Drafter | None = option(
        None,
        "what guesses tokens ahead, which never changes the reply: none, model, retrieval, "
        "lookahead, or a plugin's drafter (default: the best that the bundle has)",
        metavar="DRAFTER",
    )
    adapter: str | None = option(
        None,
        "reply under this LoRA adapter: a file from `npuc adapt`, or a PEFT folder",
        metavar="PATH",
        converter=as_text,
    )
    adapter_strength: float = option(
        1.0,
        "what multiplies the adapter's change to the weights",
        metavar="X",
        least=-MOST_STRENGTH,
        most=MOST_STRENGTH,
    )
    reuse_block: int = option(
        0,
        "reuse the last prompt only by whole messages and blocks of N tokens, so that one user "
        "cannot guess another's; 0 reuses every token that they share",
        metavar="N",
        least=0,
        most=_UNLIMITED,
    )

    @staticmethod
    def of(given: Mapping[str, Any]) -> Settings:
        """From a caller's keywords, which may be anything."""
        return Settings(**sort_options(given, "setting", Settings)[0])

    def __attrs_post_init__(self) -> None:
        if self.tools or self.tool_choice != "auto" or self.json_schema is not None:
            self.brief()
        if self.adapter_strength != 1 and not self.adapter:
            raise InputError("--adapter-strength needs --adapter")
        as_json(self.template_variables, "template variables")
        for name in _OWN_VARIABLES:
            if name in (self.template_variables or ()):
                raise InputError(f"npuc sets the template variable '{name}' itself")

    def brief(self, format: Mapping[str, Any] | None = None) -> Brief:
        """For one reply, of a model that writes in this format."""
        choice, schema = self.tool_choice, self.json_schema
        terms = Terms(
            as_json(format or {}, "the format"),
            as_json(self.tools, "tools") if self.tools else None,
            choice if isinstance(choice, str) else as_json(choice, "tool_choice"),
            None if schema is None else as_json(schema, "the schema"),
            not self.parallel_tool_calls,
        )
        try:
            return Brief(terms)
        except InputError as error:
            if not (isinstance(choice, str) and "unknown tool_choice" in str(error)):
                raise
        names = Brief(Terms(tools=terms.tools)).names
        raise unknown_name("tool_choice", choice, ["auto", "none", "required", *names])

    @property
    def is_constrained(self) -> bool:
        return bool(self.tools or self.json_schema is not None) and self.brief().is_constrained

    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in declared(Sampling)})
