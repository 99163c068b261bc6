"""Modules as text and as files."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path

import attrs
from xdsl.context import Context
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    NameLoc,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Data, Operation, ParametrizedAttribute
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError, VerifyException

from npuc.ir import blobs
from npuc.ir.diagnostics import InputError
from npuc.ir.files import read_text, replacing
from npuc.ir.syntax import AliasingPrinter
from npuc.ir.verify import at_span, spans, verify
from npuc.ir.weights import Weight


class _LocatingParser(Parser):
    """Remembers where each op stands, and locates there those that give no location."""

    _counted = 0
    _line = 1

    def parse_operation(self) -> Operation:
        span, text = self._current_token.span, self.lexer.input.content
        self._line += text.count("\n", self._counted, span.start)
        self._counted, line = span.start, self._line
        op = super().parse_operation()
        spans[op] = span
        if isinstance(op.location, UnknownLoc):
            column = span.start - text.rfind("\n", 0, span.start)
            op.location = FileLineColLoc(
                StringAttr(span.input.name), IntAttr(line), IntAttr(column)
            )
        return op


class _Printer(AliasingPrinter):
    """Prints module paths, which are part of the model, but not places in earlier files."""

    def print_op(self, op: Operation) -> None:
        super().print_op(op)
        if isinstance(op.location, NameLoc) and not self.print_debuginfo:
            self.print_string(" ")
            self.print_attribute(op.location)


def parse_module(text: str, context: Context, name: str = "<stdin>") -> ModuleOp:
    """A verified module."""
    parser = None
    try:
        parser = _LocatingParser(context, text, name)
        module = parser.parse_module()
    except ParseError as error:
        raise InputError(at_span(error.span, error.msg)) from None
    except VerifyException as error:
        assert parser is not None
        raise InputError(at_span(parser._current_token.span, str(error))) from None
    verify(module)
    return module


def print_module(module: Operation, generic: bool = False) -> str:
    body, head = io.StringIO(), io.StringIO()
    printer = _Printer(body, print_generic_format=generic)
    printer.print_op(module)
    for path, alias in printer.files.items():
        head.write(f"{alias} = {StringAttr(str(path))}\n")
    return f"{head.getvalue()}{body.getvalue()}\n"


def weights_folder(path: Path) -> Path:
    """Where the blobs of the IR file at `path` are kept."""
    return path.with_suffix(".weights")


def load_module(path: Path, context: Context) -> ModuleOp:
    blobs.search_in(weights_folder(path))
    return parse_module(read_text(path), context, str(path))


def save_module(module: ModuleOp, path: Path, generic: bool = False) -> None:
    """Write the text, with its blobs beside it."""
    with replacing(path) as partial:
        partial.write_text(print_module(module, generic), encoding="utf-8")
        blobs.export(blob_names(module), weights_folder(path))


def weights_in(root: Operation) -> set[Weight]:
    """Every weight that an op or a type under `root` refers to."""
    attributes = {
        id(attribute): attribute
        for op in root.walk()
        for attribute in (*op.attributes.values(), *op.properties.values(), *op.result_types)
    }
    return {weight for attribute in attributes.values() for weight in _weights_in(attribute)}


def blob_names(root: Operation) -> set[str]:
    return {name for weight in weights_in(root) for name in weight.blob_names()}


def _weights_in(value: object) -> Iterator[Weight]:
    parts: tuple[object, ...] = ()
    if isinstance(value, Weight):
        yield value
    elif isinstance(value, DictionaryAttr):
        parts = tuple(value.data.values())
    elif isinstance(value, ArrayAttr | Data):
        parts = (value.data,)
    elif isinstance(value, ParametrizedAttribute):
        parts = value.parameters
    elif isinstance(value, tuple):
        parts = value
    elif not isinstance(value, Attribute) and attrs.has(type(value)):
        parts = attrs.astuple(value, recurse=False)  # type: ignore[arg-type]
    for part in parts:
        yield from _weights_in(part)
