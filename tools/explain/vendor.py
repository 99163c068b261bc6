"""The vendor's word on a graph, which confirms the rules, adds to them, or overrules them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import attrs

from npuc.dialects.qnn import json_format
from npuc.dialects.qnn.graph import Graph, Node, Role
from npuc.dialects.qnn.subgraphs import subgraph
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic
from npuc.targets.htp import vendor_log
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.explain.report import Problem, excerpt_of, place_of
from npuc.targets.htp.explain.wording import listed
from npuc.targets.htp.records import Verdict
from npuc.targets.htp.reduce import culprit, reduce_failure
from npuc.targets.htp.rules.facts import Neighbours
from npuc.targets.htp.rules.judge import likeness

_NO_SUCH_OP = 4005
_PATIENCE = 40.0


@attrs.frozen
class Reduction:
    """The smallest graph that still fails in finalize, and the files that hold it."""

    graph: Graph
    ir: Path
    json: Path

    def notes(self) -> tuple[str, ...]:
        ops = listed(f"{node.type} '{node.name}'" for node in self.graph.nodes)
        return (
            f"the smallest graph that still fails is {ops}",
            f"it is in {self.ir} and {self.json}",
        )


@attrs.define
class Hearing:
    """Asks the backend about graphs, and keeps what the rules did not already say."""

    backend: Backend
    problems: Sequence[Problem]
    folder: Path
    diagnostics: list[Diagnostic] = attrs.Factory(list)
    reductions: list[Reduction] = attrs.Factory(list)

    def hear(self, graph: Graph, finalize: bool) -> bool:
        """Whether the backend accepts the graph."""
        weights = sum(t.nbytes for t in graph.tensors().values() if t.role is Role.CONSTANT)
        self.backend.cpu_seconds = _PATIENCE * (1 + len(graph.nodes) / 200 + weights / 50e6)
        with progress.stage(f"ask Qualcomm's compiler about {graph.name}"):
            verdict = self.backend.check(graph, finalize=finalize)
        if verdict.stage == "finalize":
            with progress.stage("reduce the failure"):
                self._reduce(graph, verdict)
        elif not verdict.ok:
            self._ask_op_by_op(graph, verdict)
        return verdict.ok

    def _problem_at(self, names: set[str]) -> Problem | None:
        refusals = (problem for problem in self.problems if problem.is_refusal)
        return next((p for p in refusals if any(node.name in names for node in p.nodes)), None)

    def _ask_op_by_op(self, graph: Graph, first: Verdict) -> None:
        """The backend stops at its first refusal, so each kind of node is put to it alone."""
        neighbours, alike = Neighbours.of(graph), dict[object, list[Node]]()
        for node in graph.nodes:
            alike.setdefault(likeness(node, neighbours), []).append(node)
        if first.node is None:
            self._add(graph, first, [])
        for nodes in alike.values():
            if any(node.name == first.node for node in nodes):
                self._add(graph, first, nodes)
            elif not (verdict := self.backend.check(subgraph(graph, nodes[:1]), finalize=False)).ok:
                self._add(graph, verdict, nodes)

    def _add(self, graph: Graph, verdict: Verdict, nodes: list[Node], *notes: str) -> None:
        if problem := self._problem_at({node.name for node in nodes}):
            problem.vendor_notes = problem.vendor_notes or (
                *vendor_log.reasons(verdict.log)[:1],
                *notes,
            )
            return
        found = vendor_log.diagnose(verdict, graph, self.backend.soc)
        found = attrs.evolve(found, notes=(*found.notes, *notes), help=())
        if nodes:
            node = nodes[0]
            found = attrs.evolve(
                found, place=place_of(nodes), op=node.name, excerpt=excerpt_of(node, None)
            )
            if verdict.code == _NO_SUCH_OP:
                found = attrs.evolve(
                    found, code="H002", message=f"the HTP has no op called {node.type}"
                )
        if all((found.code, found.op) != (known.code, known.op) for known in self.diagnostics):
            self.diagnostics.append(found)

    def _reduce(self, graph: Graph, verdict: Verdict) -> None:
        from npuc.importers.qnn_json import save_as_ir

        small = reduce_failure(self.backend, graph, verdict)
        stem = f"{Path(graph.name).name}.{self.backend.soc.name}.reduced"
        reduction = Reduction(small, self.folder / f"{stem}.mlir", self.folder / f"{stem}.json")
        self.folder.mkdir(parents=True, exist_ok=True)
        json_format.save_graph(small, reduction.json)
        save_as_ir([small], reduction.ir)
        self.reductions.append(reduction)
        known = [node for node in small.nodes if self._problem_at({node.name})]
        self._add(graph, verdict, known or [culprit(small)], *reduction.notes())
