"""Progress of long work, and the time that each stage took.

Library code calls `stage` and `track`. Nothing is shown until a front end installs a `Listener`.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")


class Listener:
    """Told what is going on. This base ignores it all."""

    def started(self, title: str) -> None:
        """A stage began, perhaps inside another."""

    def advanced(self, done: int, total: int) -> None:
        """The innermost stage has got this far."""

    def finished(self, title: str, seconds: float) -> None:
        """The innermost stage ended, well or badly."""


_listener = ContextVar("listener", default=Listener())  # noqa: B039  (it has no state)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def stage(title: str) -> Iterator[None]:
    listener, start = _listener.get(), time.perf_counter()
    listener.started(title)
    try:
        yield
    finally:
        listener.finished(title, time.perf_counter() - start)


def advance(done: int, total: int) -> None:
    _listener.get().advanced(done, total)


def track(items: Collection[_Item]) -> Iterator[_Item]:
    """The items, each one advancing the current stage."""
    for done, item in enumerate(items):
        advance(done, len(items))
        yield item
    advance(len(items), len(items))
