"""The vendor's word on a graph, which confirms the rules, adds to them, or overrules them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import attrs

from npuc.dialects.qnn import json_format
from npuc.dialects.qnn.graph import STOCK_PACKAGE, Graph, Node, Role
from npuc.dialects.qnn.subgraphs import subgraph
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic
from npuc.ir.files import cache_root, numbered
from npuc.targets.htp import vendor_log
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.explain.causes import Cause
from npuc.targets.htp.explain.probing import probed_cause
from npuc.targets.htp.explain.report import Problem, excerpt_of, place_of
from npuc.targets.htp.explain.wording import listed
from npuc.targets.htp.logs.catalogue import UNKNOWN
from npuc.targets.htp.logs.reading import diagnostics_for
from npuc.targets.htp.records import Verdict
from npuc.targets.htp.reduce import culprit, reduce_failure
from npuc.targets.htp.rules.facts import Neighbours
from npuc.targets.htp.rules.judge import likeness

_MOST_TO_VARY = 1 << 22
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
        """Whether the backend accepts the graph, as far as it got."""
        tensors = graph.tensors().values()
        weights = sum(tensor.nbytes for tensor in tensors if tensor.role is Role.CONSTANT)
        work = sum(tensor.nbytes for tensor in tensors) - weights
        self.backend.cpu_seconds = _PATIENCE * (
            1 + len(graph.nodes) / 200 + (weights + work / 4) / 50e6
        )
        with progress.stage(f"ask Qualcomm's compiler about {graph.name}"):
            verdict = self.backend.check(graph, finalize=finalize)
        if verdict.stage == "finalize":
            with progress.stage("reduce the failure"):
                self._reduce(graph, verdict)
        elif not verdict.ok:
            self._ask_op_by_op(graph, verdict)
        return verdict.ok

    def _problem_at(self, names: set[str], verdict: Verdict) -> Problem | None:
        """A guess counts only if it named the stage that failed."""
        refusals = (p for p in self.problems if p.is_refusal or p.finding.stage == verdict.stage)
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
        if problem := self._problem_at({node.name for node in nodes}, verdict):
            problem.is_confirmed = True
            problem.vendor_notes = problem.vendor_notes or (
                *vendor_log.reasons(verdict.log)[:1],
                *notes,
            )
            return
        found = vendor_log.diagnose(verdict, graph, self.backend.soc)
        found = attrs.evolve(found, notes=(*found.notes, *notes), help=())
        if nodes:
            found = self._with_cause(found, graph, verdict, nodes)
        if all((found.code, found.op) != (known.code, known.op) for known in self.diagnostics):
            self.diagnostics.append(found)

    def _with_cause(
        self, found: Diagnostic, graph: Graph, verdict: Verdict, nodes: list[Node]
    ) -> Diagnostic:
        """The cause that varying the node shows, or else the one that the backend's words do."""
        node, is_late = nodes[0], verdict.stage == "finalize"

        def passes(varied: Node) -> bool:
            return self.backend.check(subgraph(graph, [varied]), finalize=is_late).ok

        logged = next(iter(diagnostics_for(verdict.log)), found)
        cause = None
        if logged.code == "H002":
            cause = Cause("H002", f"the HTP has no op called {node.type}")
        elif node.package == STOCK_PACKAGE and sum(t.size for t in node.outputs) < _MOST_TO_VARY:
            with progress.stage(f"vary {node.name}"):
                cause = None if passes(node) else probed_cause(node, passes)
        if cause is None and logged.code not in ("H060", UNKNOWN):
            cause = Cause(str(logged.code), logged.message)
        found = attrs.evolve(found, place=place_of(nodes), op=node.name)
        if cause:
            notes = (*cause.notes, *found.notes)
            found = attrs.evolve(found, code=cause.code, message=cause.headline, notes=notes)
        return attrs.evolve(found, excerpt=excerpt_of(node, cause.tensor if cause else None))

    def _reduce(self, graph: Graph, verdict: Verdict) -> None:
        from npuc.importers.qnn_json import save_as_ir

        small = reduce_failure(self.backend, graph, verdict)
        is_ours = self.folder.absolute().is_relative_to(cache_root())
        for ir in numbered(
            self.folder / f"{Path(graph.name).name}.{self.backend.soc.name}.reduced.mlir"
        ):
            reduction = Reduction(small, ir, ir.with_suffix(".json"))
            if is_ours or not any(map(os.path.lexists, (reduction.ir, reduction.json))):
                break
        self.folder.mkdir(parents=True, exist_ok=True)
        json_format.save_graph(small, reduction.json)
        save_as_ir([small], reduction.ir)
        self.reductions.append(reduction)
        known = [node for node in small.nodes if self._problem_at({node.name}, verdict)]
        self._add(graph, verdict, known or [culprit(small)], *reduction.notes())
