"""Verifying a module op by op, so that each error names its culprit."""

from __future__ import annotations

import weakref

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.lexer import Span

from npuc.ir.diagnostics import Diagnostic, Excerpt, InputError
from npuc.ir.locations import module_path, source_of

spans: weakref.WeakKeyDictionary[Operation, Span[str]] = weakref.WeakKeyDictionary()
"""Where each parsed op stands in its text."""


def at_span(span: Span[str], message: str, notes: tuple[str, ...] = ()) -> Diagnostic:
    text = span.input.content
    start = text.rfind("\n", 0, span.start) + 1
    line, number = text[start:].partition("\n")[0], text.count("\n", 0, start) + 1
    column = span.start - start
    place = f"{span.input.name}:{number + span.line_offset}:{column + 1}"
    return Diagnostic(message, place=place, excerpt=Excerpt(line, column, span.len), notes=notes)


def at_op(op: Operation, message: str) -> Diagnostic:
    """An error that points at the op: in its text if it was parsed, or else at its source."""
    if op not in spans:
        return Diagnostic(message, place=source_of(op))
    path = module_path(op)
    return at_span(spans[op], message, (f"the op comes from {path}",) if path else ())


def verify(module: ModuleOp) -> None:
    """Raise `InputError` with every op that breaks a rule."""
    problems = []
    for op in module.walk(region_first=True):
        try:
            op.verify_()
        except VerifyException as error:
            problems.append(at_op(op, f"{op.name}: {error}"))
    if problems:
        raise InputError(*problems[:20])
