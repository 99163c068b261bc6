"""Explaining a subject for one SoC, and repairing it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from npuc.dialects.qnn.graph import Graph
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError
from npuc.ir.files import cache_root
from npuc.targets.htp.explain.report import Problem, Problems, judge_for
from npuc.targets.htp.library import find_libraries
from npuc.targets.htp.repair.graphs import Repaired, repair
from npuc.targets.htp.repair.search import Planner
from npuc.targets.htp.socs import Soc, find_soc
from npuc.tools.explain.subject import Subject, is_json, json_subject

if TYPE_CHECKING:
    from npuc.tools.explain.vendor import Reduction

# Finalizing a whole model's graphs is most of a compile, which explain is meant to come before.
_MOST_NODES_TO_FINALIZE = 5000


@attrs.frozen
class Explanation:
    """`ok` is None if nothing fails but an op is unchecked.

    `checked_by` says who was asked. `reductions` are the smallest graphs that fail in finalize.
    """

    soc: Soc
    ok: bool | None
    diagnostics: Sequence[Diagnostic]
    checked_by: str = "the rules"
    ops: int = 0
    reductions: Sequence[Reduction] = ()
    output: Path | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "soc": self.soc.name,
            "checked_by": self.checked_by,
            "ops": self.ops,
            "diagnostics": [diagnostic.to_json() for diagnostic in self.diagnostics],
            "reduced": [
                {
                    "ops": [n.name for n in each.graph.nodes],
                    "ir": str(each.ir),
                    "json": str(each.json),
                }
                for each in self.reductions
            ],
            "output": self.output and str(self.output),
        }


def open_subject(source: str | Path, soc: Soc, flags: Mapping[str, Any]) -> Subject:
    path = Path(source).expanduser()
    is_bundle = (path / "manifest.json").is_file() and (path / "graphs").is_dir()
    if is_bundle or (is_json(path) and path.name != "config.json"):
        if flags:
            name = next(iter(flags)).replace("_", "-")
            raise InputError(f"--{name} applies only to a whole model that is not yet compiled")
        return json_subject(sorted(path.glob("graphs/*.json")) if is_bundle else [path])
    if path.suffix == ".bin" and path.is_file():
        raise InputError(f"{path} holds no graph to explain", help=f"try `npuc inspect {path}`")
    from npuc.tools.explain.modules import module_subject

    return module_subject(source, soc, flags)


def explain(
    source: str | Path,
    soc: str | Soc,
    *,
    offline: bool = False,
    fix: str | Path | None = None,
    reduced: str | Path | None = None,
    **options: Any,
) -> Explanation:
    """Why QNN JSON, IR, a bundle, or a checkpoint with compile `options` would not lower on `soc`.

    Qualcomm's compiler is asked too, if it is installed and not `offline`; what fails only in its
    finalize is reduced and saved in the folder `reduced`. With `fix`, the answer is about the
    repaired graphs, which are written there if they are fine.
    """
    chip = find_soc(soc)
    try:
        subject = open_subject(source, chip, options)
    except RefusalError as error:
        coded = [attrs.evolve(each, code=each.code or "H004") for each in error.diagnostics]
        return Explanation(chip, False, coded)
    planner = Planner(judge_for(chip))
    with progress.stage("apply the rules"):
        results = [repair(graph, planner) for graph in progress.track(subject.graphs)]
    found, left = Problems(planner.judge), Problems(planner.judge)
    is_repaired = fix is not None or subject.is_model
    for graph, result in zip(subject.graphs, results, strict=True):
        shown = [f for f in result.found if not is_repaired or f.node.name in result.repairs]
        found.add(graph, shown, result.repairs)
        left.add(result.graph, result.left if is_repaired else (), {})
    graphs = [result.graph for result in results] if is_repaired else subject.graphs
    folder = Path(reduced) if reduced else cache_root() / "reduced"
    standing = (left if is_repaired else found).all()
    answer = _judged(subject, graphs, standing, chip, None if offline else folder)
    answer = attrs.evolve(answer, checked_by=answer.checked_by + subject.scope)
    if is_repaired:
        made = [p.repaired() if fix else p.diagnostic("warning", True) for p in found.all()]
        answer = attrs.evolve(answer, diagnostics=[*made, *answer.diagnostics])
    return _saved(answer, subject, results, Path(fix)) if fix is not None else answer


def _saved(
    answer: Explanation, subject: Subject, results: Sequence[Repaired], output: Path
) -> Explanation:
    if answer.ok is False:
        return answer
    subject.save([result.graph for result in results], output)
    return attrs.evolve(answer, output=output)


def _judged(
    subject: Subject,
    graphs: Sequence[Graph],
    problems: Sequence[Problem],
    soc: Soc,
    folder: Path | None,
) -> Explanation:
    """The verdict on the graphs as they stand. With a `folder`, the vendor has the last word."""
    ops = sum(len(graph.nodes) for graph in graphs)
    if folder is None or find_libraries() is None:
        is_unchecked = any(problem.finding.kind == "unchecked" for problem in problems)
        ok = False if any(p.is_refusal for p in problems) else None if is_unchecked else True
        return Explanation(
            soc, ok, [p.diagnostic(None, subject.is_model) for p in problems], ops=ops
        )
    from npuc.dialects.qnn.subgraphs import without_weights
    from npuc.targets.htp.backend import Backend
    from npuc.tools.explain.vendor import Hearing

    finalize = not subject.is_model or ops <= _MOST_NODES_TO_FINALIZE
    with Backend(soc) as backend:
        hearing = Hearing(backend, problems, folder)
        asked = map(without_weights, graphs) if subject.has_placeholders else graphs
        ok = all([hearing.hear(graph, finalize) for graph in asked])  # noqa: C419  (hear them all)
        judges = f"the rules and QAIRT {backend.sdk()}{'' if finalize else ', short of finalize'}"
    heard = {diagnostic.op for diagnostic in hearing.diagnostics}
    diagnostics = [
        _overruled(problem) if ok and finalize else problem.diagnostic(None, subject.is_model)
        for problem in problems
        if problem.finding.node.name not in heard
    ]
    ok = ok and (finalize or not any(problem.is_refusal for problem in problems))
    return Explanation(
        soc, ok, [*diagnostics, *hearing.diagnostics], judges, ops, hearing.reductions
    )


def _overruled(problem: Problem) -> Diagnostic:
    """A finding about a graph that the backend went on to accept."""
    if problem.finding.kind == "mask":
        return problem.diagnostic()
    note = "Qualcomm's compiler accepts it" + ", so the rule is wrong here" * problem.is_refusal
    diagnostic = problem.diagnostic("warning" if problem.is_refusal else "remark")
    return attrs.evolve(diagnostic, notes=(note,), help=())
