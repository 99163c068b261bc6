"""The part of a program that does not depend on the tokens: weights, positions and masks."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from npuc.importers.traced.program import (
    SYMBOLIC,
    Program,
    UntranslatableError,
    ancestors,
    layout_of,
    name_of,
    number_at,
    open_axes,
    operands_of,
    shape_at,
)
from npuc.importers.traced.running import as_tensor
from npuc.ir.arrays import Array
from npuc.ir.tensors import Shape
from npuc.ir.weights import Weight, from_array

FEW_ROWS = 3
SHORTEST_LIMIT = 16
"""What changes with the text's length sooner than this is refused. Later, it limits the context."""
PARAMETER, DERIVED = "parameter", "derived"
"""Weight functions that stand in a traced model until it is given its weights."""
_MOST_ELEMENTS = 2**27
UNCHANGED = ("to", "_to_copy", "type_as", "contiguous", "clone", "detach", "alias", "dropout")
RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "flatten", "unflatten")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@attrs.frozen
class Derived:
    """A weight that torch must compute from parameters, since no lazy expression does."""

    shapes: Mapping[str, Shape]
    compute: Callable[[Mapping[str, Weight]], Array]


class Known:
    """Computes such nodes, for a text of any length."""

    def __init__(self, program: Program, longest: int, usual_tokens: Array) -> None:
        self.limit = program.most_rows
        """The most tokens for which what has been read so far holds, if that is not any number."""
        self.longest = min(longest, self.limit or longest)
        self.derived: list[Derived] = []
        self._program, self._usual_tokens = program, torch.from_numpy(usual_tokens)
        self._parameters: dict[Node, frozenset[Node]] = {}
        self._open: set[Node] = set()
        self._tables: dict[Node, Array] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._parameters

    def add(self, node: Node) -> None:
        inputs = [each for each in operands_of(node) if each in self]
        own = {node} if node in self._program.parameters else set()
        self._parameters[node] = frozenset(own).union(*map(self._parameters.__getitem__, inputs))
        example = node.meta.get("val")
        if isinstance(example, SYMBOLIC) or open_axes(example) or self._open.intersection(inputs):
            self._open.add(node)

    def is_learned(self, node: Node) -> bool:
        return bool(self._parameters.get(node))

    def answer_for_any_token(self, node: Node) -> bool | None:
        """If it compares the tokens with a number, and all that a text can hold compare alike."""
        if name_of(node) not in _COMPARISONS or node.args[0] is not self._program.inputs[0]:
            return None
        if not isinstance(node.args[1], int):
            return None
        answers = node.target(self._usual_tokens, node.args[1]).unique()
        return bool(answers[0]) if len(answers) == 1 else None

    def hold_to(self, rows: int) -> None:
        self.longest = min(self.longest, rows)
        self.limit = min(self.limit or rows, rows)

    def at(self, argument: Any, rows: int, given: Mapping[Node, Any] | None = None) -> Any:
        """An op's argument, with each node in it computed for a text of so many tokens."""
        values = {**self._program.constants, **(given or {})}

        def value(node: Node) -> Any:
            if node not in values:
                values[node] = self._compute(node, rows, value)
            return values[node]

        return map_arg(argument, value)

    def _compute(self, node: Node, rows: int, value: Callable[[Node], Any]) -> Any:
        example = node.meta.get("val")
        if isinstance(example, SYMBOLIC) and not operands_of(node):
            return number_at(example, rows)
        if open_axes(example) and math.prod(shape_at(example, rows)) > _MOST_ELEMENTS:
            raise IndexError("too large to compute")
        if node in self._program.parameters:
            raise UntranslatableError("it takes an index or a mask from a parameter")
        if (answer := self.answer_for_any_token(node)) is not None:
            return torch.full((1, rows), answer)
        if "empty" in name_of(node):
            return torch.zeros(shape_at(example, rows), dtype=example.dtype)
        read = operands_of(node)

        def argument(each: Node) -> Any:
            if each in read:
                return value(each)
            like = each.meta["val"]
            return torch.zeros((), dtype=like.dtype).expand(shape_at(like, rows))

        return node.target(*map_arg(node.args, argument), **map_arg(node.kwargs, argument))

    def table(self, node: Node, compute: Callable[[int], Any] | None = None) -> Array:
        """The node's values as `[positions, count]`, with one row if all positions have the same.

        It lowers `longest` until they are the same in a text of that length as in a short one.
        `compute` gives another tensor in the node's place, for so many tokens.
        """
        if compute is None and node in self._tables:
            return self._tables[node]
        example = node.meta["val"]

        def rows_of(count: int) -> Array:
            found = torch.as_tensor(compute(count) if compute else self.at(node, count))
            if found.is_complex():
                raise UntranslatableError("it computes with complex numbers")
            if compute or not open_axes(example):
                return np.asarray(found.reshape(count if compute else 1, -1))
            return np.asarray(layout_of(example).rows_first(found))

        table = start = rows_of(FEW_ROWS)

        def fails(count: int) -> bool:
            nonlocal table
            try:
                found = rows_of(count)
            except (IndexError, RuntimeError):
                return True
            if not np.allclose(found[: len(start)], start, rtol=1e-6, atol=1e-7):
                return True
            table = max(table, found, key=len)
            return False

        if (compute or node in self._open) and fails(self.longest):
            most = bisect.bisect(range(self.longest), False, lo=FEW_ROWS + 1, key=fails) - 1
            if most < SHORTEST_LIMIT:
                raise UntranslatableError("it takes a value that depends on the text's length")
            self.hold_to(most)
        table = table[:1] if (table == table[:1]).all() else table
        return table if compute else self._tables.setdefault(node, table)

    def varies(self, node: Node) -> bool:
        """Whether it differs from one position to the next."""
        has_rows = len(open_axes(node.meta.get("val"))) == 1
        return has_rows and not self.is_learned(node) and len(self.table(node)) > 1

    def number(self, argument: Any) -> float | None:
        """Its value, if it is one number that no weight decides."""
        if not isinstance(argument, Node):
            return float(argument)
        if argument not in self or self.is_learned(argument) or open_axes(argument.meta["val"]):
            return None
        return float(table.item()) if (table := self.table(argument)).size == 1 else None

    def weight(self, argument: Any, shape: Shape) -> Weight:
        """A value that is the same at every position, in this shape."""
        if not (isinstance(argument, Node) and self.is_learned(argument)):
            values = self.table(argument) if isinstance(argument, Node) else np.array(argument)
            return from_array(values.astype(np.float32).reshape(shape))
        weight = self._lazy(argument) or self._derive(argument)
        return weight if shape_at(argument.meta["val"], 1) == shape else weight.reshape(shape)

    def _lazy(self, node: Node) -> Weight | None:
        if node in self._program.parameters:
            return Weight(
                PARAMETER, (self._program.parameters[node], shape_at(node.meta["val"], 1))
            )
        name, learned = name_of(node), [each for each in operands_of(node) if self.is_learned(each)]
        if not isinstance(node.meta["val"], torch.Tensor):  # the pieces of a split
            return None
        if node in self._open or len(learned) != 1 or not (inner := self._lazy(learned[0])):
            return None
        before, after = (shape_at(each.meta["val"], 1) for each in (learned[0], node))
        others = [each for each in node.args if each is not learned[0]]
        if name in UNCHANGED and node.meta["val"].dtype == torch.float32:
            return inner
        if name in RESHAPES:
            return inner.reshape(after)
        if name in ("t", "numpy_T", "transpose", "permute") and len(after) == 2:
            probe = node.target(torch.empty(2, 3), *others)
            return inner.transpose() if len(probe) == 3 else inner
        if name in ("add", "mul") and before == after and len(others) == 1 and not node.kwargs:
            number = self.number(others[0])
            return None if number is None else Weight(name, (inner, number))
        return None

    def _derive(self, node: Node) -> Weight:
        names = {each: self._program.parameters[each] for each in self._parameters[node]}

        def compute(weights: Mapping[str, Weight]) -> Array:
            given = {each: as_tensor(weights[name]) for each, name in names.items()}
            found = self.at(node, 1, given)
            return np.asarray(found.to(torch.float32).contiguous())

        shapes = {name: shape_at(each.meta["val"], 1) for each, name in names.items()}
        self.derived.append(Derived(shapes, compute))
        return Weight(DERIVED, (len(self.derived) - 1, shape_at(node.meta["val"], 1)))

    def lengths_named_by(self, node: Node) -> set[int]:
        """The whole numbers that went into it, among which is any window that a mask has."""
        found: set[int] = set()
        for each in ancestors(node, operands_of):
            if each in self._program.constants:
                constant = self._program.constants[each]
                found.update(constant.shape)
                if constant.numel() == 1 and not constant.is_floating_point():
                    found.add(abs(int(constant)))
            elif each.op == "call_function" and name_of(each) != "slice":
                arguments = (*each.args, *each.kwargs.values())
                found.update(abs(x) for x in arguments if isinstance(x, int))
        return found
