"""`--soc all`: which of a subject's ops each SoC takes, by the rules."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from npuc.dialects.qnn.graph import Graph, Node
from npuc.dialects.qnn.op_table import operation_of
from npuc.importers.containers import container_of
from npuc.importers.formats import Format, readable_format
from npuc.ir import progress
from npuc.ir.diagnostics import InputError
from npuc.targets.htp.explain.report import Problems, judge_for
from npuc.targets.htp.repair.graphs import repair
from npuc.targets.htp.repair.search import Planner
from npuc.targets.htp.rules import facts
from npuc.targets.socs import SOCS, Soc, find_soc
from npuc.tools.explain.explaining import open_subject

_FINE, _UNCHECKED = "ok", "?"


def soc_groups() -> list[list[Soc]]:
    """The SoCs, gathered by all that the rules know of them."""
    groups: dict[tuple[int, bool, int], list[Soc]] = {}
    for soc in SOCS:
        groups.setdefault((soc.arch, soc.has_float, soc.vtcm_mb), []).append(soc)
    return [groups[key] for key in sorted(groups)]


@attrs.frozen
class Matrix:
    """For each kind of op and each SoC: `ok`, `?`, or a code, starred if it has a repair."""

    cells: dict[str, dict[Soc, str]]
    verdicts: dict[Soc, bool | None]
    diagnostics: list[dict[str, Any]]

    @property
    def ok(self) -> bool | None:
        answers = set(self.verdicts.values())
        return False if False in answers else None if None in answers else True

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "diagnostics": self.diagnostics,
            "socs": {soc.name: verdict for soc, verdict in self.verdicts.items()},
            "ops": {
                op: {s.name: cell for s, cell in row.items()} for op, row in self.cells.items()
            },
        }

    def lines(self) -> list[str]:
        alike: dict[tuple[str, ...], list[Soc]] = {}
        for soc in SOCS:
            alike.setdefault(tuple(row[soc] for row in self.cells.values()), []).append(soc)
        groups = list(alike.values())
        rows = [
            ["", *(group[0].name for group in groups)],
            *([op, *(row[group[0]] for group in groups)] for op, row in self.cells.items()),
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        likes = (f"like {a.name}: {', '.join(s.name for s in rest)}" for a, *rest in groups if rest)
        legend = "* --fix can repair it; ? unchecked; `npuc explain CODE` describes a code"
        return [
            *table,
            "",
            legend,
            *(textwrap.fill(line, 100, subsequent_indent="  ") for line in likes),
        ]


def _graphs_of(
    source: str | Path, flags: Mapping[str, Any], dims: Mapping[str, int | Sequence[int]]
) -> tuple[Sequence[Graph], bool]:
    """The graphs, and whether they are a model's that a compile would repair."""
    path = Path(source).expanduser()
    kind = readable_format(path)
    if kind is Format.LOG or container_of(path, kind):
        raise InputError(f"{source} has no ops to set against every SoC", help="name one in --soc")
    if kind is Format.ONNX:
        from npuc.tools.explain.onnx_models import onnx_graph

        return [onnx_graph(path, dims)], False
    subject = open_subject(source, find_soc(f"v{max(soc.arch for soc in SOCS)}"), flags)
    return subject.graphs, subject.is_model


def explain_everywhere(
    source: str | Path, flags: Mapping[str, Any], dims: Mapping[str, int | Sequence[int]]
) -> Matrix:
    """A model is lowered once, for the newest SoC."""
    graphs, is_model = _graphs_of(source, flags, dims)
    kinds = {id(node): _kind(node) for graph in graphs for node in graph.nodes}
    cells = {kind: dict.fromkeys(SOCS, _FINE) for kind in sorted(set(kinds.values()))}
    verdicts: dict[Soc, bool | None] = {}
    diagnostics = []
    with progress.stage("apply the rules"):
        for group in progress.track(soc_groups()):
            planner = Planner(judge_for(group[0]))
            problems = Problems(planner.judge)
            for graph in graphs:
                result = repair(graph, planner)
                problems.add(
                    graph,
                    (f for f in result.found if f.stage or f.kind == "unchecked"),
                    result.repairs,
                )
            verdict: bool | None = True
            for problem in sorted(problems.all(), key=lambda p: (p.is_refusal, not p.repair)):
                starred = problem.cause.code + "*" * bool(problem.repair)
                for kind in {kinds[id(node)] for node in problem.nodes}:
                    cells[kind] |= dict.fromkeys(
                        group, starred if problem.is_refusal else _UNCHECKED
                    )
                if not (is_model and problem.repair):
                    verdict = False if problem.is_refusal else None
                diagnostics.append(
                    problem.diagnostic().to_json() | {"socs": [s.name for s in group]}
                )
            verdicts |= dict.fromkeys(group, verdict)
    return Matrix(cells, verdicts, diagnostics)


def _kind(node: Node) -> str:
    types = dict.fromkeys(
        facts.TYPE_NAMES[tensor.dtype] for tensor in (*node.inputs, *node.outputs)
    )
    return f"{operation_of(node)} {' '.join(types)}"
