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


def alike_layers(graph: Graph) -> list[list[list[Node]]]:
    """Each layer's nodes, grouped by the shapes of the caches and other inputs that they read."""
    layers, groups = defaultdict[int | None, list[Node]](list), defaultdict(list)
    for node in graph.nodes:
        layers[layer_of(node)].append(node)
    for layer in layers_of(graph):
        read = (tensor for node in layers[layer] for tensor in node.inputs)
        groups[frozenset(t.dims for t in read if t.role is Role.INPUT)].append(layers[layer])
    return list(groups.values())


def last_layers(graph: Graph, count: int) -> Graph:
    """The graph from the start of its last `count` layers on."""
    first = layers_of(graph)[-count]
    start = next(at for at, node in enumerate(graph.nodes) if layer_of(node) == first)
    later = [n for n in graph.nodes[start:] if (layer := layer_of(n)) is None or layer >= first]
    return subgraph(graph, later)
