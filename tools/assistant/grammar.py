"""The grammar of replies that fit a schema, or are tool calls, in llguidance's form of Lark.

llguidance turns most schemas into grammars itself. We write the rest: calls that are not JSON,
whole numbers that a float would round, and rules on which of an object's members are present.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from npuc.ir.diagnostics import InputError
from npuc.tools.assistant.call_format import CALL_ID, PIECE, CallFormat, Pairs
from npuc.tools.assistant.schemas import KEYWORDS, TYPES, Case, Linked, all_of, leaves, type_of
from npuc.tools.assistant.validation import Validator

# Given free rein, a small model can write white space for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_JSON = Pairs('{"', '": ', "", ', "', "}", ('"', '"'), "{}")
_LARGEST_EXACT = 2**53
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_PLAIN = _COUNTS | {"type", "enum", "const", "required", "dependentRequired", "pattern", "format"}
_UNDERSTOOD = (
    _PLAIN | KEYWORDS["number"] | {"items", "properties", "additionalProperties", "dependencies"}
)
_ANY = "(?s:.*)"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE, _CLOCK = rf"(\d{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)", r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_LABEL, _BYTE = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?", r"(25[0-5]|(2[0-4]|1\d|[1-9]?)\d)"
_IN_URI = r"([\w.~!$&'()*+,;=:@/?-]|%[\da-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(\d+W|(\d+[YMD])+|(\d+[YMD])*T(\d+[HMS])+)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": rf"[A-Za-z][A-Za-z\d+.-]*:{_IN_URI}(#{_IN_URI})?",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}
"""For strings that are not JSON's."""
_Clauses: TypeAlias = frozenset[frozenset[tuple[str, bool]]]
"""Each is met if one of its members is present (True) or absent (False), as it says."""


def unenforceable(cause: str) -> InputError:
    # The place is in the grammar that we wrote, not in the user's schema.
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause.strip())
    return InputError("the schema cannot be enforced: " + cause.partition("\n")[0][:300])


