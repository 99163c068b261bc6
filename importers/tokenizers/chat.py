"""Rendering a chat template. It is a stranger's program, so it runs in a process of its own."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from npuc.ir.diagnostics import InputError

Message = Mapping[str, Any]

_CPU_SECONDS = 3
_MEMORY = 1 << 30
# For systems that can't limit CPU time. It is long, because the machine may be busy.
_WALL_SECONDS = 30
_REMEDY = "repair the checkpoint's chat template, or give plain text with --raw"


def render_chats(
    template: str, chats: Sequence[Sequence[Message]], variables: Mapping[str, Any]
) -> list[str]:
    request = {
        "template": template,
        "chats": [[dict(message) for message in chat] for chat in chats],
        "variables": dict(variables),
        "cpu_seconds": _CPU_SECONDS,
        "memory": _MEMORY,
    }
    command = [sys.executable, "-P", str(Path(__file__).with_name("chat_sandbox.py"))]
    try:
        done = subprocess.run(
            command, input=json.dumps(request).encode(), capture_output=True, timeout=_WALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        done = None
    if done is None or done.returncode < 0:
        message = f"the chat template was stopped at its limit of {_CPU_SECONDS} seconds"
        raise InputError(message, help=_REMEDY)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"the chat template failed: {reason}", help=_REMEDY)
    texts: list[str] = json.loads(done.stdout)
    return texts
