"""Rough times of steps, in microseconds, which the manifest carries for every runtime's planner."""

import math
from collections.abc import Iterable, Sequence

from npuc.dialects.step.program import CacheBuffer, Program
from npuc.targets.costs import costs_of

_LEAST_PASS = 1000
A_CALL = 100
"""A guess at what a call of a graph costs beyond its work. A draft's pass may be no more."""
# Fitted to benchmarks/host_time.py, on one x86 core.
_A_STEP = 10
_A_LOGIT_SCANNED = 3e-4
_A_LOGIT_SAMPLED = 2e-3
_A_CACHE_RUN = 5e-3
_A_BYTE_MOVED = 1e-4
_A_TOKEN_DRAFTED_FROM = 3e-3


def step_costs(
    step: Program,
    caches: Iterable[CacheBuffer],
    weight_bytes: int,
    is_draft: bool = False,
    unread: Sequence[float] = (),
) -> tuple[int, ...]:
    """The step's time with 1, 2, ... rows in use, the host's share included.

    `unread` is, for each of those, how many of the bytes are of experts that no row chose.
    """
    costs, caches, unread = costs_of(step.target), [*caches], unread or [0] * step.rows
    streaming = (weight_bytes - unread[0]) / costs.WEIGHT_RATE
    one_pass = streaming + A_CALL if is_draft else max(streaming, _LEAST_PASS)

    def time(rows: int) -> float:
        own = costs.step_time(step, caches, one_pass, rows) + host_microseconds(step, caches, rows)
        return own + (unread[0] - unread[rows - 1]) / costs.WEIGHT_RATE

    return tuple(round(time(rows)) for rows in range(1, step.rows + 1))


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
