"""Seeing a graph's nodes as they run."""

import enum
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from npuc.dialects.qnn.graph import Graph, Node
from npuc.ir.arrays import Array

Observer: TypeAlias = Callable[[Node, Sequence[Array], Sequence[Array]], None]
"""Told each node that ran, in the graph's order, with the codes of its inputs and outputs."""


class Watch(enum.Enum):
    """When an observer must be told of a node."""

    NEVER = enum.auto()
    AT_THE_TOP = enum.auto()
    """When its first result holds the highest code. Such nodes are told in no set order."""
    AT_EITHER_END = enum.auto()
    """The same, for the highest code or the lowest."""
    ALWAYS = enum.auto()


@runtime_checkable
class Selective(Protocol):
    """An observer that needs only some nodes, which spares the twin a return to Python at each."""

    def watch(self, node: Node) -> Watch: ...


@runtime_checkable
class Counting(Protocol):
    """An observer that is also told each time that a graph has run, and on how many calls."""

    def ran(self, graph: Graph, calls: int) -> None: ...
