"""The CPU's `Costs`, fitted to timings of its kernels."""

from collections.abc import Sequence

from npuc.dialects.step.program import CacheBuffer, Program

WEIGHT_RATE = 20_000
TENSOR_RATE = 10_000


def step_time(step: Program, caches: Sequence[CacheBuffer], one_pass: float, rows: int) -> float:
    """It computes only the rows that are in use."""
    return one_pass * max(1 + 0.04 * (rows - 1), 0.45 + rows / 8)
