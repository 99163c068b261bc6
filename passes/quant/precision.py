"""The precisions that a projection or an embedding can have."""

from __future__ import annotations

import math

import attrs
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from npuc.dialects.interfaces.quantization import IndexedProjection
from npuc.ir.diagnostics import unknown_name
from npuc.ir.syntax import to_python
from npuc.ir.tensors import Shape

_ATTRIBUTE = "precision"
_TIME_OF_BLOCKS = 0.85


@attrs.frozen
class Precision:
    """Weights have a scale for each output, and with `block` a multiplier for each block."""

    name: str
    weight_bits: int
    activation_bits: int = 16
    block: int | None = None

    @property
    def is_coarse(self) -> bool:
        """Whether it has fewer bits anywhere than W8A16."""
        return self.weight_bits < 8 or self.activation_bits < 16

    def size_in_bytes(self, shape: Shape) -> int:
        """With 4-bit codes packed, a byte for each block and a float for each channel."""
        count = math.prod(shape)
        multipliers = count // self.block if self.block else 0
        return count * self.weight_bits // 8 + multipliers + 4 * shape[0]

    def streamed_bytes(self, shape: Shape) -> int:
        """The 8-bit weights that the NPU reads in as long. Widening blocks takes it time."""
        return int(math.prod(shape) * (_TIME_OF_BLOCKS if self.block else self.weight_bits / 8))

    def fitting(self, inputs: int) -> Precision:
        """This, or the next finer precision whose blocks divide `inputs`."""
        if self.block is None or inputs % self.block == 0:
            return self
        return PRECISIONS.get(f"w4a16-b{self.block // 2}", DEFAULT).fitting(inputs)

    def for_table(self, width: int) -> Precision:
        """An embedding has one scale for each token, and two of its 4-bit codes share a byte."""
        return PRECISIONS["w4a16-pc"] if self.weight_bits == 4 and width % 2 == 0 else DEFAULT

    def for_experts(self) -> Precision:
        """The NPU chooses among no weights in blocks, and all experts share one 16-bit range."""
        return PRECISIONS["w4a16-pc"] if self.weight_bits == 4 else DEFAULT

    def assign(self, op: Operation) -> None:
        op.attributes[_ATTRIBUTE] = StringAttr(self.name)


DEFAULT = Precision("w8a16", 8)
PRECISIONS = {
    precision.name: precision
    for precision in (
        DEFAULT,
        Precision("w8a8", 8, activation_bits=8),
        Precision("w4a16-pc", 4),
        *(Precision(f"w4a16-b{block}", 4, block=block) for block in (16, 32, 64)),
    )
}
PRECISIONS["w4a16"] = PRECISIONS["w4a16-b32"]


def precision_named(name: str) -> Precision:
    if name.lower() not in PRECISIONS:
        raise unknown_name("precision", name, PRECISIONS)
    return PRECISIONS[name.lower()]


def precision_of(op: Operation) -> Precision:
    marked = precision_named(str(to_python(op.attributes.get(_ATTRIBUTE)) or DEFAULT.name))
    return marked.for_experts() if isinstance(op, IndexedProjection) else marked


def forget_precision(op: Operation) -> None:
    op.attributes.pop(_ATTRIBUTE, None)
