"""Whether the Python code that comes with a checkpoint may run."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

HELP = "run the Python code that a checkpoint comes with; read it first"
_trusted = ContextVar("trusted", default=False)


@contextlib.contextmanager
def trusting(remote_code: bool) -> Iterator[None]:
    """Within the block, a checkpoint's own code may run."""
    token = _trusted.set(remote_code or _trusted.get())
    try:
        yield
    finally:
        _trusted.reset(token)


def is_trusted() -> bool:
    return _trusted.get()
