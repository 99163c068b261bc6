"""The interfaces of ops that need what earlier tokens left behind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import attrs
from xdsl.ir import Attribute, SSAValue

from npuc.ir.ops import PlainOp
from npuc.ir.rewriting import Build
from npuc.ir.tensors import Shape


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
    past: SSAValue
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
