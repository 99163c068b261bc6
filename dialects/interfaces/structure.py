"""Interfaces about an op's place in a model, and the ways in which its work can be divided.

Each is a kind of `TensorOp`: an op declares it by deriving from it.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from xdsl.irdl import operand_def

from npuc.ir.ops import TensorOp


class RowWise(TensorOp):
    """Each row of the result needs only that row of the first operand or of what made it.

    `specialize` can then compute the op for the wanted rows alone.
    """


class HeadWise(TensorOp):
    """On `[rows, heads, size]`, each head of the result needs only that head of the first operand.

    `split-heads` can then keep the heads apart through the op.
    """

    NEEDS_ONE_RESULT: ClassVar = True

    def works_by_head(self) -> bool:
        """Whether that holds for these operands."""
        return True


class Conversion(RowWise, HeadWise):
    """The same values as its one operand, in another element type."""


class WholeModule(TensorOp):
    """It is all of a module of the source model, so its result takes the module's name."""


class Normalization(RowWise, HeadWise, WholeModule):
    """A norm over the last axis. One opens each block of a layer, and one the LM head."""


class Product(TensorOp):
    """It is mostly matrix products, so `partition` never moves it off the NPU to save time."""


class Chooses(TensorOp):
    """Its results are each row's best scores, of its one operand's, and then their indices.

    Calibration makes it choose what it seldom would, and the gate lets it break a near tie.
    """


class Mixes(TensorOp):
    """The sum of `input[rows, slots, width]` over its slots, weighed by `shares[rows, slots]`."""

    input = operand_def()
    shares = operand_def()


class SplitsByOutput(TensorOp, ABC):
    """A run of the result's last axis needs only a run of some constants, so `shard` can cut it."""

    @abstractmethod
    def output_axes(self) -> dict[int, int]:
        """For each of those operands, by its index, the axis that counts outputs."""
