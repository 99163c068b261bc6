"""Keeping a reply to a JSON schema or to a tool call, by masking tokens with llguidance."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from npuc.tools.assistant.call_format import CALL_ID, PIECE, Pairs
from npuc.tools.assistant.call_parsing import is_string
from npuc.tools.assistant.toolbox import Toolbox

# Given free rein, a small model can write white space for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_DEFINITIONS = ("$defs", "definitions")
_LIMITS = LLParserLimits(verbose_errors=False)


@functools.lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer, size: int) -> LLTokenizer:
    if not tokenizer.stop_tokens:
        raise InputError("the model has no stop token, so a constrained reply could never end")
    try:
        return LLTokenizer(
            tokenizer.definition, max(size, tokenizer.size), sorted(tokenizer.stop_tokens)
        )
    except ValueError as error:
        raise InputError(f"output cannot be constrained with this tokenizer: {error}") from None


class Constraint:
    """Gives the tokens that may follow a reply so far, as a bit for each, or None for all.

    If the model may choose whether to call a tool, it is free until it writes a call's marker.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        schema: Mapping[str, Any] | None,
        toolbox: Toolbox | None,
    ) -> None:
        self._tokens = _vocabulary(tokenizer, vocabulary)
        rules = _Rules(tokenizer, self._tokens)
        choices = [rules.calls(toolbox)] if toolbox else []
        self._marker: str | None = None
        if toolbox and not toolbox.is_required and schema is None:
            self._marker = toolbox.form.marker or toolbox.form.opening
        elif schema is not None and not (toolbox and toolbox.is_required):
            choices.append(rules.json(schema))
        self._matcher = LLMatcher(self._tokens, rules.grammar(choices), log_level=0, limits=_LIMITS)
        self._check("the schema cannot be enforced")
        self._seen, self._free_text = 0, ""

    def __call__(self, reply: Sequence[int]) -> bytes | None:
        for token in reply[self._seen :]:
            if self._marker:
                self._watch(token, self._marker)
            else:
                self._matcher.consume_token(token)
        self._seen = len(reply)
        if self._marker:
            return None
        allowed = self._matcher.compute_bitmask()
        self._check("the reply cannot be kept to the schema")
        return allowed

    def _watch(self, token: int, marker: str) -> None:
        self._free_text = self._free_text[-len(marker) :] + self._tokens.decode_str([token])
        if (start := self._free_text.find(marker)) >= 0:
            begun = self._tokens.tokenize_str(self._free_text[start:], parse_special=True)
            if self._matcher.validate_tokens(begun) == len(begun):
                self._matcher.consume_tokens(begun)
                self._marker = None

    def _check(self, failure: str) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0][:300]
            # The place is in the grammar that we wrote, not in the user's schema.
            cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
            raise InputError(f"{failure}: {cause}")


class _Rules:
    """A grammar in llguidance's form of Lark. Each method gives an expression."""

    def __init__(self, tokenizer: Tokenizer, tokens: LLTokenizer) -> None:
        self._tokenizer, self._tokens = tokenizer, tokens
        self._lines: list[str] = []

    def grammar(self, choices: Sequence[str]) -> str:
        return LLMatcher.grammar_from_lark(
            "\n".join([f"start: {' | '.join(choices)}", *self._lines])
        )

    def json(self, schema: Any) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, Mapping):
            raise InputError(f"the schema cannot be enforced: {json.dumps(schema)} is no schema")
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}")

    def calls(self, toolbox: Toolbox) -> str:
        form, each = toolbox.form, []
        for name, schema in toolbox.allowed.items():
            arguments = self._pairs(form.pairs, schema) if form.pairs else self.json(schema)
            each.append(f"{self._text(name + form.middle)} {arguments}")
        call = self._rule(" | ".join(each))
        more = (
            f"({self._text(form.between)} {call})*" if form.between and toolbox.in_parallel else ""
        )
        return f"{self._text(form.opening)} {call} {more} {self._text(form.closing)}"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def _special(self, piece: str) -> int | None:
        token = self._tokenizer.token_id(piece) if len(piece) > 1 else None
        return token if token is not None and self._tokens.is_special_token(token) else None

    def _text(self, text: str) -> str:
        parts = []
        for token, pieces in itertools.groupby(PIECE.findall(text), self._special):
            if token is None:
                stretches = "".join(pieces).split(CALL_ID)
                parts.append(" /[A-Za-z0-9]{9}/ ".join(map(_quoted, stretches)))
            else:
                parts += [f"<[{token}]>" for _ in pieces]
        return " ".join(parts) or '""'

    def _pairs(self, pairs: Pairs, schema: Mapping[str, Any]) -> str:
        """The parameters in the schema's order. `first` and `later` are what may follow when none
        has been written yet, and when one has."""
        first, later = self._text(pairs.none), self._text(pairs.after)
        shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
        for key, value in reversed(schema.get("properties", {}).items()):
            value = shared | (value if isinstance(value, dict) else {})
            rest = f"{self._text(key + pairs.after_key)} {self._value(pairs, value)} {later}"
            is_optional = key not in schema.get("required", ())
            first, later = (
                self._rule(f"{self._text(lead)} {rest}" + (f" | {skipped}" if is_optional else ""))
                for lead, skipped in ((pairs.before, first), (pairs.separator, later))
            )
        return first

    def _value(self, pairs: Pairs, schema: Mapping[str, Any]) -> str:
        opening, closing = pairs.quotes[0], pairs.quotes[1] + pairs.after_value
        if len(opening) == 1 or not is_string(schema):
            return f"{self.json(schema)} {self._text(pairs.after_value)}"
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            return (
                f"{self._text(opening)} ({' | '.join(map(_quoted, choices))}) {self._text(closing)}"
            )
        if unmet := [key for key in ("pattern", "format") if key in schema]:
            raise InputError(
                f"the schema cannot be enforced: this model's calls have no room for '{unmet[0]}'"
            )
        text = f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"
        if "<[" in (ending := self._text(closing)):
            return f"{self._text(opening)} {text} {ending}"
        return f"{self._text(opening)} {self._rule(f'{text} {ending}', '[lazy]')}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
