"""What the translation of an op is written with: its operands, as values with their rows first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.fx import Node
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers.blocks import Blocks
from npuc.importers.traced.known import Known
from npuc.importers.traced.moving import reshaped
from npuc.importers.traced.program import (
    Layout,
    UntranslatableError,
    layout_of,
    open_axes,
    shape_at,
)
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import Shape, is_integer
from npuc.ir.weights import Weight, from_array


class Scope:
    """A value holds a node's elements a token after a token, in their order but in any shape."""

    def __init__(self, net: Blocks, known: Known, is_causal: bool) -> None:
        self.net, self.known, self.is_causal = net, known, is_causal
        self.values: dict[Node, Any] = {}
        self.node: Node = None
        """The op that is being translated, in the module `path`."""
        self.path = ""
        self._made: dict[object, Any] = {}

    def __call__(self, kind: type[TensorOp], *operands: SSAValue, **options: Any) -> SSAValue:
        """An op that the model's code repeats is built once."""
        key = (kind, operands, *options.items())
        made: SSAValue = self.once(key, lambda: self.net.op(self.path, kind, *operands, **options))
        return made

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @property
    def layout(self) -> Layout:
        """The result's."""
        return layout_of(self.node.meta["val"])

    def number(self, value: float) -> SSAValue:
        return self.constant(value, ())

    def constant(self, argument: Any, shape: Shape) -> SSAValue:
        return self.net.constant(self.path, self.weight(argument, shape), *shape)

    def weight(self, argument: Any, shape: Shape) -> Weight:
        if isinstance(argument, Node) and (argument in self.values or self.known.varies(argument)):
            raise UntranslatableError("its weight differs from one token to the next")
        return self.known.weight(argument, shape)

    def rows(self, node: Node, sizes: Shape) -> SSAValue:
        """The node as `[rows, *sizes]`."""
        if node not in self.values:
            return reshaped(
                self.net.at(self.path), self.once(node, lambda: self._table(node)), sizes
            )
        if not isinstance(value := self.values[node], SSAValue):
            raise UntranslatableError("its operand is not a row of values for each token")
        if is_integer(value):
            raise UntranslatableError("it computes with the tokens' numbers")
        return reshaped(self.net.at(self.path), value, sizes)

    def _table(self, node: Node) -> SSAValue:
        count = layout_of(node.meta["val"]).count
        if not self.known.varies(node):
            row = self.known.weight(node, (1, count))
            return self.by_position(Weight("broadcast", (row, (self.known.longest, count))), count)
        table = self.known.table(node)[: self.known.longest].astype(np.float32)
        return self.by_position(from_array(table), count)

    def by_position(self, table: Weight, width: int) -> SSAValue:
        """From a table with a row for each position up to the longest."""
        constant = self.net.constant(self.path, table, self.known.longest, width)
        return self(llm.EmbeddingOp, constant, self.net.positions)

    def along(self, node: Node, axes: int | Sequence[int] | None) -> tuple[SSAValue, int]:
        """The node with these neighbouring axes as one, and which axis of the value that is."""
        layout = layout_of(node.meta["val"])
        listed = [axes] if isinstance(axes, int) else axes or range(len(layout.sizes))
        first, *_ = chosen = sorted(axis % len(layout.sizes) for axis in listed)
        if layout.axis in chosen:
            raise UntranslatableError("it mixes tokens")
        if chosen != [*range(first, first + len(chosen))]:
            raise UntranslatableError("its axes are not next to each other")
        before = [size for size in layout.sizes[:first] if size > 1]
        after = [size for size in layout.sizes[first + len(chosen) :] if size > 1]
        joined = int(np.prod([layout.sizes[axis] for axis in chosen]))
        return self.rows(node, (*before, joined, *after)), 1 + len(before)

    def broadcast(self, argument: Any) -> SSAValue:
        """An operand of an elementwise op, with an axis for each of the result's."""
        if not isinstance(argument, Node):
            return self.number(argument)
        result, example = self.layout, argument.meta["val"]
        own = shape_at(example, 1) if hasattr(example, "shape") else ()
        padded = (1,) * (len(result.sizes) - len(own)) + own
        kept = [axis for axis, size in enumerate(result.sizes[:-1]) if size > 1]
        sizes = tuple(padded[axis] for axis in (*kept, -1))
        if argument in self.values or self.known.varies(argument):
            if [result.axis] != [len(padded) - len(own) + axis for axis in open_axes(example)]:
                raise UntranslatableError("it mixes tokens")
            return self.rows(argument, sizes)
        while sizes[:1] == (1,):
            sizes = sizes[1:]
        return self.constant(argument, sizes)
