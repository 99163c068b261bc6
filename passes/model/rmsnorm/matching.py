"""Recognizing RMSNorm by algebra, so that no list of spellings is needed.

From a reduction of x², the matcher follows each value to its only user, and keeps what has been
computed so far in the form `factor × (mean(x²) + epsilon) ** power × x × weight`. A value with
factor 1, power -1/2 and x multiplied in is a norm, however the ops were ordered.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import attrs
from xdsl.ir import Operation, SSAValue

from npuc.ir.graphs import users
from npuc.ir.tensors import element_of, shape_of

# Wide enough for 1/width rounded to float16.
_FACTOR_TOLERANCE = 6e-4
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_VALUE_NAMES = {1.0: "mean", 0.5: "root", -0.5: "reciprocal root"}


class Reading(ABC):
    """How one dialect spells the primitives."""

    @abstractmethod
    def kind(self, op: Operation) -> str | None:
        """One of add, mul, div, pow, sqrt, rsqrt, reciprocal, mean, sum, cast and reshape.

        A cast counts only between real numbers.
        """

    @abstractmethod
    def axes(self, reduction: Operation) -> Sequence[int]: ...

    @abstractmethod
    def is_scalar(self, value: SSAValue) -> bool:
        """Whether it is a constant with one number throughout."""

    @abstractmethod
    def scalar(self, value: SSAValue, usual: float | None) -> float | None:
        """That number. If the graph leaves it out, `usual` is what a norm would have there."""

    @abstractmethod
    def keeps_values(self, cast: Operation) -> bool:
        """Whether the cast loses nothing that matters, so that its operand may stand for it."""


@attrs.frozen
class Norm:
    """`ops` compute the norm of `input`. The last gives the result, and the rest only feed it."""

    input: SSAValue
    weight: SSAValue | None
    epsilon: float
    ops: tuple[Operation, ...]


class DeclinedError(Exception):
    """Why a reduction of squares is not the start of a norm that can be fused."""


@attrs.frozen
class _Form:
    ops: tuple[Operation, ...]
    factor: float
    power: float = 1.0
    epsilon: float = 0.0
    has_input: bool = False
    weight: SSAValue | None = None

    @property
    def value(self) -> SSAValue:
        return self.ops[-1].results[0]

    @property
    def is_statistic(self) -> bool:
        return not self.has_input and self.weight is None

    @property
    def is_norm(self) -> bool:
        return self.has_input and self.power == -0.5 and abs(self.factor - 1) < _FACTOR_TOLERANCE

    def raised(self, exponent: float) -> _Form:
        return attrs.evolve(self, factor=self.factor**exponent, power=self.power * exponent)


def match_norm(reduction: Operation, reading: Reading, usual_epsilon: float) -> Norm | None:
    """The norm that starts at this op, or None if it reduces no squares."""
    if reading.kind(reduction) not in ("mean", "sum"):
        return None
    matcher = _Matcher(reading, usual_epsilon)
    squaring = matcher.find_square(reduction.operands[0])
    return matcher.follow(squaring, reduction) if squaring else None


@attrs.define
class _Matcher:
    reading: Reading
    usual_epsilon: float
    x: SSAValue = attrs.field(init=False)

    def find_square(self, value: SSAValue) -> tuple[Operation, ...]:
        """The ops from x to `value`, if that is x²."""
        casts: list[Operation] = []
        while (op := self._producer(value, "cast")) is not None:
            casts.insert(0, op)
            value = op.operands[0]
        if (op := self._producer(value, "mul", "pow")) is None:
            return ()
        base, other = op.operands
        if self.reading.kind(op) == "mul":
            is_square = self._source(base) is self._source(other)
        else:
            is_square = self._number(other, 2.0) == 2
        self.x = base
        return (op, *casts) if is_square and shape_of(value) == shape_of(base) else ()

    def follow(self, squaring: tuple[Operation, ...], reduction: Operation) -> Norm:
        shape = shape_of(self.x)
        axes = [axis % len(shape) for axis in self.reading.axes(reduction)]
        if axes != [len(shape) - 1]:
            named = f"axis {', '.join(map(str, axes))}"
            raise DeclinedError(f"the mean is along {named}, not the last axis")
        if any(len({*users(op.results[0])}) > 1 for op in squaring):
            raise DeclinedError("the square has another user")
        is_sum = self.reading.kind(reduction) == "sum"
        form, best = _Form((*squaring, reduction), shape[-1] if is_sum else 1), None
        if form.factor < 0:
            raise DeclinedError("the sum is over an open width")
        try:
            while True:
                form = self._advance(form)
                if form.is_norm and self._is_good_end(form):
                    best = form
        except DeclinedError:
            if best is None:
                raise
        return Norm(self._input_like(best.value), best.weight, best.epsilon, best.ops)

    def _is_good_end(self, form: _Form) -> bool:
        if shape_of(form.value) != shape_of(self.x):
            return False
        # A last cast belongs to the norm only if it goes back to the input's own type.
        is_cast = self.reading.kind(form.ops[-1]) == "cast"
        return not is_cast or element_of(self._input_like(form.value)) == element_of(form.value)

    def _advance(self, form: _Form) -> _Form:
        name = _VALUE_NAMES.get(form.power, "mean") if form.is_statistic else "product"
        following = list(dict.fromkeys(users(form.value)))
        if len(following) > 1:
            raise DeclinedError(f"the {name} has another user")
        op = following[0] if following else None
        advanced = self._through(op, form) if op else None
        if op and advanced and 0 < advanced.factor < math.inf:
            return attrs.evolve(advanced, ops=(*advanced.ops, op))
        if form.has_input and form.power == -0.5 and not form.is_norm:
            raise DeclinedError(f"the result is {form.factor:.4g} times the norm")
        if form.has_input:
            raise DeclinedError("the input is not divided by the root of the mean")
        raise DeclinedError(f"the {name} goes to {op.name if op else 'nothing'}, not to its input")

    def _through(self, op: Operation, form: _Form) -> _Form | None:
        """What `op` makes of the form, if that is still such a form."""
        kind = self.reading.kind(op)
        if kind == "cast" or (kind == "reshape" and form.is_statistic):
            return form
        if kind in _POWERS:
            return form.raised(_POWERS[kind]) if form.is_statistic else None
        if kind not in ("add", "mul", "div", "pow") or op.operands[0] is op.operands[1]:
            return None
        is_left = op.operands[0] is form.value
        other = op.operands[is_left]
        if kind == "mul":
            return self._times(form, other)
        if kind == "div" and is_left:
            divisor = self._number(other, form.factor if form.factor != 1 else None)
            return attrs.evolve(form, factor=form.factor / divisor) if divisor else None
        if not form.is_statistic:
            return None
        if kind == "div":
            return self._times(form.raised(-1), other, usual=1.0)
        if kind == "add":
            return self._plus(form, other)
        exponent = self._number(other, None) if is_left else None
        return form.raised(exponent) if exponent in (0.5, -0.5, 1, -1) and exponent else None

    def _plus(self, form: _Form, other: SSAValue) -> _Form:
        addend = self._number(other, self.usual_epsilon * form.factor)
        if form.power != 1:
            raise DeclinedError("epsilon is added after the root, which is another function")
        if addend is None or addend < 0:
            raise DeclinedError("epsilon is not one constant of zero or more")
        return attrs.evolve(form, epsilon=form.epsilon + addend / form.factor)

    def _times(self, form: _Form, other: SSAValue, usual: float | None = None) -> _Form | None:
        if not form.has_input and self._is_input(other):
            return self._spread(form, has_input=True)
        if form.is_statistic and (weighted := self._times_weighted_input(form, other)):
            return weighted
        if form.weight is None and form.power == -0.5 and self._is_weight(other):
            return self._spread(form, weight=other)
        number = self._number(other, usual or (1 / form.factor if form.factor != 1 else None))
        return attrs.evolve(form, factor=form.factor * number) if number else None

    def _times_weighted_input(self, form: _Form, other: SSAValue) -> _Form | None:
        if (product := self._producer(other, "mul")) is None:
            return None
        for x, weight in (product.operands, reversed(product.operands)):
            if self._is_input(x) and self._is_weight(weight):
                if len({*users(other)}) > 1:
                    raise DeclinedError("the weighted input has another user")
                weighted = attrs.evolve(form, ops=(product, *form.ops))
                return self._spread(weighted, has_input=True, weight=weight)
        return None

    def _spread(self, form: _Form, **changes: object) -> _Form:
        """The form, now that each row's statistic meets the row's elements."""
        rows = (*shape_of(self.x)[:-1], 1)
        if form.is_statistic and shape_of(form.value) != rows:
            raise DeclinedError("the mean does not line up with its own row")
        return attrs.evolve(form, **changes)  # type: ignore[arg-type]

    def _is_input(self, value: SSAValue) -> bool:
        return self._source(value) is self._source(self.x)

    def _is_weight(self, value: SSAValue) -> bool:
        shape, whole = shape_of(value), shape_of(self.x)
        is_row = shape[-1:] == whole[-1:] and set(shape[:-1]) <= {1} and len(shape) <= len(whole)
        return is_row and whole[-1] > 0 and not self._is_input(value)

    def _number(self, value: SSAValue, usual: float | None) -> float | None:
        value = self._source(value)
        return self.reading.scalar(value, usual) if self.reading.is_scalar(value) else None

    def _producer(self, value: SSAValue, *kinds: str) -> Operation | None:
        op = value.owner
        return op if isinstance(op, Operation) and self.reading.kind(op) in kinds else None

    def _lineage(self, value: SSAValue) -> list[SSAValue]:
        """The value, and then what it was cast from without loss."""
        values = [value]
        while (cast := self._producer(values[-1], "cast")) and self.reading.keeps_values(cast):
            values.append(cast.operands[0])
        return values

    def _source(self, value: SSAValue) -> SSAValue:
        return self._lineage(value)[-1]

    def _input_like(self, result: SSAValue) -> SSAValue:
        lineage = self._lineage(self.x)
        alike = [value for value in lineage if element_of(value) == element_of(result)]
        return (alike or lineage)[-1]
