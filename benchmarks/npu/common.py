"""What the sections of the NPU benchmark share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from npuc.dialects.step.program import Program
from npuc.tools.speed.estimate import prompt_graphs

Tables: TypeAlias = dict[str, list[dict[str, Any]]]
CHUNK, CONTEXT = 128, 1024


@attrs.frozen
class Setting:
    model: str
    soc: str
    text: Path
    work: Path
    confirm: str | None


def workloads(steps: Sequence[Program], is_baseline: bool) -> dict[str, list[str]]:
    """The graphs that each measured piece of work runs."""
    by_shape = {(step.rows, step.context): step for step in steps}
    chunk = by_shape[CHUNK, CONTEXT].graphs()

    def prompt(tokens: int) -> list[str]:
        return chunk * -(-tokens // CHUNK) if is_baseline else prompt_graphs(steps, tokens)

    return {
        "900-token prompt": prompt(900),
        "100-token prompt": prompt(100),
        "full-context chunk": chunk,
        "full-context decode": by_shape[1, CONTEXT].graphs(),
    }


def cycles_of(work: dict[str, list[str]], cycles: Callable[[str], float]) -> dict[str, float]:
    return {title: sum(map(cycles, names)) for title, names in work.items()}


def millions(cycles: float) -> str:
    return f"{cycles / 1e6:.2f}M"
