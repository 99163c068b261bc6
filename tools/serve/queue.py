"""The model has one KV cache, so requests take turns on one thread."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from npuc.ir import progress, remarks
from npuc.ir.diagnostics import NpucError
from npuc.tools.running.model import Model
from npuc.tools.running.reply import Reply
from npuc.tools.serve.errors import ApiError

_CLIENT_LEFT = 499
_log = logging.getLogger("uvicorn.error")
_warn_once = functools.lru_cache(maxsize=64)(remarks.show_warnings)


class Job:
    """One request's reply, made on the model's thread and read on the event loop's."""

    def __init__(
        self, thread: ThreadPoolExecutor, model: Model, prompt: Any, settings: Mapping[str, Any]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._events = asyncio.Queue[str | Reply | ApiError]()
        self._reply: Reply | None = None
        self._is_cancelled = False
        self.future: Future[None] = thread.submit(self._run, model, prompt, settings)

    async def next(self) -> str | Reply:
        """An empty text once the request is accepted, then each piece, and last the whole reply."""
        if isinstance(event := await self._events.get(), ApiError):
            raise event
        return event

    def cancel(self) -> None:
        self._is_cancelled = True
        self.future.cancel()
        if self._reply:
            self._reply.cancel()
        self._events.put_nowait(ApiError(_CLIENT_LEFT, "the request was cancelled"))

    def _run(self, model: Model, prompt: Any, settings: Mapping[str, Any]) -> None:
        try:
            with remarks.receiving(_warn_once):
                self._reply = reply = model.stream(prompt, **settings)
                if self._is_cancelled:
                    return
                self._send("")
                for piece in reply:
                    self._send(piece)
            self._send(reply)
        except Exception as error:
            self._send(_failure(error, is_clients=self._reply is None))

    def _send(self, event: str | Reply | ApiError) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


class Call:
    """One request's work on the model's thread, which has a single result."""

    def __init__(self, thread: ThreadPoolExecutor, work: Callable[[], Any]) -> None:
        self._relay = progress.Relay()
        self.future = thread.submit(self._run, work)

    async def result(self) -> Any:
        await asyncio.wait([outcome := asyncio.wrap_future(self.future)])
        if outcome.cancelled():
            raise ApiError(_CLIENT_LEFT, "the request was cancelled")
        return outcome.result()

    def cancel(self) -> None:
        self.future.cancel()
        self._relay.stop()

    def _run(self, work: Callable[[], Any]) -> Any:
        try:
            with remarks.receiving(_warn_once), progress.listening(self._relay):
                return work()
        except CancelledError:
            raise ApiError(_CLIENT_LEFT, "the request was cancelled") from None
        except Exception as error:
            raise _failure(error, is_clients=True) from None


def _failure(error: Exception, is_clients: bool) -> ApiError:
    if (failure := ApiError.of(error, is_clients)).status >= 500:
        _log.error("a request failed: %s", error, exc_info=not isinstance(error, NpucError))
    return failure


class Queue:
    def __init__(self, model: Model, most_waiting: int) -> None:
        self._model, self._most_waiting = model, most_waiting
        self._thread = ThreadPoolExecutor(1, "model")
        self._jobs: list[Job | Call] = []

    def submit(self, prompt: Any, settings: Mapping[str, Any]) -> Job:
        self._make_room()
        self._jobs.append(job := Job(self._thread, self._model, prompt, settings))
        return job

    def call(self, work: Callable[[Model], Any]) -> Call:
        self._make_room()
        self._jobs.append(call := Call(self._thread, functools.partial(work, self._model)))
        return call

    def _make_room(self) -> None:
        self._jobs = [job for job in self._jobs if not job.future.done()]
        if len(self._jobs) > self._most_waiting:
            message = f"the model is busy, and its queue of {self._most_waiting} is full: try again"
            raise ApiError(429, message, code="queue_full")

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()
        self._thread.shutdown()
