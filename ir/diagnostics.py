"""Diagnostics as data, and the exceptions that carry them to the user."""

import difflib
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import attrs

Severity = Literal["error", "warning", "remark"]
_WIDEST_EXCERPT = 160


@attrs.frozen
class Excerpt:
    """A line of text with the part at fault marked. `column` counts from 0."""

    text: str
    column: int = 0
    length: int = 1
    label: str = ""

    def render(self) -> list[str]:
        start = max(0, self.column - _WIDEST_EXCERPT // 2) if self._too_wide else 0
        shown = self.text[start : start + _WIDEST_EXCERPT].replace("\t", " ")
        column = self.column - start
        carets = "^" * max(1, min(self.length, len(shown) - column))
        return [shown, f"{' ' * column}{carets} {self.label}".rstrip()]

    @property
    def _too_wide(self) -> bool:
        return self.column + self.length > _WIDEST_EXCERPT


@attrs.frozen
class Diagnostic:
    """One cause: a headline, a place, notes for context and help for the remedy."""

    message: str
    severity: Severity = "error"
    code: str | None = None
    place: str | None = None
    op: str | None = None
    excerpt: Excerpt | None = None
    notes: tuple[str, ...] = ()
    help: tuple[str, ...] = ()

    def render(self) -> str:
        code = f"[{self.code}]" if self.code else ""
        lines = [f"{self.severity}{code}: {self.message}"]
        if self.place:
            lines.append(f"  --> {self.place}")
        if self.excerpt:
            lines += [f"   |  {line}" for line in self.excerpt.render()]
        lines += [f"   = note: {note}" for note in self.notes]
        lines += [f"   = help: {remedy}" for remedy in self.help]
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, _: field.name != "excerpt")


class NpucError(Exception):
    """A failure that the user can act on. The commands print it, with no traceback."""

    exit_status: ClassVar[int] = 2

    def __init__(self, *causes: str | Diagnostic, help: str | None = None) -> None:
        remedies = (help,) if help else ()
        self.diagnostics = tuple(
            Diagnostic(cause, help=remedies) if isinstance(cause, str) else cause
            for cause in causes
        )
        super().__init__(*self.diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(diagnostic.render() for diagnostic in self.diagnostics)


class InputError(NpucError):
    """The input is wrong or unsupported: exit status 2."""


class RefusalError(NpucError):
    """The input is well formed and the answer is no, as when an op won't lower: exit status 1."""

    exit_status = 1


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a slip for."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower()[:200], by_lower_case, n=1, cutoff=0.6)
    return by_lower_case[matches[0]] if matches else None


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a mistyped name: it offers the nearest one, or else lists them."""
    choices = sorted(known)
    match = nearest(name, choices)
    remedy = f"did you mean '{match}'?" if match else f"choose from: {', '.join(choices)}"
    return InputError(f"unknown {kind} '{name}'", help=remedy if choices else None)
