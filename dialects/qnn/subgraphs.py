"""Parts of a graph as graphs of their own."""

from collections.abc import Iterable, Mapping, Sequence

import attrs

from npuc.dialects.encodings import Blockwise, PerAxis
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor


def with_tensors(nodes: Iterable[Node], changed: Mapping[str, Tensor]) -> list[Node]:
    """The nodes, with the tensors of these names replaced."""

    def swap(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(changed.get(tensor.name, tensor) for tensor in tensors)

    return [attrs.evolve(n, inputs=swap(n.inputs), outputs=swap(n.outputs)) for n in nodes]


def subgraph(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """These nodes alone. What they read from others is an input, and what none reads an output."""
    computed = (Role.INNER, Role.OUTPUT)
    read = {t.name: t for node in nodes for t in node.inputs if t.role in computed}
    written = {tensor.name: tensor for node in nodes for tensor in node.outputs}
    roles = {name: attrs.evolve(read[name], role=Role.INPUT) for name in read.keys() - written}
    roles |= {name: attrs.evolve(written[name], role=Role.OUTPUT) for name in written.keys() - read}
    return Graph.of(graph.name, with_tensors(nodes, roles))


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
    return attrs.evolve(graph, nodes=tuple(with_tensors(graph.nodes, changed)))