class Grammar:
    """Each method gives an expression, or None if no text can fit."""

    def __init__(self, tokens: LLTokenizer) -> None:
        self._tokens, self._lines = tokens, list[str]()
        self._spells_a_control = False

    def lark(self, choices: Sequence[str]) -> str:
        # llguidance cuts text that is certain into tokens itself, and would use the control token.
        options = json.dumps({"no_forcing": self._spells_a_control})
        return "\n".join([f"%llguidance {options}", f"start: {' | '.join(choices)}", *self._lines])

    def document(self, schema: Any, pairs: Pairs | None = None) -> str:
        """JSON, or a call's arguments written as `pairs`."""
        self._linked, self._made = Linked(schema), dict[str, str | None]()
        if self._linked.broken:
            raise unenforceable(f"the $ref '{self._linked.broken[0]}' leads to nothing within it")
        root = self._linked.root
        text = json.dumps(self._linked.standalone(root), ensure_ascii=False).replace("\\", "")
        spelt = self._tokens.tokenize_bytes(text.encode(errors="replace"), parse_special=True)
        self._spells_a_control |= any(map(self._tokens.is_special_token, spelt))
        if pairs:
            made = self._either(self._object(case, pairs) for case in self._cases(root))
        else:
            made = self._json(root)
        if made is None:
            raise unenforceable("no value is sure to fit it")
        return made

    def calls(self, form: CallFormat, schemas: Mapping[str, Any], in_parallel: bool) -> str:
        call = self._either(
            f"{self._text(name + form.middle)} {self.document(schema, form.pairs)}"
            for name, schema in schemas.items()
        )
        more = f"({self._text(form.between)} {call})*" if form.between and in_parallel else ""
        return f"{self._text(form.opening)} {call} {more} {self._text(form.closing)}"

    def _rule(self, body: str, kind: str = "rule") -> str:
        self._lines.append(f"{kind}{len(self._lines)}: {body}")
        return f"{kind}{len(self._lines) - 1}"

    def _either(self, choices: Iterable[str | None]) -> str | None:
        body = " | ".join(dict.fromkeys(filter(None, choices)))
        return self._rule(body) if body else None

    def _special(self, piece: str) -> int | None:
        token, *more = self._tokens.tokenize_str(piece, parse_special=True) if piece[1:] else [0, 0]
        return token if not more and self._tokens.is_special_token(token) else None

    def _text(self, text: str) -> str:
        """A part of the call's format, in which a tag may be a token.

        The lexer is greedy and never goes back, so each character is a lexeme of its own.
        """
        parts = []
        for token, pieces in itertools.groupby(PIECE.findall(text), self._special):
            if token is None:
                stretches = (" ".join(map(_quoted, s)) for s in "".join(pieces).split(CALL_ID))
                parts.append(" /[A-Za-z0-9]{9}/ ".join(stretches))
            else:
                parts += [f"<[{token}]>" for _ in pieces]
        return " ".join(parts) or '""'

    def _ended(self, lexeme: str, ending: str) -> str:
        """A lexeme that takes in the text after it, which the lexer could not tell from it."""
        plain = "".join(
            itertools.takewhile(lambda p: self._special(p) is None, PIECE.findall(ending))
        )
        whole = self._rule(f"({lexeme}) {_quoted(plain)}", "TEXT")
        return f"{whole} {self._text(ending.removeprefix(plain))}"

    def _cases(self, schema: Any) -> list[Case]:
        try:
            cases = self._linked.cases(schema)
            for part in (part for case in cases for part in case.parts):
                plain = {key: value for key, value in part.items() if key in _PLAIN}
                _check_form(json.dumps(plain))
        except SchemaError as error:
            raise unenforceable(f"its '{error.path[0]}' is malformed: {error.message}") from None
        return cases

    def _json(self, schema: Any) -> str | None:
        whole = self._linked.standalone(schema)
        body = f"%json {json.dumps({**whole, 'x-guidance': _SPACING})}"
        if body in self._made:
            return self._made[body]
        refusal = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {body}"))
        is_rounded = any(type(n) is int and abs(n) > _LARGEST_EXACT for n in _listed(whole))
        place = len(self._lines)
        name = self._made[body] = self._rule(body)  # named first, since a schema may hold itself
        if refusal and not re.search("Unimplemented keys|Unsatisfiable|oneOf|Properties", refusal):
            raise unenforceable(refusal)
        if refusal or is_rounded:
            own = self._either(each for case in self._cases(schema) for each in self._own(case))
            self._lines[place] = f"{name}: {own or '/x/'}"
            self._made[body] = own and name
        return self._made[body]

    def _own(self, case: Case) -> list[str | None]:
        """The JSON of each type of value."""
        if case.choices is not None:
            return [_quoted(json.dumps(each, ensure_ascii=False)) for each in self._fitting(case)]
        made: list[str | None] = []
        for kind in case.types:
            if kind == "object":
                made.append(self._object(case, _JSON))
                continue
            _check_understood(case, kind)
            if kind == "array":
                least, most = case.bounds("Items")
                item = self._json(all_of(case.each("items")))
                made.append(_repeated('"["', item, '", "', '"]"', least, most, '"[" "]"'))
            else:
                keys = KEYWORDS.get(kind, ())
                parts = [{k: v for k, v in part.items() if k in keys} for part in case.parts]
                scalar = {"allOf": [{"type": kind}, *parts], "x-guidance": _SPACING}
                made.append(self._rule(f"%json {json.dumps(scalar)}"))
        return made

    def _fitting(self, case: Case, among: Iterable[Any] = ()) -> list[Any]:
        validator = Validator(self._linked.standalone(_schema_of(case)))
        choices = among if case.choices is None else case.choices
        return [choice for choice in choices if not validator.fault(json.dumps(choice))]

    def _object(self, case: Case, pairs: Pairs) -> str | None:
        """Its members in the schema's order, and then any that it does not name."""
        if "object" not in case.types:
            return None
        if case.choices is not None:
            return self._either(
                self._object(_exactly(choice), pairs) for choice in self._fitting(case)
            )
        _check_understood(Case(case.parts), "object")
        needs = [
            (name, other)
            for each in (*case.each("dependentRequired"), *case.each("dependencies"))
            for name, others in each.items()
            for other in (others if isinstance(others, list) else _refuse("dependencies"))
        ]
        names = [*dict.fromkeys([*case.declared, *case.required, *itertools.chain(*needs)])]
        clauses = [{(name, True)} for name in case.required]
        clauses += [{(name, False), (other, True)} for name, other in needs if name != other]
        for rival in case.rivals:
            if "object" in rival.types and set(rival.required) <= set(names):
                apart = (n for n in names if self._are_apart(case.member(n), rival.member(n)))
                clauses.append({(n, False) for n in rival.required} | {(n, True) for n in apart})
        members = [self._member(_quoted(_key(n, pairs)), case.member(n), pairs) for n in names]

        least, most = case.bounds("Properties")
        other = None
        if case.each("additionalProperties") or least > len(names):
            taken = [*names, *(name for rival in case.rivals for name in rival.required), ""]
            key = rf"/[\w.\-]+/ & ~({' | '.join(map(_quoted, taken))})"
            other = self._member(key, case.member(None), pairs)
        before, separator, after, none = map(
            self._text, (pairs.before, pairs.separator, pairs.after, pairs.none)
        )

        @functools.cache
        def rest(place: int, count: int, unmet: _Clauses) -> str | None:
            """What may follow, when `count` of the first `place` members have been written."""
            lead = separator if count else before
            if frozenset() in unmet or (most is not None and count > most):
                return None
            if place == len(names):
                room, end = None if most is None else most - count, after if count else none
                return _repeated(lead, other, separator, after, least - count, room, end)
            # Counts that no bound tells apart share their rules.
            more = count + 1 if most is not None else min(count + 1, max(least, 1))
            given = members[place] and rest(place + 1, more, _given(unmet, names[place], True))
            skipped = rest(place + 1, count, _given(unmet, names[place], False))
            return self._either([given and f"{lead} {members[place]} {given}", skipped])

        return rest(0, 0, frozenset(map(frozenset, clauses)))

    def _are_apart(self, first: Any, second: Any) -> bool:
        """Whether it is plain that no value fits both."""
        both = self._linked.cases({"allOf": [first, second]})
        return not any(c.types if c.choices is None else self._fitting(c) for c in both)

    def _member(self, key: str, schema: Any, pairs: Pairs) -> str | None:
        value = self._json(schema) if pairs is _JSON else self._argument(schema, pairs)
        return value and f"{self._ended(key, pairs.after_key)} {value}"

    def _argument(self, schema: Any, pairs: Pairs) -> str | None:
        """Strings are written as the format has it, and None, True and False also as in Python."""
        opening, closing = self._text(pairs.quotes[0]), pairs.quotes[1] + pairs.after_value
        own = {"null", "boolean"} | (set() if len(pairs.quotes[0]) == 1 else {"string"})
        cases, made = self._cases(schema), list[str | None]()
        for case in cases:
            for value in self._fitting(case, [None, True, False]):
                if type_of(value) in own - {"string"}:
                    words = f'"{value}" | "{json.dumps(value)}"'
                    made.append(self._ended(words, pairs.after_value))
                elif type_of(value) in own:
                    made.append(f"{opening} {self._ended(_quoted(value), closing)}")
            if case.choices is None and "string" in own.intersection(case.types):
                made.append(f"{opening} {self._ended(_string(case, closing), closing)}")
        types = {kind for case in cases for kind in case.types}
        if others := [kind for kind in TYPES if kind in types - own]:
            value = self._json({"allOf": [schema, {"type": others}]} if types & own else schema)
            made.append(value and f"{value} {self._text(pairs.after_value)}")
        return self._either(made)


