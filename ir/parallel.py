"""Spreading NumPy work over the machine's cores."""

import contextvars
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import ParamSpec, Self, TypeVar

from threadpoolctl import threadpool_limits

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")
_MOST_THREADS = 8  # each holds its own temporary arrays


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Threads:
    """A thread for each core, in each of which BLAS uses one.

    Unlike BLAS's own threads, these also share out the elementwise work between the products.
    """

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._stack.enter_context(threadpool_limits(1))
        self._pool = ThreadPoolExecutor(min(cores(), _MOST_THREADS))
        self._stack.callback(self._pool.shutdown, cancel_futures=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def start(
        self,
        function: Callable[_Arguments, _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> Future[_Result]:
        context = contextvars.copy_context()
        return self._pool.submit(lambda: context.run(function, *arguments, **keywords))

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Not for use within one of the threads, which would wait for itself."""
        return [future.result() for future in [self.start(function, item) for item in items]]
