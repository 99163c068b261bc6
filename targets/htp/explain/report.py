"""Findings as diagnostics, with repeats across heads, layers and graphs folded into one."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence

import attrs

from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.dialects.qnn.op_table import operation_of, spec_of
from npuc.ir.diagnostics import Diagnostic, Excerpt, Severity
from npuc.targets.htp.explain import wording
from npuc.targets.htp.explain.causes import Cause, cause_of, unchecked
from npuc.targets.htp.repair.graphs import Repair
from npuc.targets.htp.rules.facts import Neighbours
from npuc.targets.htp.rules.judge import Judge, Objection, likeness
from npuc.targets.socs import SOCS, Soc

_LAYER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_LONGEST_NAME = 32
_MOST_OPERANDS = 4
FIX = "`npuc explain --fix -o OUT`, or the pass `legalize`,"
_ON_CPU = "run it on the CPU: `npuc compile` moves it there unless --strict is given"
_BY_HAND = {
    "H011": "quantize the model, or choose a SoC with a float unit",
    "H030": "give the graph's inputs and outputs five axes at most",
    "H040": "shorten the tensor's last axis, or choose a SoC with more VTCM",
}


@functools.cache
def judge_for(soc: Soc) -> Judge:
    return Judge(soc)


@attrs.define
class Problem:
    """Nodes that are refused for one cause, and what would be done about the first."""

    cause: Cause
    finding: Objection
    neighbours: Neighbours
    repair: Repair | None
    nodes: list[Node] = attrs.Factory(list)
    vendor_notes: tuple[str, ...] = ()
    is_confirmed: bool = False
    """Whether the backend has refused it too, which makes a refusal of a guess."""
    is_blocked: bool = False
    """Whether another error has no repair, so that `--fix` would write nothing."""

    @property
    def is_refusal(self) -> bool:
        return self.finding.is_refusal or self.is_confirmed

    @property
    def is_unchecked(self) -> bool:
        return self.finding.kind == "unchecked" or (self.finding.is_guess and not self.is_refusal)

    def working_socs(self) -> list[Soc]:
        node = self.finding.node
        return [soc for soc in SOCS if judge_for(soc).accepts(node, self.neighbours)]

    def diagnostic(self, severity: Severity | None = None, is_compile: bool = False) -> Diagnostic:
        """With `is_compile`, the graph is npuc's own, so compile's flags are remedies too."""
        cause, node = self.cause, self.finding.node
        if self.finding.is_guess and not self.is_refusal and not (is_compile and self.repair):
            cause = unchecked(node, cause)
        notes = list(cause.notes)
        if self.is_refusal and self.finding.kind != "malformed":
            notes.append(wording.where_it_works(self.working_socs()))
        remedies = [*self._flags(), *cause.help] if is_compile else [*cause.help]
        if self.repair and self.is_blocked:
            notes.append(later(self.repair))
        elif self.repair:
            who = "`npuc compile` will" if is_compile else f"{FIX} can"
            remedies.append(f"{who} {self.repair.action} ({self.repair.cost})")
        elif self.is_refusal:
            notes.append("npuc has no repair for it")
            remedies += filter(None, [_BY_HAND.get(cause.code), _ON_CPU * is_compile])
        return Diagnostic(
            cause.headline,
            severity or ("error" if self.is_refusal else "warning"),
            cause.code,
            place_of(self.nodes),
            node.name,
            excerpt_of(node, cause.tensor),
            (*notes, *self.vendor_notes),
            tuple(remedies),
        )

    def repaired(self) -> Diagnostic:
        """What a repair that has been made reports. One that costs accuracy is a warning."""
        assert self.repair
        is_exact = self.repair.cost == "exact"
        return Diagnostic(
            f"repaired: {self.cause.headline}",
            "remark" if is_exact else "warning",
            self.cause.code,
            place_of(self.nodes),
            self.finding.node.name,
            notes=(f"the repair: {self.repair.action}", f"its cost: {self.repair.cost}"),
        )

    def _flags(self) -> list[str]:
        tensor, node = self.cause.tensor, self.finding.node
        is_cache = node.type == "MatMul" and tensor and tensor.role is not Role.CONSTANT
        if self.cause.code == "H012" and is_cache:
            return ["keep the cache in 8 bits: --kv-bits 8"]
        return []


def later(repair: Repair) -> str:
    return f"once the other errors are mended, npuc can {repair.action} ({repair.cost})"


def place_of(nodes: Sequence[Node]) -> str:
    """Such as `model.layers.0.self_attn (scores), and 29 more layers`."""
    first = nodes[0]
    name = first.name.removeprefix(f"{first.source}.")
    place = f"{first.source} ({name})" if first.source else name
    layers = {found[0] for node in nodes if (found := _LAYER.search(node.source or ""))}
    if len(layers) > 1:
        return f"{place}, and {len(layers) - 1} more layer{'s' * (len(layers) > 2)}"
    return f"{place}, and {len(nodes) - 1} more like it" if len(nodes) > 1 else place


def _spelled(tensor: Tensor) -> str:
    name = tensor.name
    return f"%{name if len(name) <= _LONGEST_NAME else '…' + name[1 - _LONGEST_NAME :]}"


def excerpt_of(node: Node, at_fault: Tensor | None) -> Excerpt:
    """The node as a line of the `qnn` dialect, with the tensor at fault marked."""
    spec = spec_of(node)
    op = f"qnn.{spec.mnemonic}" if spec and spec.mnemonic else f'qnn.op "{node.type}"'
    shown = [t for i, t in enumerate(node.inputs) if i < _MOST_OPERANDS or t is at_fault]
    results = ", ".join(map(_spelled, node.outputs[:_MOST_OPERANDS]))
    operands = [*map(_spelled, shown), *["…"] * (len(shown) < len(node.inputs))]
    text = f"{results} = {op} {', '.join(operands)}"
    if at_fault is None:
        return Excerpt(text, len(results) + 3, len(op))
    column = 0
    if at_fault in shown:
        before = operands[: shown.index(at_fault)]
        column = len(f"{results} = {op} ") + sum(len(each) + 2 for each in before)
    return Excerpt(text, column, len(_spelled(at_fault)), wording.described(at_fault))


class Problems:
    """Gathers the findings of one SoC's graphs."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._by_cause: dict[object, Problem] = {}

    def add(
        self, graph: Graph, findings: Iterable[Objection], repairs: Mapping[str, Repair]
    ) -> None:
        neighbours, causes = None, dict[object, Cause]()
        for finding in findings:
            neighbours = neighbours or Neighbours.of(graph)
            node = finding.node
            alike = (likeness(node, neighbours), finding.kind, finding.rule)
            cause = causes.get(alike) or causes.setdefault(
                alike, cause_of(finding, self._judge, neighbours)
            )
            repair, module = repairs.get(node.name), _LAYER.sub("", node.source or "")
            is_place_in_a_file = ":" in module
            key = (
                cause.code,
                cause.headline,
                operation_of(node),
                repair,
                is_place_in_a_file or module,
            )
            problem = self._by_cause.setdefault(key, Problem(cause, finding, neighbours, repair))
            if not problem.nodes or problem.nodes[-1] is not node:
                problem.nodes.append(node)

    def all(self) -> list[Problem]:
        return list(self._by_cause.values())
