"""Progress of long work, and the time that each stage took.

Library code calls `stage` and `track`. Nothing is shown until a front end installs a `Listener`.
A stage's progress never starts again: a loop inside a tracked loop fills only its item's share of
the stage, and so does one inside `part`.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

_Item = TypeVar("_Item")


class Listener:
    """Told what is going on. This base ignores it all."""

    def started(self, title: str) -> None:
        """A stage began, perhaps inside another."""

    def advanced(self, done: float, total: float) -> None:
        """The innermost stage has got this far."""

    def noted(self, text: str) -> None:
        """The innermost stage has this to show so far, such as a running score."""

    def finished(self, title: str, seconds: float) -> None:
        """The innermost stage ended, well or badly."""


@dataclass
class _Span:
    """The share of a stage that the work in hand fills."""

    start: float = 0.0
    size: float = 1.0


_span = ContextVar[_Span | None]("span", default=None)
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
    outer = _span.get()
    _span.set(_Span())
    try:
        yield
    finally:
        _span.set(outer)
        listener.finished(title, time.perf_counter() - start)


@contextmanager
def part(start: float, stop: float) -> Iterator[None]:
    """Whatever advances within the block moves the stage only between these shares of it."""
    span = _span.get() or _Span()
    whole = span.start, span.size
    span.start, span.size = span.start + start * span.size, (stop - start) * span.size
    try:
        yield
    finally:
        span.start, span.size = whole


def within(start: float, stop: float, items: Iterator[_Item]) -> Iterator[_Item]:
    """Items that report their own progress, as a `part` of the stage."""
    with part(start, stop):
        yield from items


def advance(done: float, total: float) -> None:
    if (span := _span.get()) is None or span == _Span():
        _listener.get().advanced(done, total)
    else:
        _listener.get().advanced(span.start + span.size * done / (total or 1), 1)


def note(text: str) -> None:
    _listener.get().noted(text)


def track(
    items: Collection[_Item], cost: Callable[[_Item], float] = lambda _: 1
) -> Iterator[_Item]:
    """The items, each one advancing the current stage in proportion to its cost."""
    costs = [*map(cost, items)]
    done, total = 0.0, sum(costs) or 1
    for item, its_cost in zip(items, costs, strict=True):
        advance(done, total)
        with part(done / total, (done + its_cost) / total):
            yield item
        done += its_cost
    advance(total, total)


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

    def noted(self, text: str) -> None:
        with self._lock:
            self._target.noted(text)

    def advanced(self, done: float, total: float) -> None:
        with self._lock:
            if self._is_stopped:
                raise CancelledError
            self._target.advanced(done, total)

    def finished(self, title: str, seconds: float) -> None:
        with self._lock:
            self._target.finished(self._titles.pop(), seconds)
