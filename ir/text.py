"""Modules as text and as files."""

from __future__ import annotations

import gc
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import attrs
from xdsl.context import Context
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    ModuleOp,
    NameLoc,
    StringAttr,
)
from xdsl.ir import Attribute, Block, Data, Operation, ParametrizedAttribute, Region
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError

from npuc.ir import blobs, registry
from npuc.ir.diagnostics import InputError, NpucError
from npuc.ir.files import read_text, replacing
from npuc.ir.locations import at_span
from npuc.ir.parser import ModuleParser
from npuc.ir.syntax import AliasingPrinter
from npuc.ir.tensors import QuantizedElement
from npuc.ir.verify import verify
from npuc.ir.weights import Weight

_ONLY_COMMENTS = re.compile(r"(?:\s++|//[^\n]*+)*+")
_NEEDS_NO_ESCAPE = re.compile(r"[ !#-\[\]-~]*")
_MOST_OPS_IN_FULL = 200
_WIDEST_HEADING = 160
_HEADING = re.compile(r"^ *(?:builtin\.module|func\.func) .*", re.MULTILINE)
_UP_TO_A_COMMA = re.compile(r'(?:"(?:[^"\\]|\\.)*+"|[^",]|,(?! ))++(?:, )?')
_REWORDED = {"Could not parse entire input!": "expected an op, such as func.func"}


class _GenericPrinter(Printer):
    """Prints module paths, which are part of the model, but not places in earlier files."""

    def print_string_literal(self, string: str) -> None:
        # xDSL escapes a byte at a time, which would be half of all printing.
        if _NEEDS_NO_ESCAPE.fullmatch(string):
            self.print_string(f'"{string}"')
        else:
            super().print_string_literal(string)

    def print_op(self, op: Operation) -> None:
        super().print_op(op)
        if isinstance(op.location, NameLoc) and not self.print_debuginfo:
            self.print_string(" ")
            self.print_attribute(op.location)


class _CustomPrinter(_GenericPrinter, AliasingPrinter):
    """Also gives each checkpoint's file a short name."""


class _BriefPrinter(_CustomPrinter):
    """For a long module: also gives each quantized type a short name, such as `!u16_7`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.types: dict[Attribute, tuple[str, str]] = {}

    def print_attribute(self, attribute: Attribute) -> None:
        if not isinstance(attribute, QuantizedElement):
            super().print_attribute(attribute)
            return
        if attribute not in self.types:
            spelling = _CustomPrinter(text := io.StringIO())
            spelling.files = self.files
            spelling.print_attribute(attribute)
            storage = re.split(r"\W", text.getvalue().partition("<")[2])[0]
            self.types[attribute] = (f"!{storage}_{len(self.types)}", text.getvalue())
        self.print_string(self.types[attribute][0])


def _wrapped(heading: re.Match[str]) -> str:
    """A module's or a function's first line, broken after commas."""
    lines = [""]
    for piece in _UP_TO_A_COMMA.findall(heading[0]):
        if lines[-1] and len(lines[-1]) + len(piece) > _WIDEST_HEADING:
            lines.append(" " * 6)
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Parsing makes many objects and no garbage, so looking for some only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_module(
    text: str, context: Context | None = None, name: str = "<stdin>", is_input: bool = True
) -> ModuleOp:
    """A verified module. `name` is the file that errors name and relative paths start from.

    Text that npuc saved for itself is not `is_input`, and may hold plugins' undeclared attributes.
    """
    if _ONLY_COMMENTS.fullmatch(text):
        return ModuleOp(Region(Block()))
    parser = None
    try:
        with _without_collection():
            parser = ModuleParser(context or registry.current().context(), text, name)
            module = parser.parse_module()
    except ParseError as error:
        message = _REWORDED.get(error.msg, error.msg[:1].lower() + error.msg[1:].rstrip("!."))
        raise InputError(at_span(error.span, message)) from None
    except NpucError:
        raise
    except Exception as error:
        # xDSL and the dialects build attributes as they parse, and fail there in many ways.
        assert parser is not None
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(at_span(parser.here, f"malformed text before here: {reason}")) from None
    verify(module, is_input)
    return module


def print_module(module: Operation, generic: bool = False, locations: bool = False) -> str:
    body, head = io.StringIO(), io.StringIO()
    # MLIR keeps our attributes as text, and would drop the aliases that they use.
    is_long = not generic and next(islice(module.walk(), _MOST_OPS_IN_FULL, None), None) is not None
    kind = _GenericPrinter if generic else _BriefPrinter if is_long else _CustomPrinter
    printer = kind(body, print_generic_format=generic, print_debuginfo=locations)
    printer.print_op(module)
    for path, alias in getattr(printer, "files", {}).items():
        head.write(f"{alias} = {StringAttr(str(path))}\n")
    for alias, spelling in getattr(printer, "types", {}).values():
        head.write(f"{alias} = {spelling}\n")
    text = _HEADING.sub(_wrapped, body.getvalue()) if is_long else body.getvalue()
    return f"{head.getvalue()}{text}\n"


def load_module(path: Path, context: Context | None = None) -> ModuleOp:
    return parse_module(read_text(path), context, str(path))


def save_module(module: ModuleOp, path: Path, generic: bool = False, header: str = "") -> None:
    """Write the text, under a comment if there is a `header`, with its blobs beside it."""
    comment = "".join(f"// {line}\n" for line in header.splitlines())
    save_text(comment + print_module(module, generic), blob_names(module), path)


def save_text(text: str, blobs_named: Iterable[str], path: Path) -> None:
    if path.is_char_device() or path.is_fifo():
        path.write_text(text, encoding="utf-8")
        return
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
        blobs.export(blobs_named, blobs.folder_beside(path))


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
