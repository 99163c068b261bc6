"""The interfaces of ops that need what earlier tokens left behind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import attrs
from xdsl.dialects.builtin import i32
from xdsl.ir import Attribute, SSAValue

from npuc.ir.arrays import Array
from npuc.ir.ops import PlainOp, TensorOp, require
from npuc.ir.rewriting import Build
from npuc.ir.tensors import Shape, describe, shape_of, tensor


@attrs.frozen
class Appended:
    """State that grows by an entry for each token. `entries` is `[rows, heads, size]`."""

    holds: str
    """What the entries are: "key" or "value"."""
    entries: SSAValue


@attrs.frozen
class BoundEntries:
    """This step's entries and the earlier ones, both in their buffer's type and layout."""

    new: SSAValue
    past: SSAValue | None
    """None in an entry that reads whole texts."""
    token_axis: int


@attrs.frozen
class Carried:
    """State of one size, with three axes, that starts as zeros and that each step replaces."""

    holds: str
    """A word for it, such as "conv", which no other state of its layer has."""
    shape: Shape
    element: Attribute
    """Its type, unless a function in floats shares it. Then it is float32."""


class Stateful(PlainOp):
    """As imported, the op sees a whole text at once. `bind-kv-cache` gives it buffers instead.

    Its `layer` attribute, or else its place among such ops, says whose buffers they are. An op
    derives from one of the two kinds below.
    """


class Appending(Stateful, ABC):
    """It keeps an entry for each token: for all of them, or for those within its `window`."""

    @abstractmethod
    def state(self) -> Sequence[Appended]:
        """What a later step needs of this one."""

    def sees_ahead(self) -> SSAValue | None:
        """For each row, how many of the rows after it it sees too. Its mask then reads that."""
        return None

    @abstractmethod
    def bound(self, build: Build, state: Sequence[BoundEntries], mask: SSAValue) -> SSAValue:
        """Build its result from the buffers, which come in the order of `state()`."""


class Recurrent(Stateful, ABC):
    """It sums up all the earlier tokens in one tensor."""

    @abstractmethod
    def state(self) -> Carried:
        """What a later step needs of this one."""

    @abstractmethod
    def bound(self, build: Build, past: SSAValue, kept: SSAValue) -> Sequence[SSAValue]:
        """Build its result, and the state after as many rows as `kept`, a `step.kept`, says."""

    def kept_counts(self) -> int:
        """How long a list `bound` wants of `step.kept`."""
        return 1


class Carrying(TensorOp, ABC):
    """A recurrent op once it is bound.

    Its last two operands are the state and a `step.kept`, and its second result is the next state.
    """

    @classmethod
    def in_place_of(cls, op: PlainOp, past: SSAValue, kept: SSAValue) -> Self:
        types = [*op.result_types, past.type]
        operands = [*op.operands, past, kept]
        return cls.create(operands=operands, result_types=types, attributes=dict(op.attributes))

    @abstractmethod
    def state_shape(self) -> Shape:
        """The shape that its other operands imply."""

    def result_shapes(self) -> list[Shape]:
        return [self.result_shape(), shape_of(self.results[1])]

    def kept_counts(self) -> int:
        return 1

    def verify_(self) -> None:
        super().verify_()
        (*_, past, kept), shape = self.operands, self.state_shape()
        for state in (past, self.results[1]):
            require(shape_of(state) == shape, f"its state must have shape {describe(shape)}")
        counts = tensor([self.kept_counts()], i32)
        require(kept.type == counts, f"its last operand must be {counts}")


class Levelled(PlainOp, ABC):
    """It can hold each head's state in a unit of its own, so that one scale suits them all."""

    @abstractmethod
    def level(self, peaks: dict[str, Array]) -> None:
        """Choose the units, given how large each of its inner tensors gets in each head."""
