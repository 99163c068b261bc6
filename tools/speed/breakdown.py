"""Where a graph's estimated cycles and DDR traffic go.

Qualcomm's compiler gives only totals. So each module of one layer is estimated alone, and the
graph's total is shared out in those proportions. Traffic is counted from the tensors' sizes.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from npuc.dialects.encodings import Blockwise, PerAxis
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.dialects.qnn.slots import MUX
from npuc.dialects.qnn.subgraphs import subgraph
from npuc.ir import progress
from npuc.ir.sizes import size_text
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.socs import Soc
from npuc.tools.speed.estimate import BundleCosts, Cost, Estimator, borrowing_note, step_host_time
from npuc.tools.speed.layers import LAYER_NUMBER, layer_of, layers_of

_MOST_PARTS = 24
_MOVES = frozenset({"Reshape", "StridedSlice", "Concat"})


def _part_of(node: Node) -> str:
    """The node's module in any layer, with the modules within one taken together."""
    if not (node.source and (number := LAYER_NUMBER.search(node.source))):
        return node.source or "other"
    child, _, inner = node.source[number.end() + 1 :].partition(".")
    return f"{child}.*" if inner else child or "residual"


def _stored_bytes(tensor: Tensor) -> int:
    encoding = tensor.encoding
    is_narrow = isinstance(encoding, Blockwise) or (
        isinstance(encoding, PerAxis) and encoding.bits == 4
    )
    return tensor.nbytes // 2 if is_narrow else tensor.nbytes


def _traffic(nodes: Iterable[Node], counted: set[str]) -> tuple[int, int]:
    """The bytes of weights, and of inputs and outputs, that no earlier part has `counted`."""
    weights = outside = 0
    for node in nodes:
        if node.type == MUX:
            weights += _stored_bytes(node.inputs[1])
            continue
        for tensor in (*node.inputs, *node.outputs):
            if tensor.name in counted or tensor.role is Role.INNER:
                continue
            counted.add(tensor.name)
            if tensor.role is not Role.CONSTANT:
                outside += tensor.nbytes
            elif node.type == "Gather" and tensor is node.inputs[0]:
                weights += node.outputs[0].nbytes
            else:
                weights += _stored_bytes(tensor)
    return weights, outside


def breakdown(graph: Graph, estimator: Estimator, cost: Cost | None = None) -> dict[str, Any]:
    """The graph's cost, which is estimated unless given, and that of its `parts`."""
    cost = cost or estimator.extrapolated(graph)
    parts: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        parts[_part_of(node)].append(node)
    if len(parts) > _MOST_PARTS:  # its nodes are placed by line, and not by module
        parts = {"all": list(graph.nodes)}
    layers, alone, counted = layers_of(graph), {}, set[str]()
    for name, nodes in parts.items():
        sample = [node for node in nodes if layer_of(node) in (None, *layers[-1:])] or nodes
        is_free = all(node.type in _MOVES for node in sample)
        cycles = 0 if is_free else estimator.whole(subgraph(graph, sample)).cycles
        alone[name] = cycles * len(set(map(layer_of, nodes))) / len(set(map(layer_of, sample)))
    # Within a layer the parts overlap, and each has paid again for starting a graph.
    repeated = {name for name, nodes in parts.items() if layer_of(nodes[0]) is not None}
    once = sum(cycles for name, cycles in alone.items() if name not in repeated)
    if not repeated or once >= cost.cycles:
        repeated, once = set(parts), 0
    shrink = (cost.cycles - once) / (sum(alone[name] for name in repeated) or 1)
    rows = []
    for name, nodes in parts.items():
        cycles = alone[name] * (shrink if name in repeated else 1)
        weights, outside = _traffic(nodes, counted)
        figures = {"cycles": round(cycles), "weight_bytes": weights}
        rows.append({"part": name, "nodes": len(nodes), **figures, "io_bytes": outside})
    return {"graph": graph.name, **cost.to_json(), "parts": rows}


def bundle_breakdown(bundle: Bundle, soc: Soc | str | None = None) -> dict[str, Any]:
    """The breakdown of each NPU graph in a bundle, for its own SoC or for `soc`."""
    names = [name for name, entry in bundle.manifest.graphs.items() if entry.target == "npu"]
    with Estimator(soc or str(bundle.manifest.soc)) as estimator, progress.stage("estimate"):
        costs = BundleCosts(bundle, estimator)
        graphs = [breakdown(costs.graph(n), estimator, costs(n)) for n in progress.track(names)]
    steps = (step for step in bundle.manifest.steps if step.target == "npu")
    return {
        "soc": estimator.soc.name,
        "note": borrowing_note(estimator.target),
        "graphs": graphs,
        "host_microseconds": {
            step.name: round(step_host_time(bundle.manifest, step)) for step in steps
        },
    }


def breakdown_lines(report: dict[str, Any]) -> list[str]:
    note = f" ({report['note']})" if report["note"] else ""
    lines = [f"Qualcomm's estimates for {report['soc']}, not measurements{note}"]
    for graph in report["graphs"]:
        lines += [
            "",
            f"{graph['graph']}: {graph['cycles']:,} cycles, {graph['microseconds'] / 1000:.3g} ms, "
            f"{size_text(graph['ddr_bytes'])} of DDR traffic",
            f"  {'part':<28}{'nodes':>7}{'cycles':>8}{'weights':>11}{'in and out':>12}",
        ]
        for part in sorted(graph["parts"], key=lambda part: -part["cycles"]):
            share = part["cycles"] / max(graph["cycles"], 1)
            sizes = f"{size_text(part['weight_bytes']):>11}{size_text(part['io_bytes']):>12}"
            lines.append(f"  {part['part']:<28}{part['nodes']:>7}{share:>8.0%}{sizes}")
    if host := report.get("host_microseconds"):
        lines += ["", "The host adds to each step, by our estimate:"]
        lines += [f"  {name:<28}{time / 1000:>7.2f} ms" for name, time in host.items()]
    return lines
