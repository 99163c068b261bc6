"""Checking diagnostics against `// expected-error {{text}}` comments, as `mlir-opt` does."""

import re
from collections.abc import Iterator, Sequence

import attrs

from npuc.ir.diagnostics import Diagnostic, Excerpt

_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)?\s*"
    r"(@(?P<offset>[+-]\d{1,9}|above|below|unknown))?\s*\{\{(?P<text>.*)\}\}"
)


@attrs.frozen
class _Expectation:
    severity: str
    pattern: re.Pattern[str]
    line: int | None
    unmet: Diagnostic

    def is_met_by(self, diagnostic: Diagnostic, file: str) -> bool:
        place = re.fullmatch(rf"{re.escape(file)}:(\d+):\d+", diagnostic.place or "")
        # A diagnostic about a whole module or an imported op has no line to disagree on.
        if place and self.line not in (None, int(place[1])):
            return False
        if self.severity == "note":
            return any(map(self.pattern.search, (*diagnostic.notes, *diagnostic.help)))
        code = f"[{diagnostic.code}] " if diagnostic.code else ""
        found = self.pattern.search(code + diagnostic.message)
        return diagnostic.severity == self.severity and found is not None


def mismatches(text: str, file: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each expectation in `text` that was not met, and each unexpected diagnostic.

    Remarks count as unexpected only in a text that expects some.
    """
    expectations = list(_expectations(text, file))
    unclaimed, problems = list(diagnostics), []
    for expectation in expectations:
        pool = diagnostics if expectation.severity == "note" else unclaimed
        match = next((found for found in pool if expectation.is_met_by(found, file)), None)
        if match is None:
            problems.append(expectation.unmet)
        elif pool is unclaimed:
            unclaimed.remove(match)
    checks_remarks = any(expectation.severity == "remark" for expectation in expectations)
    return problems + [
        attrs.evolve(
            found, severity="error", message=f"unexpected {found.severity}: {found.message}"
        )
        for found in unclaimed
        if found.severity != "remark" or checks_remarks
    ]


def _expectations(text: str, file: str) -> Iterator[_Expectation]:
    lines = dict(enumerate(text.split("\n"), 1))
    for number, line in lines.items():
        if "//" not in line or not (match := _EXPECTATION.search(line, line.index("//"))):
            continue
        unmet = Diagnostic(
            f'expected {match["severity"]} "{match["text"]}" was not produced',
            place=f"{file}:{number}:{match.start() + 1}",
            excerpt=Excerpt(line, match.start(), len(match[0])),
        )
        pattern = _pattern(match["text"], bool(match["regex"]))
        yield _Expectation(
            match["severity"], pattern, _target(match["offset"], number, lines), unmet
        )


def _pattern(text: str, with_regex: bool) -> re.Pattern[str]:
    """Literal text, in which an `-re` expectation may hold `{{regular expressions}}`."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if with_regex else [text]
    try:
        return re.compile("".join(p if i % 2 else re.escape(p) for i, p in enumerate(parts)))
    except re.error:
        return re.compile(re.escape(text))


def _target(offset: str | None, number: int, lines: dict[int, str]) -> int | None:
    if offset == "unknown":
        return None
    if offset not in ("above", "below"):
        return number + int(offset or 0)
    step = 1 if offset == "below" else -1
    number += step
    while _EXPECTATION.search(lines.get(number, "")):
        number += step
    return number
