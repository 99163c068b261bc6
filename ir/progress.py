"""Progress of long work, and the time that each stage took.

Library code calls `stage` and `track`. Nothing is shown until a front end installs a `Listener`.
"""

import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError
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


class Relay(Listener):
    """Listens to work in another thread, and passes it on only once `connect` is called."""

    def __init__(self) -> None:
        self._lock, self._target, self._titles = threading.Lock(), Listener(), list[str]()
        self._is_stopped = False

    def connect(self) -> None:
        """From now on the caller's listener hears of it, from the stages that are open."""
        with self._lock:
            self._target = _listener.get()
            for title in self._titles:
                self._target.started(title)

    def stop(self) -> None:
        """Have the work raise `CancelledError` when it next reports."""
        with self._lock:
            for title in reversed(self._titles):
                self._target.finished(title, 0)
            self._target, self._is_stopped = Listener(), True

    def started(self, title: str) -> None:
        with self._lock:
            if self._is_stopped:
                raise CancelledError
            self._titles.append(title)
            self._target.started(title)

    def advanced(self, done: int, total: int) -> None:
        with self._lock:
            if self._is_stopped:
                raise CancelledError
            self._target.advanced(done, total)

    def finished(self, title: str, seconds: float) -> None:
        with self._lock:
            self._target.finished(self._titles.pop(), seconds)
