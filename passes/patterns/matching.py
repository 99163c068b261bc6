"""Finding every way in which a value is a term, and the ways in which it nearly is.

Inside a match, a value may be any multiple of its term: sum(x²) + 1 is 8 (mean(x²) + ⅛) for rows
of 8. Only an op's operands, and the whole, must be their terms exactly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
from xdsl.ir import Operation, SSAValue

from npuc.ir.syntax import to_python
from npuc.ir.tensors import shape_of
from npuc.passes.patterns import terms
from npuc.passes.patterns.algebra import Part, products, sums, uncast
from npuc.passes.patterns.reading import lineage, number_of, producer, reading_of
from npuc.passes.patterns.terms import Term


@attrs.frozen
class Found:
    """A match so far. It goes on after one `flaw`, so that a near miss has a reason."""

    tolerance: float
    bound: Mapping[str, Any] = attrs.Factory(dict)
    ops: tuple[Operation, ...] = ()
    flaw: str | None = None

    def taking(self, *ops: Operation) -> Found:
        return Found(self.tolerance, self.bound, self.ops + ops, self.flaw)

    def unless(self, flaw: object) -> Iterator[Found]:
        if not flaw:
            yield self
        elif self.flaw is None or self.flaw == flaw:
            yield Found(self.tolerance, self.bound, self.ops, str(flaw))

    def binding(self, name: str, value: Any) -> Iterator[Found]:
        if name not in self.bound:
            return iter([attrs.evolve(self, bound={**self.bound, name: value})])
        earlier = self.bound[name]
        if isinstance(value, SSAValue) and isinstance(earlier, SSAValue):
            differs = lineage(value)[-1] is not lineage(earlier)[-1]
        else:
            differs = value != earlier
        return self.unless(
            differs and f"{name} is {shown(earlier)} in one place, and {shown(value)} in another"
        )

    def differ(self, given: float, wanted: float) -> bool:
        """NaN, which is a constant that the graph leaves out, may be anything."""
        return abs(given - wanted) > self.tolerance * abs(wanted)


_Scaled: TypeAlias = Iterator[tuple[Found, float]]


def shown(value: Any) -> str:
    if not isinstance(value, SSAValue):
        return str(value)
    if value.name_hint:
        return f"%{value.name_hint}"
    return f"the result of {op.name}" if isinstance(op := value.owner, Operation) else "an argument"


def matches(term: Term, value: SSAValue, found: Found, what: str = "the result") -> Iterator[Found]:
    if isinstance(term, terms.Variable):
        yield from found.binding(term.name, value)
    elif isinstance(term, terms.Number | terms.Product) and not terms.as_product(term).powers:
        if (number := number_of(value)) is not None:
            for state, scale in _with_constant(terms.as_product(term), found, number):
                yield from state.unless(state.differ(scale, 1) and f"{what} is {number:.4g}")
    else:
        for state, scale in _multiples(term, Part(value), found):
            flaw = state.differ(scale, 1) and f"{what} is {scale:.4g} times what it should be"
            yield from state.unless(flaw)


def _multiples(term: Term, part: Part, found: Found) -> _Scaled:
    """Each way in which the value is a multiple of the term, with that multiple."""
    for product in map(terms.as_product, terms.choices_of(term)):
        for spelling in products(Part(part.value, 1.0, part.view), len(product.powers)):
            if len(spelling.parts) == len(product.powers):
                for parts in itertools.permutations(spelling.parts):
                    for state, scale in _factors(
                        product.powers, parts, found.taking(*spelling.ops)
                    ):
                        yield from _with_constant(product, state, scale * spelling.constant)


def _with_constant(product: terms.Product, found: Found, constant: float) -> _Scaled:
    scale = constant / product.coefficient if product.coefficient else constant + 1
    if product.number is None:
        return iter([(found, scale)])
    return ((state, 1.0) for state in found.binding(product.number, scale))


def _factors(powers: Sequence[tuple[Term, float]], parts: Sequence[Part], found: Found) -> _Scaled:
    if not parts:
        yield found, 1.0
        return
    (term, exponent), part = powers[0], parts[0]
    is_wrong = part.times != exponent
    flaw = is_wrong and f"{shown(part.value)} has the power {part.times:g}, not {exponent:g}"
    for start in found.unless(flaw):
        for state, scale in _alone(term, part, start):
            if scale and (exponent % 1 == 0 or not scale < 0):
                for last, rest in _factors(powers[1:], parts[1:], state):
                    yield last, scale**exponent * rest


def _alone(term: Term, part: Part, found: Found) -> _Scaled:
    if isinstance(term, terms.Sum):
        yield from _sum(term, part, found)
    elif isinstance(term, terms.Mean):
        yield from _mean(term, part, found)
    elif part.view:
        return
    elif isinstance(term, terms.Variable):
        yield from ((state, 1.0) for state in found.binding(term.name, part.value))
    elif isinstance(term, terms.Named):
        for state in matches(term.term, part.value, found, term.name):
            yield from ((last, 1.0) for last in state.binding(term.name, part.value))
    elif isinstance(term, terms.Call):
        yield from ((state, 1.0) for state in _call(term, part.value, found))


def _sum(term: terms.Sum, part: Part, found: Found) -> _Scaled:
    for spelling in sums(Part(part.value, 1.0, part.view), len(term.terms)):
        # A multiple of a term with no number beside it is left to the product around it.
        if len(spelling.parts) != len(term.terms) or (term.constant and not spelling.ops):
            continue
        for parts in itertools.permutations(spelling.parts):
            for state, scale in _terms(term.terms, parts, found.taking(*spelling.ops), math.nan):
                constant = spelling.constant / (1.0 if math.isnan(scale) else scale)
                if term.number:
                    states = state.binding(term.number, constant - term.constant)
                else:
                    is_wrong = state.differ(constant, term.constant)
                    states = state.unless(
                        is_wrong and f"it adds {constant:.4g}, not {term.constant:g}"
                    )
                yield from ((last, scale) for last in states)


def _terms(wanted: Sequence[Term], parts: Sequence[Part], found: Found, scale: float) -> _Scaled:
    if not parts:
        yield found, scale
        return
    for state, own in _multiples(wanted[0], parts[0], found):
        own *= parts[0].times
        if own:
            ratio = own / scale
            flaw = state.differ(ratio, 1) and f"a term is {ratio:.4g} times what it should be"
            for last in state.unless(flaw):
                yield from _terms(wanted[1:], parts[1:], last, own if math.isnan(scale) else scale)


def _mean(term: terms.Mean, part: Part, found: Found) -> _Scaled:
    value, casts = uncast(part.value)
    if (op := producer(value, "mean", "sum")) is None or not (shape := shape_of(op.operands[0])):
        return
    axes = [axis % len(shape) for axis in reading_of(op).axes(op)]
    count, flaw = shape[-1] if producer(value, "sum") else 1, None
    if axes != [len(shape) - 1]:
        flaw = f"the mean is along axis {', '.join(map(str, axes))}, not the last axis"
    elif (part.view or shape_of(value)) != (*shape[:-1], 1):
        flaw = "the mean does not line up with its own row"
    elif count < 0:
        flaw = "the sum is over an open width"
    for start in found.taking(*casts, op).unless(flaw):
        for state, scale in _multiples(term.operand, Part(op.operands[0]), start):
            yield state, math.nan if flaw else scale * count


def _call(term: terms.Call, value: SSAValue, found: Found) -> Iterator[Found]:
    while isinstance(op := value.owner, Operation):
        kind = reading_of(op).kind(op)
        if kind == term.kind if isinstance(term.kind, str) else isinstance(op, term.kind):
            break
        if kind != "cast":
            return
        value, found = op.operands[0], found.taking(op)
    else:
        return
    extra = len(op.operands) - len(term.operands)
    if extra < 0 or (extra and not term.has_more):
        return
    states = [found.taking(op)]
    for name, wanted in term.attributes:
        states = [each for state in states for each in _attribute(op, name, wanted, state)]
    orders = [op.operands[:], op.operands[::-1]] if kind in ("add", "mul") else [op.operands[:]]
    for state, operands in itertools.product(states, orders):
        yield from _operands(term.operands, operands, state, f"an operand of {op.name}")


def _operands(
    wanted: Sequence[Term], values: Sequence[SSAValue], found: Found, what: str
) -> Iterator[Found]:
    if not wanted:
        yield found
        return
    for state in matches(wanted[0], values[0], found, what):
        yield from _operands(wanted[1:], values[1:], state, what)


def _attribute(op: Operation, name: str, wanted: Any, found: Found) -> Iterator[Found]:
    given = to_python(op.attributes[name]) if name in op.attributes else None
    if isinstance(wanted, terms.Variable):
        return found.binding(wanted.name, given)
    if name == "axis" and isinstance(given, int) and (rank := len(shape_of(op.operands[0]))):
        given, wanted = given % rank, wanted % rank
    if isinstance(wanted, tuple) and isinstance(given, list | tuple):
        given = tuple(given)
    return found.unless(given != wanted and f"{op.name} has {name} = {given}, not {wanted}")
