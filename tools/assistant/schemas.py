"""JSON schemas as users give them: their limits, their references, and the cases they allow."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import attrs

from npuc.ir.diagnostics import InputError

MOST_BYTES, MOST_PARTS, MOST_PROPERTIES, DEEPEST, MOST_CASES = 1 << 19, 5000, 500, 128, 1000
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not"}
_OF_SCHEMAS = _COMBINING - {"$ref"} | {"if", "then", "else"}
_OF_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas"}
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OF_ITEMS = {"items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"}
_OF_MEMBERS = {"additionalProperties", "propertyNames", "unevaluatedProperties"}
KEYWORDS = {
    "integer": _OF_NUMBERS,
    "number": _OF_NUMBERS,
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": _OF_ITEMS | {"minItems", "maxItems", "minContains", "maxContains", "uniqueItems"},
    "object": _OF_MEMBERS
    | _OF_NAMED_SCHEMAS
    | {"required", "minProperties", "maxProperties", "dependentRequired", "dependencies"},
}
"""Those that constrain only values of one type."""
GENERAL = _OF_SCHEMAS | {"$ref", "$dynamicRef", "$recursiveRef", "type", "enum", "const"}
_CONSTRAINING = GENERAL.union(*KEYWORDS.values())
_DESCRIBING = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
_WRAPPING = {"type", "name", "description", "strict"}
_DEFINITIONS = "#/$defs/"


def read_schema(given: Any) -> Any:
    """A reply's schema, taken out of OpenAI's `response_format` if it comes in one."""
    if not isinstance(given, Mapping):
        return given
    for key in ("json_schema", "schema"):
        is_wrapper = given.keys() - _WRAPPING == {key} and isinstance(given[key], Mapping)
        if is_wrapper and given.get("type", "json_schema") == "json_schema":
            return read_schema(given[key])
    if given == {"type": "json_object"}:
        return {"type": "object"}
    if _CONSTRAINING.isdisjoint(given) and (others := [k for k in given if k not in _DESCRIBING]):
        raise InputError(
            f"the schema constrains nothing: '{others[0]}' is not a keyword that does",
            help='give a JSON Schema, such as {"type": "object", "properties": {…}}',
        )
    return given


def check_limits(*schemas: Any) -> None:
    """Of all a request's schemas together. It is quick, whatever they hold."""
    _limit(len(json.dumps(schemas, default=dict)), MOST_BYTES, "bytes")
    parts = itertools.count(1)
    for schema in schemas:
        Linked(schema, parts)


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(f"the schema has more than the limit of {most:,} {what}")


