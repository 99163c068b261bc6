"""Finding the least harmful rewrites that get a node past the rules."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import attrs

from npuc.dialects.qnn.builder import Names
from npuc.dialects.qnn.graph import Node, Role
from npuc.dialects.qnn.op_table import spec_of
from npuc.targets.htp.repair import decomposing, folding, images, retyping, splitting
from npuc.targets.htp.repair.revision import NotApplicableError, Revision, Rewrite, has_values
from npuc.targets.htp.rules.facts import Neighbours, has_bad_scale
from npuc.targets.htp.rules.judge import Judge, Objection, likeness

_DEEPEST = 3
_LARGEST_RANK = 5
_COST_OF_A_NODE = 1e-4


@attrs.frozen
class Plan:
    """A rewrite, and the plans for those of its nodes that are still refused, by position."""

    rewrite: Rewrite
    further: tuple[tuple[int, Plan], ...]
    loss: float

    def steps(self) -> Iterator[Rewrite]:
        yield self.rewrite
        for _, plan in self.further:
            yield from plan.steps()

    @property
    def action(self) -> str:
        return ", then ".join(dict.fromkeys(step.action for step in self.steps()))

    @property
    def cost(self) -> str:
        costs = dict.fromkeys(step.cost for step in self.steps() if step.cost != "exact")
        return "; ".join(costs) or "exact"


class Planner:
    """Plans are made on the rules alone, and shared by all nodes that the rules find alike."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self._plans: dict[Hashable, Plan | None] = {}

    def rewrites(self, node: Node, findings: Sequence[Objection]) -> list[Rewrite]:
        """What could be tried, the least harmful first."""
        is_hopeless = any(finding.kind == "malformed" for finding in findings)
        if (
            is_hopeless
            or _will_cancel(node)
            or any(map(has_bad_scale, (*node.inputs, *node.outputs)))
        ):
            return []
        found = list(decomposing.rewrites(node))
        if spec_of(node):
            found += [*folding.rewrites(node), *images.rewrites(node)]
            found += retyping.rewrites(node, self.judge)
        if any(finding.rule and finding.rule.is_about_vtcm for finding in findings):
            found = [*splitting.rewrites(node), *folding.rewrites(node)]
        return sorted(found, key=lambda rewrite: rewrite.loss)

    def plan(
        self, node: Node, neighbours: Neighbours, tried: frozenset[str] = frozenset()
    ) -> Plan | None:
        key = (likeness(node, neighbours), tuple(map(has_values, node.inputs)), tried)
        if key not in self._plans:
            best = None
            for rewrite in self.rewrites(node, self.judge.findings(node, neighbours)):
                if best and best.loss <= rewrite.loss:
                    break
                if f"{node.type} {rewrite.kind}" not in tried:
                    found = self.plan_with(rewrite, node, neighbours, tried)
                    best = found if found and (not best or found.loss < best.loss) else best
            self._plans[key] = best
        return self._plans[key]

    def plans(self, node: Node, neighbours: Neighbours) -> list[Plan]:
        """Every plan, the least harmful first, for a caller that cannot carry out them all."""
        rewrites = self.rewrites(node, self.judge.findings(node, neighbours))
        found = (self.plan_with(rewrite, node, neighbours) for rewrite in rewrites)
        return sorted(filter(None, found), key=lambda plan: plan.loss)

    def spelled_out(self, node: Node, neighbours: Neighbours) -> Plan | None:
        """A plan that does without this op, which is fine alone but not beside another."""
        rewrites = (each for each in decomposing.rewrites(node) if each.kind == "spell")
        return next(filter(None, (self.plan_with(r, node, neighbours) for r in rewrites)), None)

    def plan_with(
        self,
        rewrite: Rewrite,
        node: Node,
        neighbours: Neighbours,
        tried: frozenset[str] = frozenset(),
    ) -> Plan | None:
        revision = Revision(
            node, self.judge, Names(t.name for t in (*node.inputs, *node.outputs)), True
        )
        try:
            rewrite.write(revision)
        except NotApplicableError:
            return None
        if revision.nodes == [node]:
            return None
        near = neighbours.around(revision.nodes)
        further, tried = [], tried | {f"{node.type} {rewrite.kind}"}
        for place, made in enumerate(revision.nodes):
            if self.judge.accepts(made, near) or _will_cancel(made):
                continue
            if len(tried) >= _DEEPEST or not (plan := self.plan(made, near, tried)):
                return None
            further.append((place, plan))
        loss = rewrite.loss + _COST_OF_A_NODE * len(revision.nodes)
        return Plan(rewrite, tuple(further), loss + sum(plan.loss for _, plan in further))

    def carry_out(self, plan: Plan, node: Node, names: Names) -> list[Node]:
        revision = Revision(node, self.judge, names, dry=False)
        plan.rewrite.write(revision)
        further = dict(plan.further)
        return [
            each
            for place, made in enumerate(revision.nodes)
            for each in (
                self.carry_out(further[place], made, names) if place in further else [made]
            )
        ]


def _will_cancel(node: Node) -> bool:
    """A Reshape to or from an inner tensor of too many axes goes away with its neighbour's."""
    oversize = [t for t in (*node.inputs, *node.outputs) if len(t.dims) > _LARGEST_RANK]
    return node.type == "Reshape" and {tensor.role for tensor in oversize} == {Role.INNER}
