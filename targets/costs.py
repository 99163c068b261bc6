"""What each target says of its own speed. All are rough estimates for a recent phone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from npuc.dialects.step.program import CacheBuffer, Program
from npuc.targets.parts import part


class Costs(Protocol):
    """A target's `costs` module. Times are in microseconds, and rates in bytes a microsecond."""

    WEIGHT_RATE: int
    """Of reading weights."""
    TENSOR_RATE: int
    """Of getting through a small op's tensors."""

    def step_time(
        self, step: Program, caches: Sequence[CacheBuffer], one_pass: float, rows: int
    ) -> float:
        """With so many rows in use, if reading the weights once takes `one_pass`."""


def costs_of(target: str) -> Costs:
    found: Costs = part(target, "targets", "costs")
    return found