class Linked:
    """A schema with only the keywords that constrain, whose references lead to one table.

    Nothing is ever fetched: a reference to anything outside the schema is listed in `broken`.
    """

    def __init__(self, schema: Any, parts: Iterator[int] | None = None) -> None:
        from referencing import Registry  # a reply with no schema does without it
        from referencing.jsonschema import DRAFT202012

        self.definitions: dict[str, Any] = {}
        self.broken: list[str] = []
        self._parts, self._names = parts or itertools.count(1), dict[int, str]()
        self._resource = DRAFT202012.create_resource
        registry = Registry[Any]().with_resource("", self._resource(schema))
        with suppress(AttributeError, TypeError, ValueError):  # a tool's schema may be sloppy
            registry = registry.crawl()
        self.root = self._copy(schema, registry.resolver(), 0)

    def _copy(self, schema: Any, resolver: Any, depth: int) -> Any:
        _limit(next(self._parts), MOST_PARTS, "subschemas")
        _limit(depth, DEEPEST, "levels, counting each $ref as one")
        if isinstance(schema, list | tuple):
            return [self._copy(each, resolver, depth + 1) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        with suppress(AttributeError, TypeError, ValueError):
            resolver = resolver.in_subresource(self._resource(schema))
        copy = {key: value for key, value in schema.items() if key in _CONSTRAINING}
        for key, value in [*copy.items()]:
            if key in _OF_NAMED_SCHEMAS and isinstance(value, Mapping):
                _limit(len(value), MOST_PROPERTIES, "properties in one object")
                copy[key] = {k: self._copy(each, resolver, depth + 1) for k, each in value.items()}
            elif key in _OF_SCHEMAS | _OF_ITEMS | _OF_MEMBERS:
                copy[key] = self._copy(value, resolver, depth + (not isinstance(value, list)))
            elif key == "$ref":
                copy[key] = _DEFINITIONS + self._define(value, resolver, depth + 1)
        return copy

    def _define(self, reference: Any, resolver: Any, depth: int) -> str:
        try:
            found = resolver.lookup(reference)
            target, resolver = found.contents, found.resolver
        except Exception:  # Unresolvable, or whatever a malformed schema leads to
            self.broken.append(str(reference))
            target = True
        if id(target) not in self._names:
            name = self._names[id(target)] = str(len(self._names))
            self.definitions[name] = self._copy(target, resolver, depth)
        return self._names[id(target)]

    def standalone(self, part: Any) -> dict[str, Any]:
        """A part of the root, with the definitions that it leads to."""
        reached: dict[str, Any] = {}
        waiting = [part]
        while waiting:
            for value in leaves(waiting.pop()):
                name = str(value).partition(_DEFINITIONS)[2]
                if name in self.definitions and name not in reached:
                    reached[name] = self.definitions[name]
                    waiting.append(reached[name])
        return {"allOf": [part], "$defs": reached}

    def cases(self, part: Any) -> list[Case]:
        """A value fits the part only if it fits one of these."""
        if not isinstance(part, dict):
            return [] if part is False else [Case()]
        factors = [[Case(({k: v for k, v in part.items() if k not in _COMBINING},))]]
        factors += map(self.cases, part.get("allOf", ()))
        if "$ref" in part:
            factors.append(self.cases(self.definitions[part["$ref"].removeprefix(_DEFINITIONS)]))
        if "anyOf" in part:
            factors.append([case for each in part["anyOf"] for case in self.cases(each)])
        if "not" in part:
            factors.append([Case(rivals=tuple(self.cases(part["not"])))])
        if "oneOf" in part:
            branches = [*map(self.cases, part["oneOf"])]
            factors.append(
                [
                    case & Case(rivals=tuple(c for b in branches if b is not branch for c in b))
                    for branch in branches
                    for case in branch
                ]
            )
        cases = [Case()]
        for factor in factors:
            _limit(len(cases) * len(factor), MOST_CASES, "combinations of alternatives")
            cases = [first & second for first in cases for second in factor]
        return cases


@attrs.frozen
class Case:
    """Schemas that combine no others. A value must fit all the `parts`, and none of `rivals`."""

    parts: tuple[dict[str, Any], ...] = ()
    rivals: tuple[Case, ...] = ()

    def __and__(self, other: Case) -> Case:
        return Case(self.parts + other.parts, self.rivals + other.rivals)

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, counted: str) -> tuple[int, int | None]:
        """Of "Length", "Items" or "Properties"."""
        most = min(self.each(f"max{counted}"), default=None)
        return int(max(self.each(f"min{counted}"), default=0)), None if most is None else int(most)

    @property
    def choices(self) -> list[Any] | None:
        """The only values that can fit, if they are listed."""
        return min([*self.each("enum"), *([v] for v in self.each("const"))], key=len, default=None)

    @property
    def types(self) -> list[str]:
        """In the schema's order. "integer" stands with "number"."""
        lists = [[named] if isinstance(named, str) else named for named in self.each("type")]
        if self.choices is not None:
            lists.append([*map(type_of, self.choices)])
        lists = [[t for n in names for t in _WITHIN.get(n, [n])] for names in [*lists, TYPES]]
        return [name for name in dict.fromkeys(lists[0]) if all(name in each for each in lists)]

    @property
    def declared(self) -> list[str]:
        return [*dict.fromkeys(name for names in self.each("properties") for name in names)]

    @property
    def required(self) -> list[str]:
        return [name for names in self.each("required") for name in names]

    def member(self, name: str | None) -> Any:
        """The schema of an object's member. With None, of any that is not declared."""
        schemas = [
            part.get("properties", {}).get(
                name, "patternProperties" in part or part.get("additionalProperties", True)
            )
            for part in self.parts
        ]
        return all_of(schemas)


_WITHIN = {"number": ["number", "integer"]}


def all_of(schemas: list[Any]) -> Any:
    schemas = [schema for schema in schemas if schema is not True] or [True]
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


def type_of(value: Any) -> str:
    return TYPES[(type(None), bool, int, float, str, list, dict).index(type(value))]


def leaves(document: Any) -> Iterator[Any]:
    if isinstance(document, dict | list):
        for each in document.values() if isinstance(document, dict) else document:
            yield from leaves(each)
    else:
        yield document
