"""Residual streams: the tensors that sums and plain norms join, and that share their channels."""

import networkx as nx
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects.interfaces.linearity import PassesRotation
from npuc.dialects.interfaces.structure import Normalization


def rotated_with(op: object) -> list[SSAValue]:
    """The operands that must be rotated if the op's result is."""
    if not isinstance(op, PassesRotation):
        return []
    return [op.operands[index] for index in op.rotated_operands()]


def is_sum(op: object) -> bool:
    return len(rotated_with(op)) > 1


def streams_of(function: FuncOp) -> list[list[SSAValue]]:
    """Each set of tensors that must all be rotated if one is, in the order of their making.

    Only those that a norm reads count as residual streams.
    """
    links: nx.Graph[SSAValue] = nx.Graph()
    block = function.body.block
    for op in block.ops:
        links.add_edges_from((operand, op.results[0]) for operand in rotated_with(op))
    values: list[SSAValue] = [*block.args, *(result for op in block.ops for result in op.results)]
    streams = ([x for x in values if x in joined] for joined in nx.connected_components(links))
    return [stream for stream in streams if first_norm(stream)]


def first_norm(stream: list[SSAValue]) -> Operation | None:
    readers = (use.operation for value in stream for use in value.uses if use.index == 0)
    return next((op for op in readers if isinstance(op, Normalization)), None)
