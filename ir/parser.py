"""xDSL's parser, with positions for ops, names for slips, and limits against hostile text."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import (
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    TensorType,
    UnknownLoc,
)
from xdsl.ir import Attribute, AttributeInvT, Operation, SSAValue, TypeAttribute
from xdsl.parser import Parser, ParserState, UnresolvedOperand
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, StringLiteral
from xdsl.utils.mlir_lexer import MLIRTokenKind as Kind

from npuc.ir.diagnostics import nearest
from npuc.ir.locations import positions

DEEPEST_NESTING = 64
MOST_AXES = 16
MOST_ELEMENTS = 1 << 36
MOST_DENSE_ELEMENTS = 1 << 20
LONGEST_ALIAS_EXPANSION = 1 << 16

# The possessive quantifiers matter: xDSL's own pattern takes exponential time on an open string.
_STRING = r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"'
_COMMON_TOKEN = re.compile(
    rf"""(?:\s++|//[^\n]*+)*+
    (?: (?P<BARE_IDENT>[a-zA-Z_][a-zA-Z0-9_$.]*+)
      | (?P<PERCENT_IDENT>%(?:[0-9]++|[a-zA-Z$._-][a-zA-Z0-9$._-]*+))
      | (?P<mark>[:,()}}\[\]<>=?])
      | (?P<STRING_LIT>{_STRING})
      | (?P<FLOAT_LIT>[0-9]++(?:\.[0-9]*+(?:[eE][+-]?[0-9]++)?|[eE][+-]?[0-9]++))
      | (?P<other>) )""",
    re.VERBOSE,
)
_KINDS = {kind.name: kind for kind in Kind} | {str(kind.value): kind for kind in Kind}
_BRACKET = re.compile(rf"{_STRING}|//[^\n]*|->|(?P<opening>[\[({{<])|(?P<closing>[\])}}>])")
_SIMPLE_TENSOR = re.compile(r'tensor<[^<>"/]*+(?:<[^<>"/]*+>)?>')
_ALIAS = re.compile(r"[#!][\w$.-]+")
_LOCATION_ALIAS = re.compile(r"^#loc\d* = loc\(", re.MULTILINE)
_WIDE_INTEGER = re.compile(r"(?<![\w%@#.$-])(?:[\d?]+x)*[su]?i\d{5}")


class _Lexer(MLIRLexer):
    """One match for the common tokens. It also takes `1e-5`, and strings that are not ASCII."""

    _unescaped_characters_regex = re.compile(_STRING)

    def lex(self) -> MLIRToken:
        match = _COMMON_TOKEN.match(self.input.content, self.pos)
        assert match is not None, "the pattern can match nothing"
        group = str(match.lastgroup)
        start, self.pos = match.span(group)
        if group == "other":
            self._refuse_strays(start)
            return super().lex()
        if group == "FLOAT_LIT" and math.isinf(float(match[group])):
            raise ParseError(Span(start, self.pos, self.input), "this number is too large")
        if group != "STRING_LIT":
            kind = _KINDS[match[group] if group == "mark" else group]
            return Token(kind, Span(start, self.pos, self.input))
        return Token(Kind.STRING_LIT, StringLiteral(start, self.pos, self.input))

    def _refuse_strays(self, start: int) -> None:
        letter, span = self.input.content[start : start + 1], Span(start, start + 1, self.input)
        if letter == '"':
            raise ParseError(
                span, "this string is not closed on its line, or has an unknown escape"
            )
        if not (letter.isascii() and letter.isprintable()):
            name = unicodedata.name(letter, "a control character")
            raise ParseError(span, f"unexpected character U+{ord(letter):04X} ({name.lower()})")


def _nesting(source: Input[str], start: int, stop: int) -> int:
    depth = deepest = 0
    for match in _BRACKET.finditer(source.content, start, stop):
        if match.lastgroup == "closing":
            depth = max(0, depth - 1)
        elif match.lastgroup == "opening":
            depth += 1
            deepest = max(deepest, depth)
            if depth > DEEPEST_NESTING:
                message = f"brackets are nested past the limit of {DEEPEST_NESTING}"
                raise ParseError(Span(*match.span(), source), message)
    return deepest


class ModuleParser(Parser):
    """Remembers where each op stands, and locates there those that give no location."""

    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, "", name)
        source = Input(text, name)
        _nesting(source, 0, len(text))
        self._parser_state = ParserState(_Lexer(source))
        self._file_name = StringAttr(name)
        self._counted, self._line = 0, 1
        self._tensor_types: dict[str, TypeAttribute] = {}
        self._parsed_early: dict[int, int] = {}
        self._alias_sizes: dict[str, tuple[int, int]] = {}

    @property
    def here(self) -> Span[str]:
        return self._current_token.span

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        # MLIR defines the aliases of locations after the module that uses them.
        for match in _LOCATION_ALIAS.finditer(self.lexer.input.content):
            self._resume_from(match.start())
            self._parse_alias_def()
            self._parsed_early[match.start()] = self.pos
        self._resume_from(0)
        return super().parse_module(allow_implicit_module)

    def parse_operation(self) -> Operation:
        span, text = self.here, self.lexer.input.content
        self._line += text.count("\n", self._counted, span.start)
        self._counted, line = span.start, self._line
        op = super().parse_operation()
        positions[op] = (span, line)
        if isinstance(op.location, UnknownLoc):
            column = span.start - text.rfind("\n", 0, span.start)
            op.location = FileLineColLoc(self._file_name, IntAttr(line), IntAttr(column))
        return op

    def parse_optional_type(self) -> TypeAttribute | None:
        # A module repeats a few tensor types many times, and they take most of the parsing.
        start = self.here.start
        match = _SIMPLE_TENSOR.match(self.lexer.input.content, start)
        if match and (known := self._tensor_types.get(match[0])):
            self._resume_from(match.end())
            return known
        if _WIDE_INTEGER.match(self.here.text):
            self.raise_error("an integer type cannot be this wide", self.here)
        type_ = super().parse_optional_type()
        if isinstance(type_, TensorType):
            self._check_size(type_.get_shape(), start)
            if match:
                self._tensor_types[match[0]] = type_
        return type_

    def _check_size(self, shape: Sequence[int], start: int) -> None:
        if len(shape) > MOST_AXES:
            self.raise_error(f"this tensor is past the limit of {MOST_AXES} axes", start)
        if math.prod(size for size in shape if size > 0) > MOST_ELEMENTS:
            self.raise_error(f"this tensor is past the limit of {MOST_ELEMENTS} elements", start)

    def _parse_dense_literal_type(self) -> Any:
        start, type_ = self.pos, super()._parse_dense_literal_type()
        if math.prod(type_.get_shape()) > MOST_DENSE_ELEMENTS:
            message = f"a dense attribute is limited to {MOST_DENSE_ELEMENTS} elements"
            self.raise_error(f"{message}\nuse llm.weight for large constants", start)
        return type_

    def _parse_alias_def(self) -> None:
        """Aliases of aliases could stand for text of any length and depth."""
        name = self.here
        if name.start in self._parsed_early:
            self._resume_from(self._parsed_early[name.start])
            return
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        words = _ALIAS.findall(name.input.content, name.end, self.pos)
        inner = [self._alias_sizes[word] for word in words if word in self._alias_sizes]
        expansion = sum(length for length, _ in inner)
        depth = _nesting(name.input, name.end, self.pos) + max((d for _, d in inner), default=0)
        if expansion > LONGEST_ALIAS_EXPANSION or depth > DEEPEST_NESTING:
            limits = f"{LONGEST_ALIAS_EXPANSION} characters or {DEEPEST_NESTING} levels"
            self.raise_error(f"the aliases in {name.text} expand past the limit of {limits}", name)
        self._alias_sizes[name.text] = (self.pos - name.end + expansion, depth)

    def _get_op_by_name(self, name: str) -> type[Operation]:
        stack = self._parser_state.dialect_stack
        if kind := self.ctx.get_optional_op(name, dialect_stack=stack):
            return kind
        self.ctx.get_optional_dialect("llm")
        known = [op.name for op in self.ctx.loaded_ops]
        dialect = name.partition(".")[0]
        if match := nearest(name if "." in name else f"llm.{name}", known):
            remedy = f"did you mean '{match}'?"
        elif dialect in self.ctx.registered_dialect_names:
            remedy = f"the {dialect} dialect has no such op"
        else:
            remedy = "if a plugin defines it, install that or give it with --load"
        start = self.lexer.input.content.rfind(name, 0, self.pos)
        raise ParseError(
            Span(max(start, 0), start + len(name), self.lexer.input),
            f"unknown op '{name}'\n{remedy}",
        )

    def parse_optional_operand(self, type: Any = None) -> Any:
        """xDSL warns of operands with no type, which may be defined later. Ours never are."""
        if type is not None:
            return super().parse_optional_operand(type)
        span = self.here
        if self._current_token.kind == Kind.PERCENT_IDENT and span.text[1:] not in self.ssa_values:
            raise self._undefined(span)
        return self._parse_optional_operand_without_type()

    def parse_operand(self, type: Any = None, *, msg: str = "expected an operand") -> Any:
        if isinstance(type, Attribute):
            return super().parse_operand(type, msg=msg)
        return self.expect(self.parse_optional_operand, type or msg)

    def resolve_operand(
        self, operand: UnresolvedOperand, type: AttributeInvT
    ) -> SSAValue[AttributeInvT]:
        # These dialects have no branches, so a value that is not defined yet never will be.
        if operand.operand_name not in self.ssa_values:
            raise self._undefined(operand.span)
        return super().resolve_operand(operand, type)

    def _undefined(self, span: Span[str]) -> ParseError:
        match = nearest(span.text[1:], list(self.ssa_values)[-2000:])
        remedy = f"\ndid you mean %{match}?" if match else ""
        return ParseError(span, f"{span.text} is not defined before this use{remedy}")

    def _register_ssa_definition(
        self, name: str, values: Sequence[SSAValue], span: Span[str]
    ) -> None:
        super()._register_ssa_definition(name, values, span)
        for value in values:
            # The printer numbers repeated names `x_1`, and would collide with a name that ends so.
            if value.name_hint and "_" in value.name_hint:
                value.name_hint = re.sub(r"(_\d+)+$", "", value.name_hint) or None
