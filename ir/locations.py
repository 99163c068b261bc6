"""Where an op came from: a module path in the source model, or a place in a file."""

from __future__ import annotations

import weakref

import attrs
from xdsl.dialects.builtin import FileLineColLoc, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Operation
from xdsl.utils.lexer import Span

from npuc.ir.diagnostics import Diagnostic, Excerpt, Severity


def module_location(path: str) -> NameLoc:
    return NameLoc(StringAttr(path), NoneAttr())


def module_path(op: Operation) -> str | None:
    """Such as `model.layers.3.mlp.down_proj`, if the op came from a checkpoint."""
    return op.location.desc.data if isinstance(op.location, NameLoc) else None


def source_of(op: Operation) -> str | None:
    """The op's module path, or else its `file:line:column`."""
    place = op.location
    if isinstance(place, FileLineColLoc):
        return f"{place.filename.data}:{place.line.data}:{place.column.data}"
    return module_path(op)


positions: weakref.WeakKeyDictionary[Operation, tuple[Span[str], int]] = weakref.WeakKeyDictionary()
"""Where each parsed op stands in its text, and on which line."""


def at_span(span: Span[str], message: str, line: int | None = None) -> Diagnostic:
    """An error that shows a place in a text. Further lines of `message` are its remedies."""
    text = span.input.content
    position = min(span.start, len(text.rstrip()) if span.start >= len(text) else span.start)
    start, stop = text.rfind("\n", 0, position) + 1, text.find("\n", position)
    line = line or text.count("\n", 0, start) + 1
    headline, *remedies = message.split("\n")
    return Diagnostic(
        headline,
        place=f"{span.input.name}:{line}:{position - start + 1}",
        excerpt=Excerpt(
            text[start : stop if stop >= 0 else None].rstrip(), position - start, span.len
        ),
        help=tuple(remedies),
    )


def at_op(op: Operation, message: str, severity: Severity = "error") -> Diagnostic:
    """A diagnostic that points at the op: in its text if it was parsed, or else at its source."""
    if op not in positions:
        return Diagnostic(message, severity, place=source_of(op))
    span, line = positions[op]
    notes = (f"the op comes from {path}",) if (path := module_path(op)) else ()
    return attrs.evolve(at_span(span, "", line), message=message, severity=severity, notes=notes)
