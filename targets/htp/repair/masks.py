"""Attention masks whose value is infinite, or as good as.

The backend takes them, and computes nonsense. Floats run in half precision, where the value is
−inf and a fully masked row gives NaN. An encoding that spans it leaves the scores a single code.
"""

from __future__ import annotations

import math

import attrs
import numpy as np

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.builder import Names
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.dialects.qnn.nodes import real_values
from npuc.dialects.qnn.op_table import operation_of
from npuc.targets.htp.repair.revision import Revision, covering, span_of
from npuc.targets.htp.rules.judge import Judge

FLOAT_MASK = -10000.0
_HALF_LIMIT = 65504.0
_ABSURD_SCALE = 1e4
# A score this far below every other has no probability left in 16 bits.
_MARGIN = 20.0


def infinite_operand(node: Node) -> int | None:
    """The place of the node's infinite mask, if it has one."""
    for index, tensor in enumerate(node.inputs):
        encoding = tensor.encoding
        is_huge = isinstance(encoding, PerTensor) and encoding.scale > _ABSURD_SCALE
        may_be = is_huge or (tensor.dtype.is_float and tensor.data)
        is_mask = may_be and operation_of(node) in ("ElementWiseAdd", "ElementWiseSelect")
        if is_mask and (is_huge or real_values(tensor).min(initial=0) < -_HALF_LIMIT):
            return index
    return None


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
            lambda: np.where(real_values(mask) < -_HALF_LIMIT, FLOAT_MASK, real_values(mask)),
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
