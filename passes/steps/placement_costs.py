"""The placement that costs least, counting every tensor that crosses between CPU and NPU.

The rates are rough estimates for a recent phone, and were not measured on one. They decide only
where small ops go, and what matters for that is that a crossing dwarfs such an op.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import networkx as nx
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.ir.graphs import users
from npuc.ir.tensors import size_in_bytes
from npuc.targets.costs import costs_of

# All costs are in nanoseconds.
_CROSSING = 100_000  # ending one graph and starting another
_CROSSING_BYTES_A_NANOSECOND = 10


def _bytes(value: SSAValue) -> int:
    return abs(size_in_bytes(value))  # an open size counts as one row


def op_cost(op: Operation, target: str) -> int:
    if isinstance(op, llm.ReshapeOp):
        return 0
    rate = costs_of(target).TENSOR_RATE / 1000
    return math.ceil(sum(map(_bytes, (*op.operands, *op.results))) / rate)


def crossing_cost(value: SSAValue) -> int:
    return _CROSSING + _bytes(value) // _CROSSING_BYTES_A_NANOSECOND


def crossings(targets: Mapping[Operation, str]) -> list[SSAValue]:
    """The tensors that are written on one target and read on the other."""
    return [
        result
        for op, target in targets.items()
        for result in op.results
        if any(targets.get(user, target) != target for user in users(result))
    ]


def total_cost(targets: Mapping[Operation, str]) -> int:
    own = sum(op_cost(op, target) for op, target in targets.items())
    return own + sum(map(crossing_cost, crossings(targets)))


def cheapest_targets(
    ops: Sequence[Operation], fixed: Mapping[Operation, str]
) -> dict[Operation, str]:
    """The exact minimum of `total_cost`, as a minimum cut between the NPU's side and the CPU's."""
    network: nx.DiGraph[object] = nx.DiGraph()
    network.add_nodes_from(("npu", "cpu"))
    node: dict[Operation, object] = {op: fixed.get(op, op) for op in ops}
    for op in ops:
        if op not in fixed:
            # Cutting an op from one side puts it on the other, at that one's cost.
            network.add_edge("npu", op, capacity=op_cost(op, "cpu"))
            network.add_edge(op, "cpu", capacity=op_cost(op, "npu"))
        for result in op.results:
            # A tensor is paid for once if those that touch it are parted, however many they are.
            entry, exit = (result, "entry"), (result, "exit")
            network.add_edge(entry, exit, capacity=crossing_cost(result))
            for other in (op, *filter(node.__contains__, users(result))):
                network.add_edges_from([(node[other], entry), (exit, node[other])])
    _, (_, on_cpu) = nx.minimum_cut(network, "npu", "cpu")
    return {op: "cpu" if node[op] in on_cpu else "npu" for op in ops}
