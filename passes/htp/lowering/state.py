"""What is known while one function is lowered: the QNN tensor that stands for each value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.attributes import tensor_of
from npuc.dialects.qnn.builder import Names
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.nodes import Nodes
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.choices import FEW_ROWS, Choices

TILE_HEIGHT, TILE_WIDTH, TILE_DEPTH = 8, 4, 32
_WIDE = 1024


def element(value: SSAValue) -> Element:
    return Element.of(tensor_of(value, "", Role.INNER))


def name_of(value: SSAValue) -> str:
    """The value's own name, or else that of its kind of op."""
    owner = value.owner
    return value.name_hint or (owner.name.split(".")[-1] if isinstance(owner, Operation) else "x")


def has_one_use(value: SSAValue) -> bool:
    return value.uses.get_length() == 1


def _usual_height(function: FuncOp) -> int:
    """Two tiles suit a narrow model. By the estimate, they cost a wide one up to a third more."""
    widths = (shape_of(op.input)[-1] for op in function.walk() if isinstance(op, llm.LinearOp))
    return TILE_HEIGHT if min(widths, default=0) >= _WIDE else 2 * TILE_HEIGHT


class Lowering(Nodes):
    """A value's tensor has its elements in the same order, in whatever shape suited its maker."""

    def __init__(self, function: FuncOp, choices: Choices) -> None:
        super().__init__(Names(separator="."))
        self.origin: Operation = function
        """The op that new nodes come from."""
        self.origins: list[Operation] = []
        self.choices = choices
        self._height = choices.height or _usual_height(function)
        self.tensors: dict[SSAValue, Tensor] = {}
        self.deferred: dict[SSAValue, Callable[[], Tensor]] = {}
        """Values that are made in pieces, and put together only if something wants them whole."""

    def append(self, node: Node) -> None:
        super().append(node)
        self.origins.append(self.origin)

    @contextmanager
    def at(self, op: Operation) -> Iterator[str]:
        """Attribute the block's nodes to `op`. It gives the name of the op's result."""
        outer, self.origin = self.origin, op
        try:
            yield name_of(op.results[0])
        finally:
            self.origin = outer

    def whole(self, value: SSAValue) -> Tensor:
        if value not in self.tensors:
            self.tensors[value] = self.deferred[value]()
        return self.tensors[value]

    def shaped(self, value: SSAValue, rank: int = 1) -> Tensor:
        """The value in its own shape, led by enough axes of size 1 to reach `rank`."""
        shape = shape_of(value)
        return self.reshape(self.whole(value), (1,) * (rank - len(shape)) + shape)

    def image(self, rows: int) -> tuple[int, int, int]:
        """The batch, height and width as which so many rows are laid out."""
        height = self._height
        while height > 1 and (rows % height or rows // height < 2 * TILE_WIDTH):
            height //= 2
        return (1, height, rows // height) if height >= TILE_HEIGHT else (1, 1, rows)

    def rows(self, value: SSAValue) -> Tensor:
        """The value as an image whose channels are its last axis."""
        *leading, width = shape_of(value) or (1,)
        return self.reshape(self.whole(value), (*self.image(math.prod(leading)), width))

    def repeated(self, image: Tensor, count: int) -> Tensor:
        """An image's channels `count` times over.

        The backend sees through a Concat or a Tile, and cuts every op that reads one into narrow
        pieces. Over many rows that costs a quarter of a layer, so a convolution copies them.
        """
        name, (_, height, width, channels) = f"{image.name}.repeated", image.dims
        if count == 1 or height * width <= FEW_ROWS or not image.dtype.is_quantized:
            return self.concat([image] * count, 3, name)
        copies = np.tile(np.eye(channels), count)[None, None]
        weight = self.array("copies", copies, Element(DataType.QS8, PerTensor(1 / 64)))
        return self.convolve([image, weight], name, Element.of(image))

    def needed_for(self, results: Sequence[Tensor]) -> list[tuple[Node, Operation]]:
        needed, kept = {tensor.name for tensor in results}, []
        for node, origin in zip(self.nodes[::-1], self.origins[::-1], strict=True):
            if any(tensor.name in needed for tensor in node.outputs):
                needed.update(tensor.name for tensor in node.inputs)
                kept.append((node, origin))
        return kept[::-1]
