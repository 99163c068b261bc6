"""How many threads the CPU's work gets."""

import os

from npuc.ir.diagnostics import InputError

MOST_THREADS = 256
# Decoding is bound by memory long before this, and spare threads only add waiting.
_MOST_DEFAULT_THREADS = 8


def default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_DEFAULT_THREADS)


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= MOST_THREADS:
        raise InputError(f"--threads must be from 1 to {MOST_THREADS}, not {threads}")
