"""The pieces of text that several dialects share: plain attribute values, and weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import (
    ArrayAttr,
    BoolAttr,
    DictionaryAttr,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    f64,
    i1,
    i64,
)
from xdsl.ir import Attribute
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from npuc.ir import blobs
from npuc.ir.diagnostics import nearest
from npuc.ir.weights import FUNCTIONS, Argument, Weight


class AliasingPrinter(Printer):
    """Writes each checkpoint file as `#fileN`, for the caller to define above the module."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.files: dict[Path, str] = {}


def to_attribute(value: Any) -> Attribute:
    """The attribute for a Python bool, number, string, sequence or mapping."""
    if isinstance(value, Attribute):
        return value
    if isinstance(value, bool):
        return BoolAttr.from_bool(value)
    if isinstance(value, int | np.integer):
        return IntegerAttr(int(value), i64)
    if isinstance(value, float | np.floating):
        return FloatAttr(float(value), f64)
    if isinstance(value, str):
        return StringAttr(value)
    if isinstance(value, Mapping):
        return DictionaryAttr({key: to_attribute(item) for key, item in value.items()})
    return ArrayAttr([to_attribute(item) for item in value])


def to_python(attribute: Attribute | None) -> Any:
    """The inverse of `to_attribute`. Other attributes come back as they are."""
    if isinstance(attribute, IntegerAttr):
        return bool(attribute.value.data) if attribute.type == i1 else attribute.value.data
    if isinstance(attribute, FloatAttr):
        return attribute.value.data
    if isinstance(attribute, StringAttr):
        return attribute.data
    if isinstance(attribute, ArrayAttr):
        return [to_python(item) for item in attribute]
    if isinstance(attribute, DictionaryAttr):
        return {key: to_python(item) for key, item in attribute.data.items()}
    return attribute


def float_text(value: float | np.float32) -> str:
    """The shortest literal that reads back as `value`. MLIR wants a point in it."""
    mantissa, e, exponent = str(value).partition("e")
    return f"{mantissa}{'' if '.' in mantissa else '.0'}{e}{exponent}"


def print_plain(printer: Printer, attribute: Attribute) -> None:
    """An attribute, less the `: i64` and `: f64` that the parser assumes anyway."""
    if isinstance(attribute, IntegerAttr) and attribute.type == i64:
        printer.print_string(str(attribute.value.data))
    elif (
        isinstance(attribute, FloatAttr)
        and attribute.type == f64
        and math.isfinite(attribute.value.data)
    ):
        printer.print_string(float_text(attribute.value.data))
    elif isinstance(attribute, ArrayAttr):
        with printer.in_square_brackets():
            printer.print_list(attribute, lambda item: print_plain(printer, item))
    elif isinstance(attribute, DictionaryAttr):
        _print_entries(printer, attribute.data)
    else:
        printer.print_attribute(attribute)


def print_attributes(printer: Printer, attributes: Mapping[str, Attribute]) -> None:
    """An op's ` {name = value, ...}`, if it has any."""
    if attributes:
        printer.print_string(" ")
        _print_entries(printer, attributes)


def _print_entries(printer: Printer, entries: Mapping[str, Attribute]) -> None:
    def print_entry(name: str) -> None:
        printer.print_identifier_or_string_literal(name)
        printer.print_string(" = ")
        print_plain(printer, entries[name])

    with printer.in_braces():
        printer.print_list(entries, print_entry)


def print_weight(printer: Printer, weight: Weight) -> None:
    """A weight's expression. A float32 literal is written bare: `2.0`, `[1.0, 0.5]`."""
    if weight.function == "values" and weight.arguments[0] == "float32":
        _print_argument(printer, weight.arguments[1])
        return
    printer.print_string(weight.function)
    with printer.in_parens():
        printer.print_list(weight.arguments, lambda item: _print_argument(printer, item))


def _print_argument(printer: Printer, argument: Argument) -> None:
    if isinstance(argument, Weight):
        printer.print_string(argument.function)
        with printer.in_parens():
            printer.print_list(argument.arguments, lambda item: _print_argument(printer, item))
    elif isinstance(argument, tuple):
        with printer.in_square_brackets():
            printer.print_list(argument, lambda item: _print_argument(printer, item))
    elif isinstance(argument, Path) and isinstance(printer, AliasingPrinter):
        printer.print_string(printer.files.setdefault(argument, f"#file{len(printer.files)}"))
    elif isinstance(argument, str | Path):
        printer.print_string_literal(str(argument))
    elif isinstance(argument, float):
        printer.print_string(float_text(argument))
    else:
        printer.print_string(str(int(argument)))


def parse_weight(parser: AttrParser) -> Weight:
    start = parser.pos
    parsed = _parse_argument(parser)
    if isinstance(parsed, str):
        parser.raise_error('expected a weight, such as 2.0 or stored("FILE", "NAME")', start)
    return parsed if isinstance(parsed, Weight) else Weight("values", ("float32", parsed))


def _parse_argument(parser: AttrParser) -> Argument:
    start = parser.pos
    if (number := parser.parse_optional_number()) is not None:
        return number
    if (
        items := parser.parse_optional_comma_separated_list(
            parser.Delimiter.SQUARE, lambda: _parse_argument(parser)
        )
    ) is not None:
        return tuple(items)
    if (function := parser.parse_optional_identifier()) is None:
        text = parser.parse_optional_attribute()
        if not isinstance(text, StringAttr):
            parser.raise_error("expected a number, a list, a string or a weight function", start)
        return text.data
    if function not in FUNCTIONS:
        match = nearest(function, FUNCTIONS)
        hint = f"did you mean '{match}'?" if match else f"choose from {', '.join(FUNCTIONS)}"
        parser.raise_error(f"unknown weight function '{function}': {hint}", start)
    arguments = parser.parse_comma_separated_list(
        parser.Delimiter.PAREN, lambda: _parse_argument(parser)
    )
    if function == "stored" and arguments and isinstance(arguments[0], str):
        # A relative path starts from the folder of the file that holds it.
        arguments[0] = Path(parser.lexer.input.name).absolute().parent / arguments[0]
    if function == "blob" and arguments and isinstance(arguments[0], str):
        arguments[0] = blobs.named_in(Path(parser.lexer.input.name), arguments[0])
    return Weight(function, tuple(arguments))
