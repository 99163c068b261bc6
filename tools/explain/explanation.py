"""What `explain` answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from npuc.ir.diagnostics import Diagnostic
from npuc.targets.socs import Soc

if TYPE_CHECKING:
    from npuc.tools.explain.vendor import Reduction


@attrs.frozen
class Movement:
    """How far a repair moved one of a model's outputs. `relative` is a ratio of RMS values."""

    largest: float
    relative: float

    def __str__(self) -> str:
        if not self.largest:
            return "did not move"
        return f"moved by {self.relative:.2%} of its RMS, and by {self.largest:.3g} at most"


@attrs.frozen
class Explanation:
    """`ok` is None if nothing fails but an op is unchecked, or if a log shows no error.

    `checked_by` says who was asked. `reductions` are the smallest graphs that fail in finalize.
    `verb` is what is asked of the input: to lower, to load, or, of a log, nothing. For ONNX,
    `on_cpu` has the nodes that would fall back to the CPU, and `moved` the outputs after a repair.
    """

    soc: Soc | None
    ok: bool | None
    diagnostics: Sequence[Diagnostic]
    checked_by: str = "the rules"
    ops: int = 0
    reductions: Sequence[Reduction] = ()
    output: Path | None = None
    verb: str | None = "lower"
    on_cpu: Sequence[str] = ()
    moved: Mapping[str, Movement] = attrs.Factory(dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "soc": self.soc and self.soc.name,
            "checked_by": self.checked_by,
            "ops": self.ops,
            "diagnostics": [diagnostic.to_json() for diagnostic in self.diagnostics],
            "reduced": [
                {
                    "ops": [n.name for n in each.graph.nodes],
                    "ir": str(each.ir),
                    "json": str(each.json),
                }
                for each in self.reductions
            ],
            "output": self.output and str(self.output),
            "on_cpu": list(self.on_cpu),
            "moved": {name: attrs.asdict(movement) for name, movement in self.moved.items()},
        }
