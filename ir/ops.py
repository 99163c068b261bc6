"""The base of ops on tensors: one syntax, inferred shapes, and semantics on real numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import f32, i32
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import IRDLOperation, result_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from npuc.ir import tensors
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import nearest
from npuc.ir.interpreter import Context, Runnable
from npuc.ir.syntax import print_attributes, to_attribute, to_python
from npuc.ir.tensors import QuantizedElement, Shape, describe, element_of, shape_of


def require(condition: object, message: str) -> None:
    """State a rule of a verifier."""
    if not condition:
        raise VerifyException(message)


def check_tensor_type(value: SSAValue | Attribute) -> None:
    element, shape = element_of(value), shape_of(value)
    tensors.dtype_of(element)
    require(0 not in shape, f"shape {describe(shape)} has no elements")
    if isinstance(element, QuantizedElement):
        element.check_shape(shape)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names)) or "none"


class PlainOp(IRDLOperation):
    """An op written `%r = name %a, %b {attributes} : result types`.

    It takes the attributes that it declares with `attr_def` or `opt_attr_def`, the `MARKS`, and any
    whose name has a dot in it. A mark or a dotted name never changes what the op computes.
    """

    MARKS: ClassVar[tuple[str, ...]] = (
        *("target", "why", "part", "binary"),
        *("precision", "range", "range8"),
    )
    """What passes note on any op: its placement, and how to quantize it."""

    @classmethod
    def check_attributes(cls, names: Iterable[str]) -> None:
        """Refuse what the op would ignore. A plugin's op that declares none may read any."""
        declared = cls.get_irdl_definition().attributes
        if cls.name.startswith("qnn.") or not (declared or cls.__module__.startswith("npuc.")):
            return
        for name in names:
            if name not in declared and name not in cls.MARKS and "." not in name:
                match = nearest(name, [*declared, *cls.MARKS])
                hint = f"did you mean `{match}`?" if match else f"it takes {_listed(declared)}"
                raise VerifyException(f"it has no attribute `{name}`: {hint}")

    def option(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python number, string or list."""
        return to_python(self.attributes[name]) if name in self.attributes else default

    @classmethod
    def parse_operands(cls, parser: Parser) -> list[SSAValue]:
        if (first := parser.parse_optional_operand()) is None:
            return []
        operands = [first]
        while parser.parse_optional_punctuation(","):
            operands.append(parser.parse_operand())
        return operands

    @classmethod
    def parse_results(cls, parser: Parser) -> list[Attribute]:
        parser.parse_punctuation(":", " and the result's type")
        return [*parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = cls.parse_operands(parser)
        attributes = parser.parse_optional_attr_dict()
        types = cls.parse_results(parser) if cls.get_irdl_definition().results else []
        return cls.create(operands=operands, result_types=types, attributes=attributes)

    def print_tail(self, printer: Printer, *shown: str) -> None:
        """The attributes other than those `shown` already, and the result types."""
        print_attributes(printer, {k: v for k, v in self.attributes.items() if k not in shown})
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_operand)
        self.print_tail(printer)


class TensorOp(PlainOp, Runnable):
    """A pure op on tensors. A subclass gives `result_shape` and `evaluate`.

    Element types may be quantized: the op then dequantizes its operands, evaluates, and quantizes
    to its result's type. For several results, declare each with `result_def`, `result` first.
    """

    INDICES: ClassVar[tuple[str, ...]] = ()
    """The names of those results that are indices: `i32`, and never quantized."""
    NEEDS_ONE_RESULT: ClassVar[bool] = False
    """Set by the interfaces that say nothing of further results."""

    result = result_def()
    traits = traits_def(Pure())

    @classmethod
    def make(
        cls,
        *operands: SSAValue,
        shape: Sequence[int] | None = None,
        element: Attribute | None = None,
        **attributes: Any,
    ) -> Self:
        """The op, with its result's shape inferred and by default its first operand's element."""
        element = element or (element_of(operands[0]) if operands else f32)
        named = {key: to_attribute(value) for key, value in attributes.items() if value is not None}
        # Attributes that are copied from another op may hold a plugin's own notes.
        cls.check_attributes(key for key in named if named[key] is not attributes[key])
        declared = cls.get_irdl_definition().results
        elements = [i32 if name in cls.INDICES else element for name, _ in declared]

        def shaped(kind: type[Self], shapes: Sequence[Shape]) -> Self:
            types = [tensors.tensor(*pair) for pair in zip(shapes, elements, strict=True)]
            return kind.create(operands=operands, result_types=types, attributes=named)

        op = shaped(cls, given := [tuple(shape or ())] * len(elements))
        if (inferred := op.result_shapes()) == given:
            return op
        op.drop_all_references()
        return shaped(cls, inferred)

    def result_shape(self) -> Shape:
        """The shape that the operands imply. Use `require` to refuse those that don't fit."""
        return shape_of(self.operands[0])

    def result_shapes(self) -> list[Shape]:
        """The shape of each result, if it has several. By default all have `result_shape`."""
        return [self.result_shape()] * len(self.results)

    def evaluate(self, *inputs: Array) -> Array:
        """The result for these real operands, or a tuple if it has several."""
        raise ValueError("it does not define `evaluate`")

    def real_operands(self, inputs: Sequence[Array]) -> list[Array]:
        return [tensors.to_real(*pair) for pair in zip(inputs, self.operands, strict=True)]

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        given: object = self.evaluate(*self.real_operands(inputs))
        arrays = given if isinstance(given, tuple) else (given,)
        if len(arrays) != len(self.results):
            raise ValueError(f"its `evaluate` gave {len(arrays)} of {len(self.results)} results")
        return [tensors.from_real(*pair) for pair in zip(arrays, self.results, strict=True)]

    def verify_(self) -> None:
        for result in self.results:
            check_tensor_type(result)
        shapes = self.result_shapes()
        if len(self.results) > 1:
            require(self.result is self.results[0], "it must declare `result` before its others")
            require(not self.NEEDS_ONE_RESULT, "one of its interfaces is for ops with one result")
            require(len(shapes) == len(self.results), "`result_shapes` needs one for each result")
        for result, expected in zip(self.results, shapes, strict=True):
            if tuple(expected) != (declared := shape_of(result)):
                which = f"result {result.index}" if result.index else "the result"
                message = f"{which} must have shape {describe(expected)}, not {describe(declared)}"
                raise VerifyException(message)


def is_index(value: SSAValue) -> bool:
    """Whether it is one of the `INDICES` of the op that gives it."""
    op = value.owner
    return isinstance(op, TensorOp) and any(getattr(op, name) is value for name in op.INDICES)
