"""Shrinking a graph that fails in finalize, which names no op, to the few ops that matter."""

import re
from collections.abc import Callable

from npuc.dialects.qnn.graph import Graph, Node
from npuc.dialects.qnn.subgraphs import subgraph
from npuc.targets.htp import vendor_log
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.records import Verdict
from npuc.targets.htp.rules.facts import PRODUCTS


def culprit(graph: Graph) -> Node:
    """Of ops that fail only together, the one to name: a product, or else the last."""
    return max(reversed(graph.nodes), key=lambda node: node.type in PRODUCTS)


def shrink(graph: Graph, fails: Callable[[Graph], bool]) -> Graph:
    """A subgraph that `fails`, and that no longer does once any one node is taken out."""
    nodes = list(graph.nodes)
    step = len(nodes)
    while True:
        step, start, count = (step + 1) // 2, 0, len(nodes)
        while start < len(nodes):
            # From the end first: what remains then keeps its real operands.
            stop = len(nodes) - start
            rest = nodes[: max(0, stop - step)] + nodes[stop:]
            if rest and fails(subgraph(graph, rest)):
                nodes = rest
            else:
                start += step
        if step == 1 and len(nodes) == count:
            return subgraph(graph, nodes)


def _symptom(verdict: Verdict) -> tuple[object, ...]:
    reason = "".join(vendor_log.reasons(verdict.log)[:1])
    return verdict.stage, verdict.crashed, re.sub(r"0x\w+|\d+", "", reason)


def reduce_failure(backend: Backend, graph: Graph, verdict: Verdict) -> Graph:
    """The smallest part of `graph` that the backend refuses in the same way."""
    return shrink(graph, lambda part: _symptom(backend.check(part)) == _symptom(verdict))
