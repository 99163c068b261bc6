"""Patterns, written as mathematics: `x * op.rsqrt(op.mean(x**2) + op.number(epsilon))`.

The operators keep a term as sums of products of powers, so its spelling doesn't matter.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import attrs
from xdsl.ir import Operation


class Term:
    """Takes `+`, `-`, `*`, `/` and `**`. `a | b` matches either, and `a` if it can."""

    def __add__(self, other: Term | float) -> Term:
        return _for_each_choice(_add, self, other)

    def __mul__(self, other: Term | float) -> Term:
        return _for_each_choice(_multiply, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, exponent: float) -> Term:
        return _for_each_choice(_raise, self, exponent)

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term | float) -> Term:
        return self + -other

    def __rsub__(self, other: float) -> Term:
        return -self + other

    def __truediv__(self, other: Term | float) -> Term:
        return self * other**-1

    def __rtruediv__(self, other: float) -> Term:
        return self**-1 * other

    def __or__(self, other: Term) -> Term:
        return Either((*choices_of(self), *choices_of(other)))


@attrs.frozen
class Variable(Term):
    """Any value, or any attribute. It must be the same one wherever the name stands."""

    name: str


@attrs.frozen
class Number(Term):
    """Whatever a sum's constants add up to, or a product's multiply to."""

    name: str


@attrs.frozen
class Either(Term):
    choices: tuple[Term, ...]


@attrs.frozen
class Product(Term):
    powers: tuple[tuple[Term, float], ...]
    coefficient: float = 1.0
    number: str | None = None


@attrs.frozen
class Sum(Term):
    terms: tuple[Term, ...]
    constant: float = 0.0
    number: str | None = None


@attrs.frozen
class Mean(Term):
    """Along the last axis, which stays with size 1. A sum is a multiple of it."""

    operand: Term


@attrs.frozen
class Call(Term):
    """One op, of a class or of a name without its dialect. `...` stands for further operands."""

    kind: str | type[Operation]
    operands: tuple[Term, ...]
    has_more: bool
    attributes: tuple[tuple[str, Any], ...]


@attrs.frozen
class Named(Term):
    name: str
    term: Term


class Ops:
    """A pattern's `op`. `op.sigmoid(x)` and `op(llm.SigmoidOp, x)` each stand for that op."""

    def __call__(self, kind: str | type[Operation], *operands: Any, **attributes: Any) -> Term:
        given = tuple(_as_term(each) for each in operands if each is not ...)
        return Call(kind, given, len(given) < len(operands), tuple(attributes.items()))

    def __getattr__(self, kind: str) -> Callable[..., Term]:
        return functools.partial(self, kind)

    def sqrt(self, term: Term) -> Term:
        return term**0.5

    def rsqrt(self, term: Term) -> Term:
        return term**-0.5

    def mean(self, term: Term) -> Term:
        return Mean(term)

    def number(self, variable: Variable) -> Term:
        """A constant that is one number. Where there is none, it is 0 in a sum, and else 1."""
        return Number(variable.name)

    def named(self, variable: Variable, term: Term) -> Term:
        """The same term, whose value the match also keeps."""
        return Named(variable.name, term)


def choices_of(term: Term) -> tuple[Term, ...]:
    return term.choices if isinstance(term, Either) else (term,)


def as_product(term: Term) -> Product:
    if isinstance(term, Number):
        return Product((), number=term.name)
    return term if isinstance(term, Product) else Product(((term, 1.0),))


def _as_term(term: Term | float) -> Term:
    if isinstance(term, Term):
        return term
    if not isinstance(term, int | float):
        raise TypeError(f"a pattern is made of its variables, `op` and numbers, not {term!r}")
    return Product((), float(term))


def _as_sum(term: Term) -> Sum:
    if isinstance(term, Number):
        return Sum((), number=term.name)
    if isinstance(term, Product) and not term.powers and term.number is None:
        return Sum((), term.coefficient)
    return term if isinstance(term, Sum) else Sum((term,))


def _for_each_choice(combine: Callable[[Term, Term], Term], a: Term, b: Term | float) -> Term:
    pairs = itertools.product(choices_of(a), choices_of(_as_term(b)))
    results = tuple(itertools.starmap(combine, pairs))
    return Either(results) if len(results) > 1 else results[0]


def _one_number(first: str | None, second: str | None) -> str | None:
    if first and second:
        raise ValueError(f"the numbers {first} and {second} cannot be told apart")
    return first or second


def _add(left: Term, right: Term) -> Term:
    a, b = _as_sum(left), _as_sum(right)
    return Sum(a.terms + b.terms, a.constant + b.constant, _one_number(a.number, b.number))


def _multiply(left: Term, right: Term) -> Term:
    a, b = as_product(left), as_product(right)
    powers = dict(a.powers)
    for term, exponent in b.powers:
        powers[term] = powers.get(term, 0) + exponent
    return Product(
        (*powers.items(),), a.coefficient * b.coefficient, _one_number(a.number, b.number)
    )


def _raise(term: Term, power: Term) -> Term:
    base, exponent = as_product(term), as_product(power)
    if base.number or exponent.number or exponent.powers:
        raise ValueError("`op.number` cannot be part of a power; use `op.pow`, or multiply by it")
    times = exponent.coefficient
    return Product(tuple((each, own * times) for each, own in base.powers), base.coefficient**times)
