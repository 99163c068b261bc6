"""Calling a module's functions in a process of its own, under limits on CPU time and memory.

It is for strangers' programs, such as chat templates and schemas, which may loop or crash.
Arguments and results are JSON, and an `InputError` is raised again in the caller.
"""

import importlib
import json
import math
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from npuc.ir.diagnostics import InputError

# For systems that can't limit CPU time. It is long, because the machine may be busy.
_WALL_TO_CPU = 10


class StoppedError(Exception):
    """The process passed a limit, or crashed."""


class Sandbox:
    """The process stays up between calls, since starting it takes far longer than most of them."""

    def __init__(self, module: str, memory: int) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, module, str(memory)]
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def call(self, function: str, *arguments: Any, cpu_seconds: int) -> Any:
        request = json.dumps([function, arguments, cpu_seconds], default=dict).encode()
        with self._lock:
            failure, result = json.loads(self._exchange(request, _WALL_TO_CPU * cpu_seconds))
        if failure:
            raise InputError(failure, help=result)
        return result

    def _exchange(self, request: bytes, seconds: int) -> bytes:
        if not self.is_running:
            self.close()
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
            )
        process, answer = self._process, b""
        assert process and process.stdin and process.stdout  # noqa: PT018
        timer = threading.Timer(seconds, process.kill)
        try:
            timer.start()
            with suppress(BrokenPipeError):
                process.stdin.write(request + b"\n")
                process.stdin.flush()
            if not (answer := process.stdout.readline()).endswith(b"\n"):
                raise StoppedError
            return answer
        finally:
            timer.cancel()
            if not answer.endswith(b"\n"):
                self.close()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()


def _limit_resources(cpu_seconds: int, memory: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    deadline = math.ceil(time.process_time()) + cpu_seconds
    limits = {resource.RLIMIT_CPU: deadline, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = memory
    for kind, wanted in limits.items():
        _, ceiling = resource.getrlimit(kind)
        limit = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(kind, (limit, ceiling))


def _answer_calls(module: object, memory: int) -> None:
    for function, arguments, cpu_seconds in map(json.loads, sys.stdin):
        _limit_resources(cpu_seconds, memory)
        try:
            answer = [None, getattr(module, function)(*arguments)]
        except InputError as error:
            answer = [error.diagnostics[0].message, "; ".join(error.diagnostics[0].help)]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _answer_calls(importlib.import_module(sys.argv[1]), int(sys.argv[2]))
