"""The table of rules, and its text.

    [MatMul]
    types arch>=73: u16 u16 u16, u16 s16 u16
    validate, documented: in1.type=u16 in1.centred=no

`types` lists the combinations that an op takes, operands first, on the SoCs that meet its
conditions. Any other line names the stage that refuses a node of which all its conditions hold,
and how that is known.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, cast

import attrs

from npuc.targets.htp.records import Stage
from npuc.targets.htp.rules.facts import Facts, Value

TABLE_FILE = Path(__file__).with_name("rules.txt")
Signature = tuple[str, ...]
Basis = Literal["documented", "learned", "guessed"]
"""Qualcomm's manual states the rule; or the backend bore it out widely; or it fits a few cases."""
_CONDITION = re.compile(r"([\w.]+)(>=|<=|!=|=)(\S+)")


@attrs.frozen(order=True)
class Condition:
    fact: str
    relation: str
    value: Value

    @staticmethod
    def parse(text: str) -> Condition:
        match = _CONDITION.fullmatch(text)
        assert match, text
        fact, relation, value = match.groups()
        return Condition(fact, relation, int(value) if relation in ("<=", ">=") else value)

    def __str__(self) -> str:
        return f"{self.fact}{self.relation}{self.value}"

    def holds(self, facts: Facts) -> bool:
        found = facts.get(self.fact)
        if isinstance(found, int) and isinstance(self.value, int):
            return found <= self.value if self.relation == "<=" else found >= self.value
        return found is not None and (found == self.value) == (self.relation == "=")


Conditions = tuple[Condition, ...]


def all_hold(conditions: Conditions, facts: Facts) -> bool:
    return all(condition.holds(facts) for condition in conditions)


@attrs.frozen
class Rule:
    stage: Stage
    conditions: Conditions
    basis: Basis = attrs.field(default="guessed", eq=False)

    @property
    def is_guess(self) -> bool:
        return self.basis == "guessed"

    @property
    def is_about_vtcm(self) -> bool:
        return any(condition.fact == "rows_in_vtcm" for condition in self.conditions)

    def __str__(self) -> str:
        return f"{self.stage}, {self.basis}: {' '.join(map(str, self.conditions))}".rstrip()


@attrs.define
class Entry:
    """One op's lines. A family's member has types of its own, and the plain op's rules."""

    types: dict[Conditions, frozenset[Signature]] = attrs.Factory(dict)
    rules: list[Rule] = attrs.Factory(list)

    def signatures(self, soc: Facts | None = None) -> frozenset[Signature]:
        """The types that it takes on this SoC, or on any."""
        sets = (s for where, s in self.types.items() if soc is None or all_hold(where, soc))
        return frozenset().union(*sets)

    def documented(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.basis == "documented"]

    def lines(self) -> Iterator[str]:
        for where, signatures in sorted(self.types.items()):
            listed = ", ".join(" ".join(signature) for signature in sorted(signatures))
            yield f"{' '.join(['types', *map(str, where)])}: {listed}"
        yield from map(str, self.rules)


@attrs.define
class Table:
    sdk: str
    entries: dict[str, Entry]

    def __str__(self) -> str:
        head = f"# Written by `python -m survey`.\nsdk: {self.sdk}\n"
        sections = (
            "\n".join(["", f"[{name}]", *entry.lines(), ""])
            for name, entry in sorted(self.entries.items())
        )
        return head + "".join(sections)

    @staticmethod
    def parse(text: str) -> Table:
        sdk, entry, entries = "", Entry(), {}
        for line in text.splitlines():
            head, _, rest = line.partition(":")
            if line.startswith("["):
                entry = entries[line[1:-1]] = Entry()
            elif head == "sdk":
                sdk = rest.strip()
            elif head.startswith("types"):
                where = tuple(map(Condition.parse, head.split()[1:]))
                entry.types[where] = frozenset(tuple(part.split()) for part in rest.split(","))
            elif line and not line.startswith("#"):
                conditions = tuple(map(Condition.parse, rest.split()))
                stage, _, basis = head.partition(", ")
                rule = Rule(cast(Stage, stage), conditions, cast(Basis, basis or "guessed"))
                entry.rules.append(rule)
        return Table(sdk, entries)


@functools.cache
def shipped_table() -> Table:
    return Table.parse(TABLE_FILE.read_text(encoding="utf-8"))
