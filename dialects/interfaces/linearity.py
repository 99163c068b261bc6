"""Interfaces that the float rewrites ask: what passes through an op unchanged.

An op that declares none stops a scale or a rotation, and the pass says so. A tensor's channels
are all its axes but the first, which counts rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp


class PassesScale(TensorOp, ABC):
    """Multiplying the channels of some operands multiplies those of the result."""

    NEEDS_ONE_RESULT: ClassVar = True

    @abstractmethod
    def scale_routes(self) -> Sequence[Sequence[int]]:
        """Each set of operands, by index, that does so when all of its members are scaled."""

    def operand_factors(self, index: int, factors: Array) -> Array:
        """What to multiply that operand by, given a factor for each channel of the result."""
        return factors

    def tied(self, sizes: Array) -> Array:
        """Channels that must share one factor each get the largest of their `sizes`."""
        return sizes


class PassesRotation(TensorOp, ABC):
    """Rotating the last axis of some operands rotates that of the result."""

    NEEDS_ONE_RESULT: ClassVar = True

    @abstractmethod
    def rotated_operands(self) -> Sequence[int]:
        """Those operands, by index. There are none if this very op stops a rotation."""


class EndsInGain(TensorOp):
    """It ends by multiplying by its second operand and adding its third, and can do without both.

    `fold-norms` moves them into the projections that read it.
    """

    NEEDS_ONE_RESULT: ClassVar = True
