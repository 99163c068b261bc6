"""Repairing a whole graph, with its inputs and outputs left as they are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from npuc.dialects.qnn.builder import Names
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.targets.htp.repair import masks
from npuc.targets.htp.repair.search import Plan, Planner
from npuc.targets.htp.rules import facts
from npuc.targets.htp.rules.facts import Neighbours
from npuc.targets.htp.rules.judge import Judge, Objection

_MOST_ROUNDS = 3


@attrs.frozen
class Repair:
    """What was done about a node, and what it may cost in accuracy."""

    action: str
    cost: str

    def after(self, earlier: Repair | None) -> Repair:
        if earlier is None or self.action in earlier.action:
            return earlier or self
        costs = dict.fromkeys(cost for cost in (earlier.cost, self.cost) if cost != "exact")
        return Repair(f"{earlier.action}, then {self.action}", "; ".join(costs) or "exact")


@attrs.frozen
class Repaired:
    """`found` is what was wrong at first, and `left` what still is. `repairs` are by node name."""

    graph: Graph
    found: Sequence[Objection]
    repairs: Mapping[str, Repair]
    left: Sequence[Objection]


_MASK_REPAIRS = {
    "mask": (masks.with_finite_mask, "replace the mask's value with a finite one"),
    "coarse": (masks.with_fine_scores, "clip the mask just below the scores"),
}
_FOLDED_AWAY = Repair("fold it into the ops around it", "exact")


def examine(graph: Graph, judge: Judge) -> list[Objection]:
    """The rules' findings, and the masks that the backend takes but cannot compute with."""
    infinite = (node for node in graph.nodes if masks.infinite_operand(node) is not None)
    coarse = (Objection(node, "coarse") for node in masks.coarsened(graph))
    return [*(Objection(node, "mask") for node in infinite), *coarse, *judge.examine(graph)]


def names_in(graph: Graph) -> Names:
    return Names([*graph.tensors(), *(node.name for node in graph.nodes)])


def repair(graph: Graph, planner: Planner) -> Repaired:
    """A repair changes its neighbours' lot, so the rules are asked again after each round."""
    judge = planner.judge
    found = left = examine(graph, judge)
    repairs: dict[str, Repair] = {}
    if all(finding.kind == "unchecked" for finding in found):
        return Repaired(graph, found, repairs, left)
    names = names_in(graph)
    for finding in (finding for finding in found if finding.kind in _MASK_REPAIRS):
        node = next(node for node in graph.nodes if node.name == finding.node.name)
        mend, action = _MASK_REPAIRS[finding.kind]
        if mended := mend(graph, node, judge, names):
            graph, repairs[node.name] = (
                mended,
                Repair(action, "exact, unless a whole row is masked"),
            )
    left = examine(graph, judge) if repairs else found
    for _ in range(_MOST_ROUNDS):
        neighbours = Neighbours.of(graph)
        if not (refusals := [finding for finding in left if finding.stage]):
            break
        makers = {tensor.name: node for node in graph.nodes for tensor in node.outputs}
        plans: dict[str, Plan] = {}
        for finding in refusals:
            node = _blamed_maker(finding, makers) or finding.node
            plan = node is not finding.node and planner.spelled_out(node, neighbours)
            node = node if plan else finding.node
            if plan := plan or planner.plan(node, neighbours):
                plans[node.name] = plan
                action = plan.action.replace(
                    " it ", " it " if node is finding.node else f" the {node.type} "
                )
                earlier = repairs.get(finding.node.name)
                repairs[finding.node.name] = Repair(action, plan.cost).after(earlier)
        graph = apply_plans(graph, plans, planner, names)
        left = examine(graph, judge)
        if not plans:
            break
    stuck = {finding.node.name for finding in left}
    repairs = {f.node.name: _FOLDED_AWAY for f in found} | repairs
    return Repaired(graph, found, {n: r for n, r in repairs.items() if n not in stuck}, left)


def _blamed_maker(finding: Objection, makers: Mapping[str, Node]) -> Node | None:
    """The op before this one, if the rule is about the two together."""
    for condition in finding.rule.conditions if finding.rule else ():
        slot, _, name = condition.fact.partition(".")
        if name == "maker" and condition.relation == "=":
            maker = makers.get(facts.slots(finding.node)[slot].name)
            while maker and maker.type == "Reshape":
                maker = makers.get(maker.inputs[0].name)
            return maker
    return None


def apply_plans(graph: Graph, plans: Mapping[str, Plan], planner: Planner, names: Names) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += planner.carry_out(plans[node.name], node, names) if node.name in plans else [node]
    original = {node.name for node in graph.nodes}
    unread = {t.name for n in graph.nodes for t in n.outputs} - _read_by(graph.nodes)
    tidied = _without_dead(_merged(nodes, original, planner.judge), unread)
    return attrs.evolve(graph, nodes=tuple(tidied))


def _read_by(nodes: Iterable[Node]) -> set[str]:
    return {tensor.name for node in nodes for tensor in node.inputs}


def _skips(node: Node, maker: Node, is_new: bool, judge: Judge) -> Node | None:
    """The node reading what its maker read, if two Reshapes or two Converts can be one."""
    if node.type != maker.type or len(node.inputs) > 1:
        return None
    source, middle = maker.inputs[0], node.inputs[0]
    direct = attrs.evolve(node, inputs=(source,))
    if node.type == "Reshape":
        is_plain = (source.dtype, source.encoding) == (middle.dtype, middle.encoding)
        is_copy = source.role is Role.INPUT and node.outputs[0].role is Role.OUTPUT
        is_needed = not judge.accepts(node) or not judge.accepts(maker)
        return direct if is_plain and (is_needed or (is_new and not is_copy)) else None
    is_wide = source.dtype.is_quantized and middle.dtype.bits >= source.dtype.bits
    is_possible = node.type == "Convert" and facts.signature(direct) in judge.signatures("Convert")
    return direct if is_new and is_wide and is_possible and judge.accepts(direct) else None


def _merged(nodes: Sequence[Node], original: Collection[str], judge: Judge) -> list[Node]:
    """Repairs of neighbouring nodes undo and repeat each other's conversions: do each once."""
    makers: dict[str, Node] = {}
    first_like: dict[object, Tensor] = {}
    same: dict[str, Tensor] = {}
    kept = []
    for node in nodes:
        if any(tensor.name in same for tensor in node.inputs):
            node = attrs.evolve(node, inputs=tuple(same.get(t.name, t) for t in node.inputs))
        is_new = node.name not in original
        if node.type in ("Reshape", "Convert") and (maker := makers.get(node.inputs[0].name)):
            node = _skips(node, maker, is_new or maker.name not in original, judge) or node
        if is_new and not node.params and node.outputs[0].role is Role.INNER:
            result = node.outputs[0]
            key = (node.type, *(t.name for t in node.inputs), attrs.evolve(result, name=""))
            if first_like.setdefault(key, result) is not result:
                same[result.name] = first_like[key]
                continue
        makers.update((tensor.name, node) for tensor in node.outputs)
        kept.append(node)
    return kept


def _without_dead(nodes: Sequence[Node], unread: set[str]) -> list[Node]:
    """Drop the nodes that a repair left without a reader. Those that never had one stay."""
    needed, alive = set(unread), []
    for node in reversed(nodes):
        if not node.outputs or any(t.role is Role.OUTPUT or t.name in needed for t in node.outputs):
            needed.update(tensor.name for tensor in node.inputs)
            alive.append(node)
    return alive[::-1]
