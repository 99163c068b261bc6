"""What the general passes may ask of the hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from xdsl.ir import Attribute, Operation

from npuc.dialects.interfaces.quantization import OperandRole
from npuc.dialects.qdq import QuantizedType
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic
from npuc.targets.parts import part


class Target(ABC):
    """A processor that ops can be placed on. As a string, it is what messages call it."""

    name: ClassVar[str]
    """What an op's `target` attribute says to place it here."""

    @abstractmethod
    def refusal(self, op: Operation) -> Diagnostic | None:
        """Why it cannot run the op, if it cannot. A warning says that it only may not."""


class Accelerator(Target):
    """A target that computes on integer codes, and has its own rules for their encodings."""

    centred_roles: ClassVar[frozenset[OperandRole]]
    """Operands in these roles get zero at their middle code."""
    largest_bias_code: ClassVar[int]
    """A bias is held in the units of its product's sums. A larger one is added apart."""
    least_gain: ClassVar[float]
    """Of a product's output channel: its operands' scales over its result's."""

    @abstractmethod
    def burden(self, weight_bytes: int, chosen: int) -> int:
        """The ordinary weights that are as hard to build as these, if some are experts'."""

    @abstractmethod
    def most_weights(self, memory: int, graphs: int) -> int:
        """The bytes of weights that a binary may have, if building it may take so much memory."""

    @abstractmethod
    def activation_type(
        self, low: float, high: float, bits: int, centred: bool = False
    ) -> QuantizedType:
        """The type for values in this range. `centred` puts zero at the middle code."""

    @abstractmethod
    def probability_type(self, bits: int) -> QuantizedType:
        """The type in which it gives the results of a sigmoid or a softmax."""

    @abstractmethod
    def weighted_sum_type(self, usual: Attribute, values: Attribute) -> Attribute:
        """The type nearest to `usual` for a product of probabilities and these values."""

    @abstractmethod
    def exact_gains(self, gains: Array) -> Array:
        """The nearest factors by which it can scale a product's sums without error."""

    @abstractmethod
    def quicker_if_alike(self, op: Operation) -> Iterable[Sequence[Operation]]:
        """Sets of ops ahead of this one that it runs sooner if their results have one type."""


def cpu() -> Target:
    found: Target = part("cpu", "passes", "target").Cpu()
    return found


def npu(soc: str | None = None) -> Accelerator:
    """The NPU of a SoC. With none, it has only the rules that every SoC shares."""
    found: Accelerator = part("npu", "passes", "target").Htp(soc)
    return found
