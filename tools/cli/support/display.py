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


@attrs.define
class _Stage:
    title: str
    started: float = attrs.Factory(time.monotonic)
    count: str = ""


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

    def advanced(self, done: int, total: int) -> None:
        if self._stages and total > 1:
            self._stages[-1].count = f" {done}/{total}"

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
            doing = ": ".join(stage.title + stage.count for stage in self._stages)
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
