"""The models share the machine, so requests take turns on one thread."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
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
    """One request's work. It is done on the models' thread, and read on the event loop's."""

    def __init__(self, thread: ThreadPoolExecutor, work: Callable[[Job], Iterable[Any]]) -> None:
        self._loop = asyncio.get_running_loop()
        self._results = asyncio.Queue[Any]()
        self._relay = progress.Relay()
        self._reply: Reply | None = None
        self._is_cancelled = False
        self.future: Future[None] = thread.submit(self._run, work)

    async def next(self) -> Any:
        """What the work gave next, or None after its last."""
        if isinstance(result := await self._results.get(), ApiError):
            raise result
        return result

    def start(self, model: Model, prompt: Any, settings: Mapping[str, Any]) -> Reply:
        """For the work: a reply that ends when the job is cancelled."""
        self._reply = None
        self._reply = reply = model.stream(prompt, **settings)
        if self._is_cancelled:
            raise CancelledError
        return reply

    def cancel(self) -> None:
        self._is_cancelled = True
        self.future.cancel()
        (reply.cancel if (reply := self._reply) else self._relay.stop)()
        self._results.put_nowait(ApiError(_CLIENT_LEFT, "the request was cancelled"))

    def _run(self, work: Callable[[Job], Iterable[Any]]) -> None:
        def send(result: Any) -> None:
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)

        try:
            with remarks.receiving(_warn_once), progress.listening(self._relay):
                for result in work(self):
                    send(result)
            send(None)
        except CancelledError:
            pass
        except Exception as error:
            if (failure := ApiError.of(error, is_clients=self._reply is None)).status >= 500:
                _log.error("a request failed: %s", error, exc_info=not isinstance(error, NpucError))
            send(failure)


class Queue:
    def __init__(self, most_waiting: int) -> None:
        self._most_waiting, self._jobs = most_waiting, list[Job]()
        self._thread = ThreadPoolExecutor(1, "models")

    def submit(self, work: Callable[[Job], Iterable[Any]]) -> Job:
        self._jobs = [job for job in self._jobs if not job.future.done()]
        if len(self._jobs) > self._most_waiting:
            message = f"the model is busy, and its queue of {self._most_waiting} is full: try again"
            raise ApiError(429, message, code="queue_full")
        self._jobs.append(job := Job(self._thread, work))
        return job

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()
        self._thread.shutdown()
