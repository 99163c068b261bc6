"""The slots of a mixture of experts in a QNN graph: from each Mux of weights to the slots' sum."""

from collections import defaultdict
from collections.abc import Sequence

from npuc.dialects.qnn.graph import Node

MUX = "ElementWiseMux"
SLOT = ".slot"
"""In the name of a tensor that one expert computes for all rows, even those that chose others."""
WANTED = ".slots"
"""Ends the name of the TopK that lists the experts which any row chose."""


def is_router(node: Node) -> bool:
    return node.type == "TopK" and not node.outputs[0].name.endswith(WANTED)


def within_slots(nodes: Sequence[Node]) -> set[str]:
    """The tensors before that sum. The backend refuses a graph that cuts at one, or shows it."""
    selectors = defaultdict[str, set[str]](set)
    for mux in (node for node in nodes if node.type == MUX):
        selectors[mux.inputs[1].name].add(mux.inputs[0].name)
    sums = set(map(frozenset, selectors.values()))
    chosen_by: dict[str, frozenset[str]] = {}
    for node in nodes if sums else ():
        found = frozenset(name for x in node.inputs for name in chosen_by.get(x.name, ()))
        if node.type == MUX:
            chosen_by[node.outputs[0].name] = frozenset([node.inputs[0].name])
        elif found and found not in sums:
            chosen_by.update((result.name, found) for result in node.outputs)
    return set(chosen_by)
