"""Progress on standard error: one live line on a terminal, and an occasional line in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import attrs

from npuc.ir import progress

if TYPE_CHECKING:
    from rich.status import Status

_TICK_SECONDS = 0.2
_WORTH_A_LINE_SECONDS = 1.0
_LOG_SECONDS = 10.0
_ENOUGH_TO_JUDGE = 0.02


@attrs.define
class _Stage:
    title: str
    started: float = attrs.Factory(time.monotonic)
    note: str = ""
    share: float = 0.0
    _first: tuple[float, float] | None = None
    """When it first said how far it was, and its share then."""
    _ends: float = 0.0

    def advance(self, share: float, now: float) -> None:
        self._first = self._first or (now, share)
        then, earlier = self._first
        if share > self.share and share > earlier + _ENOUGH_TO_JUDGE:
            self._ends = now + (1 - share) * (now - then) / (share - earlier)
        self.share = max(self.share, share)

    def describe(self) -> str:
        share = f" {self.share:.0%}" if self.share else ""
        return f"{self.title}{share}{f' ({self.note})' if self.note else ''}"

    def time_left(self, now: float) -> str:
        if (seconds := self._ends - now) < 1:
            return ""
        rounded = f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} minutes"
        return f", about {rounded} left"


class _Display(progress.Listener):
    """Quick stages are never shown. A slow one is shown as it runs, and leaves its time."""

    def __init__(self) -> None:
        self._stages: list[_Stage] = []
        self._status: Status | None = None
        self._logged = 0.0
        self._lock = threading.Lock()

    def started(self, title: str) -> None:
        with self._lock:
            self._stages.append(_Stage(title))

    def advanced(self, done: float, total: float) -> None:
        with self._lock:
            if self._stages and total:
                self._stages[-1].advance(done / total, time.monotonic())

    def noted(self, text: str) -> None:
        with self._lock:
            if self._stages:
                self._stages[-1].note = text

    def finished(self, title: str, seconds: float) -> None:
        with self._lock:
            self._stages.pop()
            if not self._stages:
                self.clear()
                if seconds >= _WORTH_A_LINE_SECONDS and sys.exception() is None:
                    print(f"{seconds:6.1f} s  {title}", file=sys.stderr)

    def tick(self) -> None:
        with self._lock:
            now = time.monotonic()
            if (
                not self._stages
                or (elapsed := now - self._stages[0].started) < _WORTH_A_LINE_SECONDS
            ):
                return
            # Inner stages come and go, so only the outermost that counts gives figures.
            counting = next((stage for stage in self._stages if stage.share), self._stages[-1])
            titles = (s.describe() if s is counting else s.title for s in self._stages)
            doing = ": ".join(titles) + counting.time_left(now)
            if sys.stderr.isatty():
                self._show(f"{elapsed:4.0f} s  {doing}")
            elif now - max(self._logged, self._stages[0].started) > _LOG_SECONDS:
                self._logged = now
                print(f"{'…':>8}  {doing}", file=sys.stderr)

    def _show(self, line: str) -> None:
        from rich.console import Console
        from rich.text import Text

        if self._status is None:
            self._status = Console(stderr=True).status("")
            self._status.start()
        self._status.update(Text(line))

    def clear(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None


@contextmanager
def showing_progress() -> Iterator[None]:
    display, done = _Display(), threading.Event()

    def keep_ticking() -> None:
        while not done.wait(_TICK_SECONDS):
            display.tick()

    ticker = threading.Thread(target=keep_ticking, daemon=True)
    ticker.start()
    try:
        with progress.listening(display):
            yield
    finally:
        done.set()
        ticker.join()
        display.clear()
