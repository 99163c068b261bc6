"""A pre-tokenizer's regular expression, as the steps that `pattern.c` backtracks through."""

import enum
import re
from typing import NamedTuple, NoReturn

from npuc.targets.text.unicode import members
from npuc.targets.text.words import NotReproducibleError, Words

_ENDLESS = 2**32 - 1
_MOST_STEPS = 1000
_ESCAPE = re.compile(r"\\(?:[pPxu]\{[^}]*\}|[pP]\w|x\w\w|u\w{4}|[sSdDwWrntfv]|[^\w<>])")
_GROUP = re.compile(r"\((?:\?(i?:|[=!]))?(?!\?)")
_COUNT = re.compile(r"([?*+])(\+?)|\{(\d+)(,?)(\d*)\}")


class _Action(enum.IntEnum):
    ACCEPT, REPEAT, REPEAT_ALL, TRY, JUMP, IF_AHEAD, UNLESS_AHEAD = range(7)


class _Step(NamedTuple):
    action: _Action
    target: int = 0
    least: int = 0
    most: int = 0


def compile_pattern(regex: str, words: Words) -> dict[str, list[int]]:
    compiler = _Compiler(regex)
    steps = compiler.alternatives(ignores_case=False)
    if compiler.rest:
        compiler.refuse(f"'{compiler.rest[:3]}'")
    if _can_be_empty(steps):
        compiler.refuse("a match of no characters")
    return {"code": words.add([*steps, _Step(_Action.ACCEPT)]), "sets": words.add(compiler.sets)}


def set_pattern(edges: tuple[int, ...], words: Words) -> dict[str, list[int]]:
    """The pattern for any one character of a set."""
    steps = [_Step(_Action.REPEAT, 0, 1, 1), _Step(_Action.ACCEPT)]
    return {"code": words.add(steps), "sets": words.add([len(edges), *edges])}


def literal_pattern(text: str) -> str:
    return "".join(
        character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text
    )


class _Compiler:
    def __init__(self, regex: str) -> None:
        self.regex = self.rest = regex
        self.sets: list[int] = []

    def refuse(self, what: str) -> NoReturn:
        raise NotReproducibleError(f"{what} in the tokenizer's pattern {self.regex[:200]!r}")

    def alternatives(self, ignores_case: bool) -> list[_Step]:
        first: list[_Step] = []
        while self.rest[:1] not in ("", "|", ")"):
            first += self._counted(self._atom(ignores_case))
        if self.rest.startswith("|"):
            self._take(1)
            others = self.alternatives(ignores_case)
            past = _Step(_Action.JUMP, len(others) + 1)
            first = [_Step(_Action.TRY, len(first) + 2), *first, past, *others]
        if len(first) > _MOST_STEPS:
            self.refuse(f"more than {_MOST_STEPS} steps")
        return first

    def _take(self, count: int) -> str:
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def _atom(self, ignores_case: bool) -> list[_Step]:
        if group := _GROUP.match(self.rest):
            self._take(group.end())
            inside = self.alternatives(ignores_case or group[1] == "i:")
            self._take(1)
            action = {"=": _Action.IF_AHEAD, "!": _Action.UNLESS_AHEAD}.get(group[1])
            return _ahead(action, inside) if action else inside
        if self.rest[0] == "$":
            self._take(1)
            return _ahead(_Action.UNLESS_AHEAD, self._one_of(members(r"[^\n]")))
        if escape := _ESCAPE.match(self.rest):
            atom = self._take(escape.end())
        elif self.rest[0] in "\\(^?*+{":
            self.refuse(f"'{self.rest[:3]}'")
        else:
            atom = self._take(self._class_length() if self.rest[0] == "[" else 1)
        if len(atom) == 1 and atom != "." and not (ignores_case and atom.isalpha()):
            return self._one_of((ord(atom), ord(atom) + 1))
        return self._one_of(members(f"(?i:{atom})" if ignores_case else atom))

    def _class_length(self) -> int:
        depth = 0
        for piece in re.finditer(r"\\.|\[\^?\]?|\]", self.rest, re.DOTALL):
            depth += {"[": 1, "]": -1, "\\": 0}[piece[0][0]]
            if depth == 0:
                break
        return piece.end()

    def _one_of(self, edges: tuple[int, ...]) -> list[_Step]:
        place = len(self.sets)
        self.sets += [len(edges), *edges]
        return [_Step(_Action.REPEAT, place, 1, 1)]

    def _counted(self, steps: list[_Step]) -> list[_Step]:
        if not (count := _COUNT.match(self.rest)):
            return steps
        self._take(count.end())
        sign, is_possessive, low, comma, high = count.groups()
        if sign:
            least, most = int(sign == "+"), 1 if sign == "?" else _ENDLESS
        else:
            least, most = int(low), int(high or _ENDLESS) if comma else int(low)
        if [step[2:] for step in steps] == [(1, 1)]:
            action = _Action.REPEAT_ALL if is_possessive else _Action.REPEAT
            return [_Step(action, steps[0].target, least, most)]
        if is_possessive or most * len(steps) > _MOST_STEPS:
            self.refuse(f"a group followed by '{count[0]}'")
        optional: list[_Step] = []
        for _ in range(most - least):
            optional = [_Step(_Action.TRY, len(steps) + len(optional) + 1), *steps, *optional]
        return steps * least + optional


def _ahead(action: _Action, steps: list[_Step]) -> list[_Step]:
    return [_Step(action, len(steps) + 2), *steps, _Step(_Action.ACCEPT)]


def _can_be_empty(steps: list[_Step]) -> bool:
    reached = {0}
    for at, step in enumerate(steps):
        if at in reached and step.action in (_Action.REPEAT, _Action.REPEAT_ALL):
            reached |= set() if step.least else {at + 1}
        elif at in reached:
            reached |= {at + step.target, at + (1 if step.action == _Action.TRY else step.target)}
    return len(steps) in reached
