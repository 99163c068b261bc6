"""Attention masks whose value is infinite, or so low that it spoils the scores.

The backend takes them, and computes nonsense. Floats run in half precision, where the value is
−inf and a fully masked row gives NaN. An encoding that spans it leaves the scores a single code.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs
import numpy as np

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.builder import Names
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.dialects.qnn.nodes import real_values
from npuc.dialects.qnn.op_table import operation_of
from npuc.dialects.qnn.subgraphs import with_tensors
from npuc.targets.htp.repair.revision import Revision, covering, has_values, span_of
from npuc.targets.htp.rules.facts import Neighbours, has_bad_scale
from npuc.targets.htp.rules.judge import Judge

FLOAT_MASK = -10000.0
HALF_LIMIT = 65504.0
_ABSURD_SCALE = 1e4
_COARSE_STEP = 0.1
_COARSENING = 16
_MASKING = ("ElementWiseAdd", "ElementWiseSelect")
# A score this far below every other has no probability left in 16 bits.
_MARGIN = 20.0


def _step(tensor: Tensor) -> float:
    return tensor.encoding.scale if isinstance(tensor.encoding, PerTensor) else 0


def infinite_operand(node: Node) -> int | None:
    """The place of the node's infinite mask, if it has one. An infinite scale is refused."""
    if operation_of(node) not in _MASKING or len(node.inputs) < 2:
        return None
    if any(map(has_bad_scale, (*node.inputs, *node.outputs))):
        return None
    is_sane = min(map(_step, node.inputs[-2:])) <= _ABSURD_SCALE
    for index, tensor in enumerate(node.inputs):
        has_floats = tensor.dtype.is_float and tensor.data
        if (is_sane and _step(tensor) > _ABSURD_SCALE) or (
            has_floats and real_values(tensor).min(initial=0) < -HALF_LIMIT
        ):
            return index
    return None


def scores_and_mask(node: Node) -> list[Tensor]:
    return sorted(node.inputs[-2:], key=lambda tensor: -span_of(tensor)[0])


def coarsened(graph: Graph) -> Iterator[Node]:
    """The ops whose finite mask stretches their result's range until Softmax finds it coarse."""
    readers = Neighbours.of(graph).readers
    for node in graph.nodes:
        tensors = (*node.inputs[-2:], *node.outputs)
        if operation_of(node) not in _MASKING or len(tensors) != 3:
            continue
        is_quantized = all(0 < _step(tensor) <= _ABSURD_SCALE for tensor in tensors)
        if is_quantized and readers.get(tensors[2].name) in ("Softmax", "LogSoftmax"):
            scores, step = scores_and_mask(node)[0], _step(tensors[2])
            if step > _COARSE_STEP and step > _COARSENING * _step(scores):
                yield node


def with_fine_scores(graph: Graph, node: Node, judge: Judge, names: Names) -> Graph | None:
    """The graph with the mask, and the sum, clipped just below the scores."""
    (scores, mask), result = scores_and_mask(node), node.outputs[0]
    readers = (n for n in graph.nodes if any(t.name == result.name for t in n.inputs))
    if result.role is Role.OUTPUT or any("Softmax" not in each.type for each in readers):
        return None
    (low, high), revision = span_of(scores), Revision(node, judge, names, dry=False)
    depth = high - low + _MARGIN
    shallow = covering(mask.dtype, -depth, max(0, min(span_of(mask)[1], depth)))
    if mask.role is Role.CONSTANT:
        values = (lambda: real_values(mask)) if has_values(mask) else None
        clipped = revision.constant(mask, "clipped", values, encoding=shallow)
    else:
        clipped = revision.add("Convert", [mask], revision.inner(mask, "clipped", encoding=shallow))
    fine = attrs.evolve(result, encoding=covering(result.dtype, low - _MARGIN, high))
    revision.keep([clipped if tensor is mask else tensor for tensor in node.inputs])
    nodes = (new for old in graph.nodes for new in (revision.nodes if old is node else [old]))
    return attrs.evolve(graph, nodes=tuple(with_tensors(nodes, {result.name: fine})))


def _score_span(node: Node, mask: Tensor) -> tuple[float, float] | None:
    scores = [t for t in node.inputs[-2:] if t is not mask and isinstance(t.encoding, PerTensor)]
    span = span_of(scores[0]) if scores else None
    return span if span and math.isfinite(span[1] - span[0]) else None


def with_finite_mask(graph: Graph, node: Node, judge: Judge, names: Names) -> Graph | None:
    """The graph with a mask that is just low enough. An input's encoding cannot be changed."""
    index = infinite_operand(node)
    assert index is not None
    mask, result, changes = node.inputs[index], node.outputs[0], {}
    if mask.dtype.is_float:
        revision = Revision(node, judge, names, dry=False)
        changes[mask.name] = revision.constant(
            mask,
            "finite",
            lambda: np.where(real_values(mask) < -HALF_LIMIT, FLOAT_MASK, real_values(mask)),
        )
    elif mask.role is Role.CONSTANT and (span := _score_span(node, mask)):
        assert isinstance(mask.encoding, PerTensor)
        low, high = span
        depth = high - low + _MARGIN
        steps = max(1, -mask.encoding.offset - int(np.iinfo(mask.dtype.numpy).min))
        shallow = PerTensor(depth / steps, mask.encoding.offset)
        changes[mask.name] = attrs.evolve(mask, encoding=shallow)
        if isinstance(result.encoding, PerTensor) and result.encoding.scale > _ABSURD_SCALE:
            if result.role is Role.OUTPUT:
                return None
            wide = covering(result.dtype, low - depth, high)
            changes[result.name] = attrs.evolve(result, encoding=wide)
    else:
        return None

    def changed(each: Node) -> Node:
        if each is not node and all(t.name != result.name for t in each.inputs):
            return each
        own = attrs.evolve(changes[mask.name], name=names.fresh(f"{mask.name}.finite"))
        swap = changes | {mask.name: own if each is node else mask}
        inputs, outputs = (
            (*(swap.get(t.name, t) for t in ts),) for ts in (each.inputs, each.outputs)
        )
        return attrs.evolve(each, inputs=inputs, outputs=outputs)

    return attrs.evolve(graph, nodes=tuple(map(changed, graph.nodes)))
