"""Rendering a chat template. It is a stranger's program, so it runs in a process of its own."""

import atexit
import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from npuc.ir.diagnostics import InputError

Message = Mapping[str, Any]

_CPU_SECONDS = 3
_MEMORY = 1 << 30
# For systems that can't limit CPU time. It is long, because the machine may be busy.
_WALL_SECONDS = 30
_REMEDY = "repair the checkpoint's chat template, or give plain text with --raw"


class _Sandbox:
    """The process stays up between chats, since starting it takes far longer than rendering."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, request: bytes) -> bytes:
        """Its line in answer, or nothing if it was stopped."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.close()
                command = [sys.executable, "-P", str(Path(__file__).with_name("chat_sandbox.py"))]
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
            process, answer = self._process, b""
            assert process.stdin is not None
            assert process.stdout is not None
            timer = threading.Timer(_WALL_SECONDS, process.kill)
            try:
                timer.start()
                with suppress(BrokenPipeError):
                    process.stdin.write(request + b"\n")
                    process.stdin.flush()
                answer = process.stdout.readline()
            finally:
                timer.cancel()
                if not answer.endswith(b"\n"):
                    self.close()
            return answer if self._process else b""

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def _sandbox_of(process_id: int) -> _Sandbox:
    """A forked process must not share its parent's."""
    sandbox = _Sandbox()
    atexit.register(sandbox.close)
    return sandbox


def render_template(
    template: str, each: Sequence[Mapping[str, Any]], date: str | None = None
) -> list[str]:
    """A text for each set of variables. The template takes today to be `date`, if one is given."""
    request = {
        "template": template,
        "each": each,
        "date": date,
        "cpu_seconds": _CPU_SECONDS,
        "memory": _MEMORY,
    }
    try:
        line = json.dumps(request, default=dict).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the messages must be JSON: {error}") from None
    if not (answer := _sandbox_of(os.getpid()).ask(line)):
        message = f"the chat template was stopped at its limit of {_CPU_SECONDS} seconds"
        raise InputError(message, help=_REMEDY)
    texts: list[str] | str = json.loads(answer)
    if isinstance(texts, str):
        raise InputError(f"the chat template failed: {texts}", help=_REMEDY)
    return texts
