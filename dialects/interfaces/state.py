"""The interface of ops that need what earlier tokens left behind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import attrs
from xdsl.ir import SSAValue

from npuc.ir.ops import PlainOp
from npuc.ir.rewriting import Build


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


class Stateful(PlainOp, ABC):
    """As imported, the op sees a whole text at once. `bind-kv-cache` gives it buffers instead.

    Its `layer` attribute, or else its place among such ops, says whose buffers they are.
    """

    @abstractmethod
    def state(self) -> Sequence[Appended]:
        """What a later step needs of this one."""

    @abstractmethod
    def bound(self, build: Build, state: Sequence[BoundEntries], mask: SSAValue) -> SSAValue:
        """Build its result from the buffers, which come in the order of `state()`."""
