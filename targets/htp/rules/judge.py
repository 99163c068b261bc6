"""Applying the table to nodes and graphs."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Literal, get_args

import attrs

from npuc.dialects.qnn.graph import STOCK_PACKAGE, DataType, Graph, Node, Role
from npuc.dialects.qnn.op_table import operation_of, spec_of
from npuc.dialects.qnn.shapes import malformation
from npuc.targets.htp.records import Stage, Verdict
from npuc.targets.htp.rules import facts
from npuc.targets.htp.rules.facts import Facts, Neighbours
from npuc.targets.htp.rules.table import Rule, Signature, Table, all_hold, shipped_table
from npuc.targets.socs import Soc

STAGES: tuple[Stage, ...] = get_args(Stage)
_ALONE = Neighbours()
_STAGE_OF: dict[str, Stage] = {
    "malformed": "validate",
    "types": "validate",
    "no op": "validate",
    "scale": "finalize",
}
# Exporters write these, and QNN has never had them.
_NO_SUCH_OPS = ("SiLU",)


@attrs.frozen
class Objection:
    """Why the backend would refuse a node, or that nobody knows (`unchecked`)."""

    node: Node
    kind: Literal["malformed", "types", "rule", "scale", "no op", "mask", "coarse", "unchecked"]
    rule: Rule | None = None
    detail: str = ""

    @property
    def stage(self) -> Stage | None:
        return self.rule.stage if self.rule else _STAGE_OF.get(self.kind)

    @property
    def is_guess(self) -> bool:
        """A guess is worth avoiding where that can be done, but refuses nothing."""
        return self.rule is not None and self.rule.is_guess

    @property
    def is_refusal(self) -> bool:
        return self.stage is not None and not self.is_guess


def likeness(node: Node, neighbours: Neighbours) -> Hashable:
    """Equal for nodes that the rules cannot tell apart, so that one layer answers for all."""
    first = node.outputs[0].encoding if node.outputs else None
    parts: list[Hashable] = [node.type, node.package, *node.params.items(), len(node.inputs)]
    for near, tensors in ((neighbours.makers, node.inputs), (neighbours.readers, node.outputs)):
        for tensor in tensors:
            parts += tensor.role, tensor.dtype, tensor.dims, near.get(tensor.name)
            parts.append(facts.encoding_class(tensor, first))
    return tuple(parts)


class Judge:
    """The rules for one SoC."""

    def __init__(self, soc: Soc, table: Table | None = None) -> None:
        self.soc, self.table = soc, table or shipped_table()
        self.signatures = functools.cache(self._signatures)
        self.rules_for = functools.cache(self._rules_here)
        self._fine: set[Hashable] = set()

    def _signatures(self, variant: str) -> frozenset[Signature]:
        entry = self.table.entries.get(variant)
        return entry.signatures(facts.soc_facts(self.soc)) if entry else frozenset()

    def _rules_here(self, operation: str) -> list[Rule]:
        entry, here = self.table.entries.get(operation), facts.soc_facts(self.soc)
        return [
            rule
            for rule in (entry.rules if entry else ())
            if all(c.holds(here) for c in rule.conditions if c.fact in here)
        ]

    def broken_rules(self, operation: str, known: Facts) -> list[Rule]:
        return [rule for rule in self.rules_for(operation) if all_hold(rule.conditions, known)]

    def findings(self, node: Node, neighbours: Neighbours = _ALONE) -> list[Objection]:
        """All that is wrong with the node at the first stage that would refuse it.

        Guesses are given only if nothing else is wrong.
        """
        if (key := likeness(node, neighbours)) in self._fine:
            return []
        if not (found := self._findings(node, neighbours)):
            self._fine.add(key)
        return found

    def _findings(self, node: Node, neighbours: Neighbours) -> list[Objection]:
        if node.type in _NO_SUCH_OPS and node.package == STOCK_PACKAGE:
            return [Objection(node, "no op")]
        if spec_of(node) is None:
            return [Objection(node, "unchecked", detail=f"npuc has no rule for {node.type}")]
        if problem := malformation(node):
            return [Objection(node, "malformed", detail=problem)]
        if any(tensor.dtype is DataType.BF16 for tensor in (*node.inputs, *node.outputs)):
            return [Objection(node, "unchecked", detail="npuc has no rules for bfloat16")]
        if facts.signature(node) not in self.signatures(facts.variant_of(node)):
            return [Objection(node, "types")]
        for tensor in (*node.inputs, *node.outputs):
            if tensor.dtype.is_quantized and not tensor.encoding and tensor.role is not Role.ABSENT:
                detail = f"npuc cannot read the encoding of '{tensor.name}'"
                return [Objection(node, "unchecked", detail=detail)]
        known = facts.facts_on(self.soc, node, facts.node_facts(node, neighbours))
        broken = self.broken_rules(operation_of(node), known)
        sure = [rule for rule in broken if not rule.is_guess]
        if not sure and any(map(facts.has_bad_scale, (*node.inputs, *node.outputs))):
            return [Objection(node, "scale")]
        broken = sure or broken
        first = min((rule.stage for rule in broken), key=STAGES.index, default=None)
        return [Objection(node, "rule", rule) for rule in broken if rule.stage == first]

    def accepts(self, node: Node, neighbours: Neighbours = _ALONE) -> bool:
        """Whether the node is known to be fine."""
        return not self.findings(node, neighbours)

    def examine(self, graph: Graph) -> Iterator[Objection]:
        neighbours = Neighbours.of(graph)
        for node in graph.nodes:
            yield from self.findings(node, neighbours)

    def verdict(self, graph: Graph) -> Verdict:
        """What the backend is expected to answer, if it accepts the unchecked ops."""
        return verdict_from(self.examine(graph))


def verdict_from(findings: Iterable[Objection]) -> Verdict:
    refusals = (finding for finding in findings if finding.stage)
    first = min(refusals, key=lambda finding: finding.stage == "finalize", default=None)
    return Verdict(first.stage, first.node.name) if first else Verdict()
