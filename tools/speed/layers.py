"""The layers of a QNN graph, a few of which are quicker to estimate than the whole."""

import re
from collections import defaultdict

from npuc.dialects.qnn.graph import Graph, Node, Role
from npuc.dialects.qnn.subgraphs import subgraph

LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def layer_of(node: Node) -> int | None:
    """The number in the node's module path, as in `model.layers.3.mlp`."""
    found = LAYER_NUMBER.search(node.source or "")
    return int(found[0]) if found else None


def layers_of(graph: Graph) -> list[int]:
    return sorted({layer for layer in map(layer_of, graph.nodes) if layer is not None})


def alike_layers(graph: Graph) -> list[list[int]]:
    """All the layers but the last, by how far each is from the end, and grouped by their caches."""
    caches, groups = defaultdict[int | None, set[object]](set), defaultdict(list)
    for node in graph.nodes:
        read = (t for t in node.inputs if t.role is Role.INPUT and t.name.startswith("past_"))
        caches[layer_of(node)] |= {tensor.dims for tensor in read}
    for distance, layer in enumerate(layers_of(graph)[-2::-1], start=1):
        groups[frozenset(caches[layer])].append(distance)
    return list(groups.values())


def last_layers(graph: Graph, count: int, skipped: int = 0) -> Graph:
    """Its last `count` layers and what follows them, or else those before the `skipped` last."""
    chosen = layers_of(graph)[-count - skipped :][:count]
    places = [at for at, node in enumerate(graph.nodes) if layer_of(node) in chosen]
    span = graph.nodes[places[0] : places[-1] + 1 if skipped else None]
    return subgraph(graph, [node for node in span if layer_of(node) in (None, *chosen)])
