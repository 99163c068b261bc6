"""Parts of a QNN graph as graphs of their own, which are quicker to estimate than the whole."""

import re
from collections.abc import Iterable

import attrs

from npuc.dialects.encodings import Blockwise, PerAxis
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor

LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def layer_of(node: Node) -> int | None:
    """The number in the node's module path, as in `model.layers.3.mlp`."""
    found = LAYER_NUMBER.search(node.source or "")
    return int(found[0]) if found else None


def layers_of(graph: Graph) -> list[int]:
    return sorted({layer for layer in map(layer_of, graph.nodes) if layer is not None})


def _with_tensors(graph: Graph, nodes: Iterable[Node], changed: dict[str, Tensor]) -> Graph:
    def swap(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(changed.get(tensor.name, tensor) for tensor in tensors)

    nodes = tuple(attrs.evolve(n, inputs=swap(n.inputs), outputs=swap(n.outputs)) for n in nodes)
    used = Graph(graph.name, (), (), nodes).tensors().values()
    inputs, outputs = (tuple(t for t in used if t.role is r) for r in (Role.INPUT, Role.OUTPUT))
    return Graph(graph.name, inputs, outputs, nodes)


def subgraph(graph: Graph, nodes: list[Node]) -> Graph:
    """These nodes alone. What they read from others is an input, and what none reads an output."""
    read = {t.name: t for node in nodes for t in node.inputs if t.role is not Role.CONSTANT}
    written = {tensor.name: tensor for node in nodes for tensor in node.outputs}
    roles = {name: attrs.evolve(read[name], role=Role.INPUT) for name in read.keys() - written}
    roles |= {name: attrs.evolve(written[name], role=Role.OUTPUT) for name in written.keys() - read}
    return _with_tensors(graph, nodes, roles)


def last_layers(graph: Graph, count: int) -> Graph:
    """The graph from the start of its last `count` layers on."""
    first = layers_of(graph)[-count]
    start = next(at for at, node in enumerate(graph.nodes) if layer_of(node) == first)
    later = [n for n in graph.nodes[start:] if (layer := layer_of(n)) is None or layer >= first]
    return subgraph(graph, later)


def without_weights(graph: Graph) -> Graph:
    """The graph with only the constants that are written out. The backend fills in the others."""

    def emptied(tensor: Tensor) -> Tensor:
        encoding = tensor.encoding
        if isinstance(encoding, PerAxis):
            encoding = attrs.evolve(encoding, scales=None)
        elif isinstance(encoding, Blockwise):
            encoding = attrs.evolve(encoding, scales=None, multipliers=None)
        return attrs.evolve(tensor, encoding=encoding, data=None)

    tensors = graph.tensors()
    changed = {n: emptied(t) for n, t in tensors.items() if t.data and t.data.function != "values"}
    return attrs.evolve(_with_tensors(graph, graph.nodes, changed), inputs=graph.inputs)
