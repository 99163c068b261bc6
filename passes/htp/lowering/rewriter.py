"""What the NPU's lowerings write with: QNN nodes, and the tensor that stands for each value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.encodings import PerTensor
from npuc.dialects.interfaces.gradients import Elementwise
from npuc.dialects.llm.mixtures import mixtures_in
from npuc.dialects.qnn.attributes import tensor_of
from npuc.dialects.qnn.builder import Names
from npuc.dialects.qnn.elements import CannotLowerError, Element
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.nodes import Nodes
from npuc.ir.rewriting import returned
from npuc.ir.tensors import Shape, describe, shape_of
from npuc.passes.htp.lowering.choices import FEW_ROWS, Choices
from npuc.targets.lowering import TargetRewriter, lower, why_not_lowered

if TYPE_CHECKING:
    from npuc.passes.htp.lowering.heads import Heads

TILE_HEIGHT, TILE_WIDTH, TILE_DEPTH = 8, 4, 32
_WIDE = _MANY_ROWS = 1024
_TALL = 128


def element(value: SSAValue) -> Element:
    return Element.of(tensor_of(value, "", Role.INNER))


def name_of(value: SSAValue) -> str:
    """The value's own name, or else that of its kind of op."""
    owner = value.owner
    return value.name_hint or (owner.name.split(".")[-1] if isinstance(owner, Operation) else "x")


def _usual_height(function: FuncOp) -> int:
    """Two tiles suit a narrow model. By the estimate, they cost a wide one up to a third more.

    An encoder's many rows are quickest as a tall, thin image, of which less spills from VTCM.
    """
    inputs = [shape_of(op.input) for op in function.walk() if isinstance(op, llm.LinearOp)]
    widths = sorted(width for *_, width in inputs if width > TILE_DEPTH) or [0]
    rows = max((shape[0] for shape in inputs), default=0)
    if rows >= _MANY_ROWS:  # a projection of patches may be narrow where the layers are not
        return TILE_HEIGHT if widths[len(widths) // 2] >= _WIDE else _TALL
    return TILE_HEIGHT if widths[0] >= _WIDE else 2 * TILE_HEIGHT


def _has_thin_gate(function: FuncOp) -> bool:
    """Whether an activation reads a projection of one tile's channels, as a repaired MLP's does."""
    results = (op.result for op in function.walk() if isinstance(op, llm.LinearOp))
    thin = (result for result in results if shape_of(result)[-1] <= TILE_DEPTH)
    return any(isinstance(use.operation, Elementwise) for result in thin for use in result.uses)


class QnnRewriter(Nodes, TargetRewriter):
    """Collects the nodes that will replace a function's ops, once every op has been lowered.

    A value's tensor has its elements in the same order, in whatever shape suited its maker.
    """

    def __init__(self, function: FuncOp, choices: Choices) -> None:
        Nodes.__init__(self, Names(separator="."))
        TargetRewriter.__init__(self, returned(function))
        self.choices = choices
        self.origin: Operation = function
        """The op that new nodes come from."""
        self.name = ""
        """The name for the tensor that holds that op's result."""
        self.tensors: dict[SSAValue, Tensor] = {}
        self.heads: dict[SSAValue, Heads] = {}
        """In place of a tensor, for each value that is held by head."""
        self.by_slot = {op.result for each in mixtures_in(function.body.ops) for op in each.experts}
        """The values that a mixture's lowering computes for one `expert` at a time."""
        self.expert: Tensor | int = 0
        """The selector of the slot that is being written, or else its expert's number."""
        self.filters: dict[Operation, list[Tensor]] = {}
        """For an indexed projection, each expert's weight."""
        self._origins: list[Operation] = []
        self._height = choices.height or _usual_height(function)
        self._has_thin_gate = _has_thin_gate(function)

    def append(self, node: Node) -> None:
        super().append(node)
        self._origins.append(self.origin)

    def name_for(self, suffix: str, operand: Tensor) -> str:
        return f"{self.name}.{suffix}"

    @contextmanager
    def at(self, op: Operation, suffix: str = "") -> Iterator[str]:
        """Attribute the block's nodes to `op`. It gives the name of the op's result."""
        outer = self.origin, self.name
        self.origin, self.name = op, name_of(op.results[0]) + suffix
        try:
            yield self.name
        finally:
            self.origin, self.name = outer

    def lower(self, op: Operation, suffix: str = "") -> Tensor:
        with self.at(op, suffix):
            if not lower(op, "npu", self):
                raise CannotLowerError(
                    why_not_lowered(op, "npu") or "each of its lowerings declined",
                    'give it an `expand` or a lowering, or {target = "cpu"} before `outline`',
                )
        return self.tensors[op.results[0]]

    def replace_with(self, op: Operation, results: Sequence[Tensor]) -> None:
        if len(results) != len(op.results):
            raise CannotLowerError(f"its lowering gave {len(results)} of {len(op.results)} results")
        for value, result in zip(op.results, results, strict=True):
            shape, is_tensor = self.shape(value), isinstance(result, Tensor)
            if not is_tensor or result.size != math.prod(shape):
                given = describe(result.dims) if is_tensor else type(result).__name__
                raise CannotLowerError(f"its lowering gave {given} for {describe(shape)}")
            name = name_of(value) if value.index else self.name
            self.tensors[value] = self.cast(result, element(value), name)
        self.has_done_action = True

    def element(self, value: SSAValue) -> Element:
        """The value's type and encoding, as the IR gives them."""
        return element(value)

    def shape(self, value: SSAValue) -> Shape:
        """Of a value that is held by head or by slot, a lowering sees one head or one slot."""
        shape = shape_of(value)
        if value in self.by_slot:
            return (shape[0], shape[-1])
        return (shape[0], 1, *shape[2:]) if llm.is_by_head(value) else shape

    def whole(self, value: SSAValue) -> Tensor:
        if value not in self.tensors:
            raise CannotLowerError("it reads heads that are held apart", "use llm.join_heads")
        return self.tensors[value]

    def shaped(self, value: SSAValue, rank: int = 1) -> Tensor:
        """The value in its own shape, led by enough axes of size 1 to reach `rank`."""
        shape = self.shape(value)
        return self.reshape(self.whole(value), (1,) * (rank - len(shape)) + shape)

    def image(self, rows: int) -> tuple[int, int, int]:
        """The batch, height and width as which so many rows are laid out."""
        height = self._height
        while height > 1 and (rows % height or rows // height < self._least_width(height)):
            height //= 2
        return (1, height, rows // height) if height >= TILE_HEIGHT else (1, 1, rows)

    def _least_width(self, height: int) -> int:
        """The backend miscompiles a convolution's SiLU on some tall images of two tiles' width."""
        is_risky = height > TILE_HEIGHT and (self._has_thin_gate or height % TILE_HEIGHT > 0)
        return 2 * TILE_WIDTH + is_risky

    def rows(self, value: SSAValue) -> Tensor:
        """The value as an image whose channels are its last axis."""
        *leading, width = self.shape(value) or (1,)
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
        for node, origin in zip(self.nodes[::-1], self._origins[::-1], strict=True):
            if any(tensor.name in needed for tensor in node.outputs):
                needed.update(tensor.name for tensor in node.inputs)
                kept.append((node, origin))
        return kept[::-1]
