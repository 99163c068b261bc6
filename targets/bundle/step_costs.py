"""Rough times of steps, in microseconds, which the manifest carries for every runtime's planner."""

import math
from collections.abc import Iterable

from npuc.dialects.llm.delta_rule import MOST_ROWS_IN_TURN
from npuc.dialects.step.program import CacheBuffer, Program

# Fitted to the vendor's estimates, and to timings of the CPU's kernels. Bytes a microsecond.
_WEIGHT_STREAM = {"npu": 45_000, "cpu": 20_000}
_NPU_CACHE_STREAM = 33_000
_LEAST_PASS = 1000
# Recurrent state is rewritten for each row of a short step, and a block at a time in a long one.
_STATE_IN_TURN, _STATE_IN_BLOCKS = 3_200, 23_000
# Fitted to benchmarks/host_time.py, on one x86 core.
_A_STEP = 10
_A_LOGIT_SCANNED = 3e-4
_A_LOGIT_SAMPLED = 2e-3
_A_CACHE_RUN = 5e-3
_A_BYTE_MOVED = 1e-4
_A_TOKEN_DRAFTED_FROM = 3e-3


def step_costs(step: Program, caches: Iterable[CacheBuffer], weight_bytes: int) -> tuple[int, ...]:
    """The step's time with 1, 2, ... rows in use, the host's share included."""
    one_pass, caches = max(weight_bytes / _WEIGHT_STREAM[step.target], _LEAST_PASS), [*caches]
    entries = sum(min(step.past, cache.entries) * cache.bytes_a_token for cache in caches)
    states = sum(cache.bytes for cache in caches if cache.is_state) * (step.rows - 1)
    recurring = states / (_STATE_IN_TURN if step.rows <= MOST_ROWS_IN_TURN else _STATE_IN_BLOCKS)
    reading = entries / _NPU_CACHE_STREAM + recurring if step.target == "npu" else 0

    def cost(rows: int) -> int:
        # The NPU computes every row of its graph, and the CPU only those in use.
        if step.target == "cpu":
            passes = max(1 + 0.06 * (rows - 1), 0.75 + rows / 8)
        else:
            passes = 1 + step.rows * (0.0055 + 4e-6 * step.context)
        return round(one_pass * passes + reading + host_microseconds(step, caches, rows))

    return tuple(map(cost, range(1, step.rows + 1)))


def host_microseconds(
    step: Program, caches: Iterable[CacheBuffer], rows: int, drafts: bool = True
) -> float:
    """The native runner's own work around a step with so many rows in use.

    With `drafts`, a verify step's rows are guesses, and not a prompt's tokens. Choosing tokens is
    apart, since a reply has as many whichever steps give them.
    """
    kept, drafted = (1, rows) if drafts and step.kind == "verify" else (rows, 0)
    appending = sum(
        _runs(cache) * _A_CACHE_RUN
        + (cache.bytes if cache.is_state else kept * cache.bytes_a_token) * _A_BYTE_MOVED
        for cache in caches
    )
    a_draft_row = step.vocabulary * _A_LOGIT_SCANNED + step.context * _A_TOKEN_DRAFTED_FROM
    return _A_STEP + appending + drafted * a_draft_row


def sampling_microseconds(vocabulary: int) -> float:
    """Choosing one token with the slowest sampler."""
    return vocabulary * _A_LOGIT_SAMPLED


def layout_microseconds(
    before: Program, after: Program, caches: Iterable[CacheBuffer], cached: int
) -> float:
    """Laying the cache out again between two steps that read it at different lengths."""
    if after.past in (0, before.past):
        return 0
    moved = (cache for cache in caches if min(before.past, after.past) < cache.entries)
    return sum(cached * cache.bytes_a_token for cache in moved) * _A_BYTE_MOVED


def _runs(cache: CacheBuffer) -> int:
    """The separate places in memory that one token's entry goes to."""
    return math.prod(cache.type.shape[: cache.token_axis])
