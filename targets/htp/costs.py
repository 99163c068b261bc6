"""The HTP's `Costs`, fitted to Qualcomm's estimates."""

from collections.abc import Sequence

from npuc.dialects.llm.delta_rule import MOST_ROWS_IN_TURN
from npuc.dialects.step.program import CacheBuffer, Program

_CYCLES_A_MICROSECOND = 1500
WEIGHT_RATE = TENSOR_RATE = 30 * _CYCLES_A_MICROSECOND
_CACHE_RATE = 22 * _CYCLES_A_MICROSECOND
_UNEXPLAINED = 10**6 / _CYCLES_A_MICROSECOND
# Recurrent state is rewritten for each row of a short step, and a block at a time in a long one.
_STATE_IN_TURN, _STATE_IN_BLOCKS = 3_200, 23_000


def step_time(step: Program, caches: Sequence[CacheBuffer], one_pass: float, rows: int) -> float:
    """It computes every row of its graph, whether or not that is in use."""
    entries = sum(min(step.past, cache.entries) * cache.bytes_a_token for cache in caches)
    states = sum(cache.bytes for cache in caches if cache.is_state) * (step.rows - 1)
    recurring = states / (_STATE_IN_TURN if step.rows <= MOST_ROWS_IN_TURN else _STATE_IN_BLOCKS)
    passes = 1 + step.rows * (0.0055 + 4e-6 * step.context)
    return one_pass * passes + (entries / _CACHE_RATE + recurring)


def decode_time(weight_bytes: int, cache_bytes: int) -> float:
    """Of a step that is not built yet."""
    return _UNEXPLAINED + weight_bytes / WEIGHT_RATE + cache_bytes / _CACHE_RATE
