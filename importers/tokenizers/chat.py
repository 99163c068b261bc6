"""Rendering a chat template. It is a stranger's program, so it runs in a process of its own."""

import atexit
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from npuc.ir.diagnostics import InputError
from npuc.ir.sandbox import Sandbox, StoppedError

Message = Mapping[str, Any]

_CPU_SECONDS = 3
_MEMORY = 1 << 30
_REMEDY = "repair the checkpoint's chat template, or give plain text with --raw"


@functools.cache
def _sandbox_of(process_id: int) -> Sandbox:
    """A forked process must not share its parent's."""
    sandbox = Sandbox(f"{__name__}_sandbox", _MEMORY)
    atexit.register(sandbox.close)
    return sandbox


def render_template(
    template: str, each: Sequence[Mapping[str, Any]], date: str | None = None
) -> list[str]:
    """A text for each set of variables. The template takes today to be `date`, if one is given."""
    try:
        texts: list[str] | str = _sandbox_of(os.getpid()).call(
            "render", template, each, date, _MEMORY, cpu_seconds=_CPU_SECONDS
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the messages must be JSON: {error}") from None
    except StoppedError:
        message = f"the chat template was stopped at its limit of {_CPU_SECONDS} seconds"
        raise InputError(message, help=_REMEDY) from None
    if isinstance(texts, str):
        raise InputError(f"the chat template failed: {texts}", help=_REMEDY)
    return texts
