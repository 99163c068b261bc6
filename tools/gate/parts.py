"""Cutting a bundle's graphs into parts small enough for the emulator, and choosing among them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import Graph, Node, Role
from npuc.dialects.qnn.slots import within_slots
from npuc.dialects.qnn.subgraphs import subgraph, with_tensors
from npuc.tools.speed.layers import LAYER_NUMBER, layer_of

GIVEN = ".given"
"""Ends the name of a part's input that takes the twin's codes for one of its outputs."""
_PRODUCTS = ("Conv2d", "FullyConnected", "MatMul")
_ROWS_AT_ONCE = 32  # the emulator takes as long over one row
# Measured on one core. Only their proportions matter.
_SECONDS_A_PRODUCT = 4e-9
_SECONDS_A_NODE = 4e-3
_VENDOR_SECONDS_A_WEIGHT, _OUR_SECONDS_A_WEIGHT = 2e-8, 5e-8
_SHARE_OF_THE_COMPILE = 0.2
_SMALL_SHARE = 0.1
_STEM = "what comes before the layers"


@attrs.frozen(eq=False)
class Part:
    """The embedding, a layer or the LM head of one graph."""

    title: str
    graph: Graph
    """It keeps the name of the whole graph, and the very nodes that the twin runs are `nodes`."""
    nodes: tuple[Node, ...]
    modules: frozenset[str]
    """The source modules of its nodes, less their layer's number."""

    @property
    def likeness(self) -> object:
        """Parts that share this differ only in their weights and their scales."""
        working = (node for node in self.graph.nodes if node.type not in semantics.MOVING_OP_TYPES)
        return frozenset(Counter(map(_kind_of, working)).items())

    @property
    def weights(self) -> int:
        return sum(t.size for t in self.graph.tensors().values() if t.role is Role.CONSTANT)

    @property
    def seconds_to_build(self) -> float:
        return self.weights * _VENDOR_SECONDS_A_WEIGHT + len(self.nodes) * _SECONDS_A_NODE

    @property
    def seconds_to_run(self) -> float:
        def products(node: Node) -> int:
            *leading, outputs = node.outputs[0].dims
            rows = -(-math.prod(leading) // _ROWS_AT_ONCE) * _ROWS_AT_ONCE
            return rows * outputs * node.inputs[0].dims[-1]

        return _SECONDS_A_PRODUCT * sum(products(n) for n in self.nodes if n.type in _PRODUCTS)

    @property
    def seconds(self) -> float:
        return self.seconds_to_build + self.seconds_to_run


def _kind_of(node: Node) -> object:
    return node.type, *((tensor.dims, tensor.dtype) for tensor in (*node.inputs, *node.outputs))


def parts_of(graph: Graph, generates: bool = True) -> Iterator[Part]:
    shared, groups = _shared_nodes(graph), defaultdict[str, list[Node]](list)
    for node in graph.nodes:
        if node.outputs[0].name not in shared:
            groups[_title(node, groups, generates)].append(node)
    for title, own in groups.items():
        wanted = {node.name for node in own}
        waiting = [tensor.name for node in own for tensor in node.inputs]
        while waiting:
            if (maker := shared.get(waiting.pop())) and maker.name not in wanted:
                wanted.add(maker.name)
                waiting += [tensor.name for tensor in maker.inputs]
        nodes = tuple(node for node in graph.nodes if node.name in wanted)
        modules = frozenset(LAYER_NUMBER.sub("", node.source or "") for node in own)
        if any(node.type not in semantics.MOVING_OP_TYPES or node.type == "Gather" for node in own):
            yield Part(title, _with_choices_given(subgraph(graph, nodes)), nodes, modules)


def _with_choices_given(graph: Graph) -> Graph:
    """Each TopK reads the twin's scores, and the part's own scores become one more output.

    A code's difference can then break no near tie, and both the scores and the choice are checked.
    """
    scores = {node.inputs[0] for node in graph.nodes if node.type == "TopK"}
    shown = {x.name: attrs.evolve(x, role=Role.OUTPUT) for x in scores if x.role is Role.INNER}

    def given(node: Node) -> Node:
        if node.type != "TopK" or (x := node.inputs[0]).name not in shown:
            return node
        return attrs.evolve(node, inputs=(attrs.evolve(x, name=x.name + GIVEN, role=Role.INPUT),))

    return Graph.of(graph.name, with_tensors(map(given, graph.nodes), shown)) if shown else graph


def _title(node: Node, so_far: dict[str, list[Node]], generates: bool) -> str:
    if (layer := layer_of(node)) is not None:
        return f"layer {layer}"
    if not generates and so_far.keys() <= {_STEM} and (so_far or node.type == "Conv2d"):
        return _STEM
    is_early = not so_far or [*so_far] == ["the embedding"]
    has_lookup = any(each.type == "Gather" for each in (node, *so_far.get("the embedding", ())))
    if is_early and has_lookup:
        return "the embedding"
    return "the LM head" if generates else "what follows the layers"


def _shared_nodes(graph: Graph) -> dict[str, Node]:
    """By their results, the nodes that only prepare inputs, such as the mask for every layer.

    Each part takes its own copy, so that the vendor's compiler fuses what it would in the whole.
    """
    shared: dict[str, Node] = {}
    for node in graph.nodes:
        reads_inputs = all(
            t.role in (Role.INPUT, Role.CONSTANT) or t.name in shared for t in node.inputs
        )
        is_light = all(
            t.size <= node.outputs[0].size for t in node.inputs if t.role is Role.CONSTANT
        )
        is_inner = all(tensor.role is Role.INNER for tensor in node.outputs)
        if reads_inputs and is_light and is_inner and node.type not in (*_PRODUCTS, "Gather"):
            shared.update(dict.fromkeys((tensor.name for tensor in node.outputs), node))
    return shared


def sample(parts: Sequence[Part]) -> list[Part]:
    """A part of each kind, then the same in other graphs for as long as the time allows."""
    alike = _grouped(parts, lambda part: part.likeness)
    kinds = _grouped((group[0] for group in alike), lambda part: (part.title, part.modules))
    chosen = {min(kind, key=lambda part: part.seconds) for kind in kinds}
    # Lookups take no time to run, and are known to go wrong only in graphs of many rows.
    chosen |= {part for kind in kinds for part in kind if not part.seconds_to_run}
    weights = {(part.title, part.modules): part.weights for part in parts}
    whole = sum(p.seconds_to_build for p in parts) + sum(weights.values()) * _OUR_SECONDS_A_WEIGHT
    left = _SHARE_OF_THE_COMPILE * whole - sum(part.seconds for part in chosen)
    for first, *_ in sorted(alike, key=lambda group: group[0].seconds / len(group)):
        if first not in chosen and first.seconds <= left:
            chosen.add(first)
            left -= first.seconds
    taken = [part for part in parts if part in chosen]
    return [*taken, *_additions(taken, (first for first, *_ in alike if first not in chosen))]


def _additions(taken: Sequence[Part], others: Iterable[Part]) -> Iterator[Part]:
    """Of each other part, the few products that it alone has, such as a repair's, with what
    lies between them."""
    seen = {_kind_of(node) for part in taken for node in part.nodes}
    for other in others:
        slots = within_slots(other.nodes)
        apart = (n for n in other.nodes if not any(t.name in slots for t in n.inputs + n.outputs))
        nodes = tuple(node for node in apart if _kind_of(node) not in seen and node.type != "TopK")
        if any(node.type == "Conv2d" for node in nodes):
            title = f"what is new in {other.title}"
            part = Part(title, subgraph(other.graph, nodes), nodes, other.modules)
            if part.seconds <= _SMALL_SHARE * other.seconds:
                seen.update(map(_kind_of, nodes))
                yield part


def _grouped(parts: Iterable[Part], key: Callable[[Part], object]) -> list[list[Part]]:
    groups = defaultdict[object, list[Part]](list)
    for part in parts:
        groups[key(part)].append(part)
    return list(groups.values())
