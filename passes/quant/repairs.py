"""Repairs: what `smooth-outliers` prescribes for a noisy op, and the record of those made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.remarks import remark
from npuc.ir.syntax import to_attribute, to_python
from npuc.targets.bundle.settings import REPORT

REPAIRS = "repairs"
"""The name of the manifest's report."""
SPLIT, CENTRE, WIDEN, SHRINK = "split_channels", "centre_keys", "widen_cache", "shrink_rows"
CENTRE_TABLE = "centre_table"
_MOST_LISTED = 4
_PREFIX = "repair."
_HELPER = "repair.helper"


def mark_as_helper(*values: SSAValue) -> None:
    """Their usual rows hardly matter and may be all noise, so `npuc diff` passes them over."""
    for value in values:
        assert isinstance(value.owner, Operation)
        value.owner.attributes[_HELPER] = to_attribute(True)


def is_helper(op: Operation) -> bool:
    return _HELPER in op.attributes


def decibels(noise: float) -> float:
    """The signal-to-noise ratio, given the noise's share of the signal's energy."""
    return round(-10 * math.log10(min(max(noise, 1e-12), 1e12)), 1)


@attrs.frozen
class Repair:
    """`before` and `after` are the op's estimated signal-to-noise ratios, in decibels."""

    remedy: str
    detail: Any = None
    """What the remedy needs to know: the channels to split off, say."""
    before: float | None = None
    after: float | None = None

    @staticmethod
    def of_noise(remedy: str, detail: Any, before: float, after: float) -> Repair:
        return Repair(remedy, detail, decibels(before), decibels(after))

    def prescribe(self, op: Operation) -> None:
        fields = {"with": self.detail, "before": self.before, "after": self.after}
        given = {key: value for key, value in fields.items() if value is not None}
        op.attributes[_PREFIX + self.remedy] = to_attribute(given)

    @staticmethod
    def taken_from(op: Operation, remedy: str) -> Repair | None:
        """What `prescribe` left, which is removed."""
        match to_python(op.attributes.pop(_PREFIX + remedy, None)):
            case None:
                return None
            case dict(fields) if fields.keys() <= {"with", "before", "after"}:
                return Repair(remedy, fields.get("with"), fields.get("before"), fields.get("after"))
        raise cannot_repair(op, remedy, "it must be a dictionary of `with`, `before` and `after`")

    def record(self, op: Operation, action: str) -> None:
        """Say in a remark, and in the compile's summary, what was done to the op."""
        module, name = op.get_toplevel_object(), op.results[0].name_hint or source_of(op)
        assert isinstance(module, ModuleOp)
        fields = attrs.asdict(
            self, filter=lambda key, value: value is not None and key.name != "detail"
        )
        entry = {"op": name or op.name, "action": action, **fields}
        earlier = to_python(module.attributes.get(REPORT + REPAIRS)) or []
        module.attributes[REPORT + REPAIRS] = to_attribute([*earlier, entry])
        remark(op, describe(entry).partition(": ")[2])


def describe(entry: dict[str, Any]) -> str:
    """One line on an entry of the report."""
    has_figures = "before" in entry and "after" in entry
    figures = f" ({entry['before']:.0f} dB to {entry['after']:.0f} dB)" if has_figures else ""
    return f"{entry['op']}: {entry['action']}{figures}"


def repair_lines(entries: Sequence[dict[str, Any]]) -> list[str]:
    """The report in brief: a remedy that many ops got is given once."""
    lines: list[str] = []
    for remedy in dict.fromkeys(entry["remedy"] for entry in entries):
        first, *others = alike = [entry for entry in entries if entry["remedy"] == remedy]
        if len(alike) <= _MOST_LISTED:
            lines += map(describe, alike)
        else:
            lines.append(f"{describe(first)}, and likewise {len(others)} more ops")
    return lines


def cannot_repair(op: Operation, remedy: str, reason: str) -> InputError:
    message = f"cannot apply `{_PREFIX}{remedy}` to {op.name}: {reason}"
    return InputError(Diagnostic(message, place=source_of(op), help=("remove the attribute",)))
