"""Counting the values that fall outside their tensor's range and are clipped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import attrs
import numpy as np

from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import CLAMP, DataType, Graph, Node, Tensor
from npuc.dialects.qnn.semantics.kernels import code_range, per_tensor
from npuc.dialects.qnn.slots import SLOT
from npuc.ir.arrays import Array
from npuc.runtime.twin import Watch

# Their results fill a fixed range by design.
_BOUNDED = ("Softmax", "Sigmoid")


def _watch(node: Node) -> Watch:
    """Which of the result's codes could stand for a clipped value."""
    result = node.outputs[0]
    if (
        not per_tensor(result)
        or node.type in _BOUNDED
        or _keeps_codes(node)
        or CLAMP in result.name
        or (SLOT in result.name and result.size > result.dims[-1])
    ):
        return Watch.NEVER
    # A sum with a mask, which is never positive, is meant to hit the bottom.
    is_masked = node.type == "ElementWiseAdd" and any(map(_is_never_positive, node.inputs))
    return Watch.AT_THE_TOP if is_masked else Watch.AT_EITHER_END


def clipped_values(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
    """How many of the node's true results lie more than a code beyond its range."""
    result, codes, watch = node.outputs[0], outputs[0], _watch(node)
    if (encoding := per_tensor(result)) is None or watch is Watch.NEVER:
        return 0
    (lowest, highest), is_masked = code_range(result.dtype), watch is Watch.AT_THE_TOP
    if codes.max() < highest and (is_masked or codes.min() > lowest):
        return 0
    unrounded = attrs.evolve(result, dtype=DataType.F32, encoding=None)
    real = semantics.prepare(attrs.evolve(node, outputs=(unrounded, *node.outputs[1:])))(*inputs)[0]
    exact = real / encoding.scale - encoding.offset
    below = 0 if is_masked else np.count_nonzero(exact < lowest - 1)
    return int(below + np.count_nonzero(exact > highest + 1))


def _keeps_codes(node: Node) -> bool:
    is_alike = (x.encoding in (None, node.outputs[0].encoding) for x in node.inputs)
    return node.type in semantics.MOVING_OP_TYPES and all(is_alike)


def _is_never_positive(tensor: Tensor) -> bool:
    encoding = per_tensor(tensor)
    return encoding is not None and encoding.offset == -code_range(tensor.dtype)[1]


@attrs.frozen
class SaturatedTensor:
    tensor: str
    source: str | None
    bits: int
    share: float


@attrs.frozen
class SaturationReport:
    """`share` is of all the values computed. `tensors` are those that clip most, worst first."""

    share: float
    tensors: tuple[SaturatedTensor, ...]

    def lines(self) -> list[str]:
        worst = [f"{each.tensor} ({each.share:.3%}, {each.bits} bits)" for each in self.tensors[:3]]
        return [f"{self.share:.5%} of values clipped", *worst]


class Saturation:
    """An observer for the twin."""

    def __init__(self) -> None:
        self._clipped, self._calls = Counter[str](), Counter[str]()
        self._nodes: dict[str, Node] = {}
        self._graphs: dict[str, Graph] = {}

    def watch(self, node: Node) -> Watch:
        return _watch(node)

    def ran(self, graph: Graph, calls: int) -> None:
        self._graphs[graph.name] = graph
        self._calls[graph.name] += calls

    def __call__(self, node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        name = node.outputs[0].name
        if count := clipped_values(node, inputs, outputs):
            self._clipped[name] += count
            self._nodes[name] = node

    def report(self, most: int = 10) -> SaturationReport:
        seen = Counter[str]()
        for name, graph in self._graphs.items():
            for node in graph.nodes:
                seen[node.outputs[0].name] += self._calls[name] * node.outputs[0].size
        tensors = [
            SaturatedTensor(
                name, node.source, node.outputs[0].dtype.bits, self._clipped[name] / seen[name]
            )
            for name, node in self._nodes.items()
        ]
        tensors.sort(key=lambda tensor: (-tensor.share, tensor.tensor))
        return SaturationReport(self._clipped.total() / max(1, seen.total()), tuple(tensors[:most]))
