"""Interfaces that `calibrate` and `quantize` ask.

An op that declares none gets a 16-bit type over the range that calibration saw.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import ClassVar, Protocol

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Attribute, Operation, SSAValue, Use
from xdsl.irdl import attr_def, operand_def, opt_operand_def

from npuc.ir.ops import PlainOp, TensorOp
from npuc.ir.tensors import element_of


class OperandRole(Enum):
    """What an op does with an operand. The target decides which encodings suit each role."""

    PLAIN = auto()
    SIGNED = auto()
    """Its values are used with either sign, as in a norm or a rotation."""
    FACTOR = auto()
    """It is the right-hand factor of a matrix product."""
    CACHED = auto()
    """It is a factor that the KV cache keeps, and so may get as few as 8 bits."""


class Encodings(Protocol):
    """The quantized types that the target has to offer."""

    def activation_type(
        self, low: float, high: float, bits: int, centred: bool = False
    ) -> Attribute:
        """The type for values in this range. `centred` puts zero at the middle code."""

    def probability_type(self, bits: int) -> Attribute:
        """The type of a sigmoid's or a softmax's result."""

    def weighted_sum_type(self, usual: Attribute, values: Attribute) -> Attribute:
        """The type nearest to `usual` for a product of probabilities and these values."""


class HasEncodings(PlainOp):
    """An op with something to say about its quantized types."""

    INNER_TENSORS: ClassVar[tuple[str, ...]] = ()
    """Tensors that it shows to `Context.on_inner`. It must declare two attributes for each:
    `NAME_range`, which `calibrate` sets, and `NAME`, which `quantize` sets to a type."""

    def operand_role(self, index: int) -> OperandRole:
        return OperandRole.PLAIN

    def result_element(self, usual: Attribute, target: Encodings) -> Attribute:
        """Its results' type. `usual` covers what calibration saw, and the operands have theirs."""
        return usual


class MovesCodes(TensorOp, HasEncodings):
    """It only moves its first operand's elements, so the result has that operand's type."""

    def result_element(self, usual: Attribute, target: Encodings) -> Attribute:
        return element_of(self.operands[0])


class GivesProbabilities(HasEncodings):
    """Its results lie between 0 and 1."""

    def result_element(self, usual: Attribute, target: Encodings) -> Attribute:
        return target.probability_type(16)


class HasMatrix(TensorOp, HasEncodings):
    """One operand is a matrix that is rounded to the op's `precision`, with a scale a row."""

    MATRIX: ClassVar[int]
    """That operand's index."""

    @property
    def matrix(self) -> SSAValue:
        return self.operands[self.MATRIX]


class Multiplies(HasMatrix):
    """Its input's last axis meets rows of its weight, which takes a rotation of either side."""

    MATRIX: ClassVar = 1
    input = operand_def()
    weight = operand_def()

    @property
    def parameters(self) -> list[SSAValue]:
        """The operands from the weight on whose first axis counts outputs."""
        return list(self.operands[1:])

    def operand_role(self, index: int) -> OperandRole:
        return OperandRole.FACTOR if index else OperandRole.PLAIN


class Projection(Multiplies):
    """input · weightᵀ + bias. Scales of either side go into its weight too."""

    input = operand_def()
    weight = operand_def()
    bias = opt_operand_def()


class IndexedProjection(Multiplies):
    """Its weight stacks those of so many `experts`, and `indices[rows, slots]` names one a slot."""

    input = operand_def()
    weight = operand_def()
    indices = operand_def()
    experts = attr_def(IntegerAttr)

    @property
    def count(self) -> int:
        return self.experts.value.data

    @property
    def parameters(self) -> list[SSAValue]:
        return [self.weight]


class Lookup(HasMatrix):
    """The rows of a table that the tokens name. A rotation of its result goes into the table."""

    MATRIX: ClassVar = 0
    table = operand_def()
    tokens = operand_def()


class Attends(TensorOp, HasEncodings):
    """Its first three operands are the queries, keys and values of softmax attention.

    All are `[rows, heads, size]`. The result depends on queries and keys only through their dot
    products, and each of its channels is a weighted mean of that channel of the values.
    """

    INNER_TENSORS: ClassVar = ("scores",)

    def operand_role(self, index: int) -> OperandRole:
        return OperandRole.CACHED if index in (1, 2) else OperandRole.PLAIN

    def result_element(self, usual: Attribute, target: Encodings) -> Attribute:
        return target.weighted_sum_type(usual, element_of(self.operands[2]))

    def ignores_shifts(self) -> bool:
        """Whether adding one number to all the scores of a row changes nothing."""
        return True


class RelativePositions(PlainOp):
    """The model's results depend only on the differences between the positions that it reads."""

    def short_span(self) -> int | None:
        """If it treats long texts otherwise, the most positions that a short one has."""
        return None


def role_of(use: Use) -> OperandRole:
    op = use.operation
    return op.operand_role(use.index) if isinstance(op, HasEncodings) else OperandRole.PLAIN


def inner_tensors(op: Operation) -> tuple[str, ...]:
    return op.INNER_TENSORS if isinstance(op, HasEncodings) else ()
