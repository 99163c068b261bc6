"""Judging values by their schema, with the jsonschema package."""

from __future__ import annotations

import decimal
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jsonschema
from jsonschema.exceptions import ValidationError, best_match
from llguidance import regex_to_lark
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry

from npuc.tools.assistant.call_parsing import literal
from npuc.tools.assistant.schemas import TYPES, Linked, type_of

_MOST_READINGS = 64
_DIGITS = 10_000


class _Exact(decimal.Decimal):
    """In floats, 0.07 is no multiple of 0.01."""

    def __repr__(self) -> str:
        return str(self)


@functools.lru_cache(maxsize=256)
def _regex(pattern: str) -> SchemaValidator:
    """Rust's engine takes linear time, and knows `\\p{L}`. Python's does neither."""
    pattern = regex_to_lark(pattern, "dw")
    return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))


def _pattern(_: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _regex(pattern).isinstance_python(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _older(keyword: str, draft: Any, kind: type) -> Any:
    """Schemas often keep an older draft's form of a keyword, whichever draft they name."""

    def check(validator: Any, setting: Any, value: Any, schema: Any) -> Any:
        forms = (setting, schema.get(f"exclusive{keyword.title()}"))
        known = draft if any(isinstance(form, kind) for form in forms) else _LATEST
        if keyword in known.VALIDATORS:
            return known.VALIDATORS[keyword](validator, setting, value, schema)
        return ()

    return check


_LATEST = jsonschema.Draft202012Validator
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_Validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    _LATEST,
    {
        "pattern": _pattern,
        "items": _older("items", jsonschema.Draft7Validator, list),
        "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
        **{bound: _older(bound, jsonschema.Draft4Validator, bool) for bound in _BOUNDS},
    },
)


class Validator:
    def __init__(self, schema: Any) -> None:
        exact = json.loads(json.dumps(schema), parse_float=_Exact)
        if isinstance(exact, dict):
            exact.pop("$schema", None)  # a `$ref` to the root would go to another validator
        # With a registry of its own, it fetches nothing.
        self._validator = _Validator(exact, registry=Registry())

    def fault(self, text: str) -> str | None:
        """Why this is not JSON that fits, if it is not."""
        try:
            value = json.loads(text, parse_float=_Exact)
        except ValueError as error:
            return f"it is not JSON ({error})"
        with decimal.localcontext(prec=_DIGITS):
            worst = best_match(self._validator.iter_errors(value))
        return worst and f"at {worst.json_path}, {worst.message[:300]}"


def read_bare(schema: Any, arguments: Mapping[str, Any], bare: Sequence[str], null: str) -> Any:
    """The arguments, with the value that the schema makes of each text that had no quotes."""
    linked = Linked(schema)
    readings = [_readings(arguments[name], _types(linked, name), null) for name in bare]
    combinations = itertools.islice(itertools.product(*readings), _MOST_READINGS)
    every = [{**arguments, **dict(zip(bare, each, strict=True))} for each in combinations]
    with suppress(Exception):  # only a strict tool's schema must be well formed
        validator = Validator(schema)
        return next(each for each in every if not validator.fault(json.dumps(each)))
    return every[0]


def _types(linked: Linked, name: str) -> list[str]:
    types: list[str] = []
    with suppress(AttributeError, TypeError, RecursionError):
        cases = linked.cases(linked.root)
        for case in [case for case in cases if name in case.declared] or cases:
            types += (kind for each in linked.cases(case.member(name)) for kind in each.types)
    return types or [*TYPES]


def _readings(text: str, types: Sequence[str], null: str) -> list[Any]:
    """What a text may stand for, with the likeliest first."""
    try:
        value = literal(text)
    except ValueError:
        return [text]
    kind = "integer" if type(value) is float and value.is_integer() else type_of(value)
    if "string" not in types:
        return [value]
    if kind == "string" or kind not in types:
        return [text]
    if kind in ("null", "array", "object"):
        is_likelier = kind != "null" or text in (null, "null")
    else:
        is_whole = text in (json.dumps(value), str(value))  # as a number, 3.10 would lose its 0
        is_likelier = is_whole and types.index(kind) < types.index("string")
    return [value, text] if is_likelier else [text, value]
