"""Warnings and remarks: diagnostics that don't stop the work.

Unless a front end collects them, warnings go to standard error and remarks are dropped.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from npuc.ir.diagnostics import Diagnostic

if TYPE_CHECKING:
    from xdsl.ir import Operation


def show_warnings(diagnostic: Diagnostic) -> None:
    if diagnostic.severity != "remark":
        print(diagnostic.render(), file=sys.stderr)


_receiver = ContextVar[Callable[[Diagnostic], None]]("receiver", default=show_warnings)


@contextmanager
def receiving(receiver: Callable[[Diagnostic], None]) -> Iterator[None]:
    """Send the block's warnings and remarks to `receiver`."""
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


def report(diagnostic: Diagnostic) -> None:
    _receiver.get()(diagnostic)


def warn(message: str, help: str | None = None) -> None:
    """Tell the user of something that may not be what they meant."""
    report(Diagnostic(message, "warning", help=(help,) if help else ()))


def remark(op: Operation, message: str) -> None:
    """Say what a pass did to an op, or why it declined. `npuc-opt --remarks` shows these."""
    from npuc.ir.locations import at_op  # xDSL is slow to import, and the runtime never needs it

    report(at_op(op, message, "remark"))
