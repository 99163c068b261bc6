"""The ways to read a value as a product of powers, or as a sum, however its ops were ordered."""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs
from xdsl.ir import Operation, SSAValue

from npuc.ir.tensors import Shape, shape_of
from npuc.passes.patterns.reading import lineage, number_of, producer, reading_of

_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_DEEPEST = 6


@attrs.frozen
class Part:
    """A factor with its exponent, or a sum's term with its sign. A reshape may give it a `view`."""

    value: SSAValue
    times: float = 1.0
    view: Shape | None = None


@attrs.frozen
class Spelling:
    """The parts and the constant that `ops` multiply, or add. NaN is a constant that's unknown."""

    parts: tuple[Part, ...]
    constant: float
    ops: tuple[Operation, ...] = ()

    def through(self, *ops: Operation) -> Spelling:
        return Spelling(self.parts, self.constant, (*ops, *self.ops))


def uncast(value: SSAValue) -> tuple[SSAValue, tuple[Operation, ...]]:
    casts: tuple[Operation, ...] = ()
    while cast := producer(value, "cast"):
        value, casts = cast.operands[0], (*casts, cast)
    return value, casts


def products(part: Part, most: int, depth: int = _DEEPEST) -> Iterator[Spelling]:
    """Those with up to `most` factors. The first is the value itself."""
    yield Spelling((part,), 1.0)
    value, casts = uncast(part.value)
    if depth and isinstance(op := value.owner, Operation):
        for spelling in _products_of(op, part.view, most, depth - 1):
            if len(spelling.parts) <= (1 if part.view else most):
                yield spelling.through(*casts, op)


def sums(part: Part, most: int, depth: int = _DEEPEST) -> Iterator[Spelling]:
    """Those with up to `most` terms. The first is the value itself."""
    yield Spelling((part,), 0.0)
    value, casts = uncast(part.value)
    if not depth or (op := producer(value, "add", "sub", "reshape")) is None:
        return
    if producer(value, "reshape"):
        inner = Part(op.operands[0], part.times, part.view or shape_of(value))
        yield from (each.through(*casts, op) for each in sums(inner, 1, depth - 1))
        return
    signs = (part.times, -part.times if producer(value, "sub") else part.times)

    def side(at: int) -> Iterator[Spelling]:
        if (number := _number_in(op, at)) is not None:
            yield Spelling((), number * signs[at])
        yield from sums(Part(op.operands[at], signs[at], part.view), most, depth - 1)

    for left in side(0):
        for right in side(1):
            if 0 < len(parts := left.parts + right.parts) <= (1 if part.view else most):
                ops = (*casts, op, *left.ops, *right.ops)
                yield Spelling(parts, left.constant + right.constant, ops)


def _number_in(op: Operation, at: int) -> float | None:
    """An operand's one number, unless its shape makes the result larger than the other."""
    is_spread = shape_of(op.operands[1 - at]) != shape_of(op.results[0])
    return None if is_spread else number_of(op.operands[at])


def _products_of(op: Operation, view: Shape | None, most: int, depth: int) -> Iterator[Spelling]:
    def side(at: int, exponent: float = 1.0) -> Iterator[Spelling | None]:
        found = [*products(Part(op.operands[at], 1.0, view), most, depth)]
        if len(op.operands) == 2 and (number := _number_in(op, at)) is not None:
            found.append(Spelling((), number))
        return (_raised(each, exponent) for each in found)

    spellings: Iterator[Spelling | None]
    match kind := reading_of(op).kind(op):
        case "mul" | "div":
            rights = [*side(1, 1 if kind == "mul" else -1)]
            spellings = (_joined(a, b) for a in side(0) for b in rights if a and b)
        case "neg":
            spellings = (each and _joined(each, Spelling((), -1.0)) for each in side(0))
        case "pow" if (exponent := _number_in(op, 1)) is not None:
            # A dump that leaves an exponent out nearly always means a square.
            spellings = side(0, 2 if math.isnan(exponent) else exponent)
        case "reshape":
            spellings = products(
                Part(op.operands[0], 1.0, view or shape_of(op.results[0])), 1, depth
            )
        case _:
            spellings = side(0, _ROOTS[kind]) if kind in _ROOTS else iter(())
    return (each for each in spellings if each and each.parts)


def _raised(spelling: Spelling, exponent: float) -> Spelling | None:
    """None where the power doesn't pass to the factors, as the root of x² is not x."""
    parts, constant = spelling.parts, spelling.constant
    if exponent == 1:
        return spelling
    hides_a_sign = len(parts) > 1 or constant < 0 or any(part.times % 2 == 0 for part in parts)
    if not constant or not 0 < abs(exponent) <= 8 or (exponent % 1 and hides_a_sign):
        return None
    raised = tuple(Part(part.value, part.times * exponent, part.view) for part in parts)
    return Spelling(raised, constant**exponent, spelling.ops)


def _joined(left: Spelling, right: Spelling) -> Spelling:
    """x·x is x², but x/x stays as it is."""
    parts: dict[object, Part] = {}
    for part in left.parts + right.parts:
        key = (lineage(part.value)[-1], part.times > 0, part.view)
        same = parts.get(key)
        parts[key] = Part(same.value, same.times + part.times, part.view) if same else part
    return Spelling((*parts.values(),), left.constant * right.constant, left.ops + right.ops)