@functools.lru_cache(maxsize=1024)
def _check_form(schema: str) -> None:
    Draft202012Validator.check_schema(json.loads(schema), format_checker=FormatChecker(()))


def _refuse(keyword: str) -> Any:
    raise unenforceable(f"'{keyword}' is not supported here")


def _check_understood(case: Case, kind: str) -> None:
    elsewhere = set().union(*KEYWORDS.values()) - KEYWORDS.get(kind, set())
    for keyword in (keyword for part in case.parts for keyword in part):
        if keyword not in _UNDERSTOOD | elsewhere:
            _refuse(keyword)
    if any(isinstance(items, list) for items in case.each("items")):
        _refuse("items")
    if any(kind in rival.types for rival in case.rivals):
        raise unenforceable(f"its 'oneOf' or 'not' tells one {kind} from another")


def _schema_of(case: Case) -> Any:
    return all_of([*case.parts, *({"not": _schema_of(rival)} for rival in case.rivals)])


def _exactly(value: Mapping[str, Any]) -> Case:
    members = {name: {"const": each} for name, each in value.items()}
    return Case(({"properties": members, "required": [*value]},))


def _listed(schema: Any) -> Iterable[Any]:
    """The scalars within each `enum` and `const`."""
    if isinstance(schema, dict | list):
        for key, each in schema.items() if isinstance(schema, dict) else enumerate(schema):
            yield from leaves(each) if key in ("enum", "const") else _listed(each)


def _given(clauses: _Clauses, name: str, is_present: bool) -> _Clauses:
    unmet = (clause for clause in clauses if (name, is_present) not in clause)
    return frozenset(clause - {(name, not is_present)} for clause in unmet)


def _repeated(
    lead: str, item: str | None, between: str, end: str, least: int, most: int | None, empty: str
) -> str | None:
    choices = [empty] if least <= 0 else []
    if item and (most is None or most >= max(least, 1)):
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        choices.append(f"{lead} {item} {'' if most == 1 else f'({between} {item}){count}'} {end}")
    return f"({' | '.join(choices)})" if choices else None


def _string(case: Case, closing: str) -> str:
    """A lexeme for text that has no escapes, and so cannot hold what closes it."""
    _check_understood(case, "string")
    least, most = case.bounds("Length")
    patterns = [f"(?s:.){{{least},{'' if most is None else most}}}"]
    patterns += [_FORMATS.get(name) or _refuse(f"format: {name}") for name in case.each("format")]
    patterns += map(_searching, case.each("pattern"))
    lexemes = [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
    return " & ".join([*lexemes, f"~(/{_ANY}/ {_quoted(closing.strip() or closing)} /{_ANY}/)"])


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, but for those branches with anchors."""
    branches, depth = [list[str]()], 0
    for piece in re.findall(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    for branch in branches:
        branch[: branch[:1] == ["^"]] = [""] if branch[:1] == ["^"] else [_ANY]
        branch[-1] = "" if branch[-1] == "$" else branch[-1] + _ANY
    return "|".join(map("".join, branches))


def _key(name: str, pairs: Pairs) -> str:
    return _quoted(name)[1:-1] if pairs is _JSON else name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
