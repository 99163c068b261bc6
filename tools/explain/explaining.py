"""Explaining a subject for one SoC, and repairing it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import attrs

from npuc.dialects.qnn.graph import Graph
from npuc.importers.containers import container_of
from npuc.importers.formats import Format, readable_format
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError
from npuc.ir.files import cache_root, checked_text
from npuc.targets.htp.explain.causes import too_large
from npuc.targets.htp.explain.report import Problem, Problems, judge_for
from npuc.targets.htp.library import find_libraries
from npuc.targets.htp.logs.reading import diagnostics_for
from npuc.targets.htp.repair.graphs import Repaired, repair
from npuc.targets.htp.repair.search import Planner
from npuc.targets.socs import Soc, find_soc, version_caveat
from npuc.tools.explain.explanation import Explanation
from npuc.tools.explain.subject import Subject, json_subject

STANDARD_INPUT = "-"
_LOG_HEAD = 64
# Finalizing a whole model's graphs is most of a compile, which explain is meant to come before.
_MOST_NODES_TO_FINALIZE = 5000


def open_subject(source: str | Path, soc: Soc, flags: Mapping[str, Any]) -> Subject:
    path = Path(source).expanduser()
    is_bundle = (path / "manifest.json").is_file() and (path / "graphs").is_dir()
    if is_bundle or readable_format(path) is Format.QNN_JSON:
        _refuse_flags(flags)
        return json_subject(sorted(path.glob("graphs/*.json")) if is_bundle else [path])
    from npuc.tools.explain.modules import module_subject

    return module_subject(source, soc, flags)


def _refuse_flags(flags: Mapping[str, Any]) -> None:
    if flags:
        name = next(iter(flags)).replace("_", "-")
        raise InputError(f"--{name} applies only to a whole model that is not yet compiled")


def explain(
    source: str | Path,
    soc: str | Soc | None = None,
    *,
    offline: bool = False,
    fix: str | Path | None = None,
    reduced: str | Path | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    inputs: str | Path | None = None,
    load: Sequence[str | Path] = (),
    **options: Any,
) -> Explanation:
    """Why a graph or a model would not lower on `soc`, a binary not load, or a log's run failed.

    `source` is ONNX, QNN JSON, IR, a bundle, a checkpoint with compile `options`, a context binary
    or a file that holds some, or a log, which needs no `soc`. Qualcomm's compiler is asked too, if
    it is installed and not `offline`; what fails only in its finalize is reduced and saved in the
    folder `reduced`. With `fix`, the answer is about the repaired graphs, which are written there
    if they are fine. For ONNX, `dims` fixes open sizes, and `inputs` is an .npz file on which to
    measure what the repairs cost. `load` names plugins' files.
    """
    path = Path(source).expanduser()
    kind = Format.LOG if source == STANDARD_INPUT else readable_format(path)
    if kind is not Format.ONNX and (dims or inputs):
        raise InputError(f"{'--dim' if dims else '--inputs'} applies only to an ONNX file")
    if kind not in (Format.MODEL, Format.QNN_JSON):
        _refuse_flags(options)
    container = container_of(path, kind)
    if fix is not None and (container or kind is Format.LOG):
        held = "holds only compiled graphs" if container else "is a log"
        raise InputError(f"{source} {held}, so there is nothing to repair", help="leave out --fix")
    if kind is Format.LOG:
        return explain_log(source)
    if soc is None:
        raise InputError("no SoC is named", help="add, say, --soc SM8650, or --soc all")
    chip, output = find_soc(soc), None if fix is None else Path(fix).expanduser()
    is_online = not offline and find_libraries() is not None
    folder = (Path(reduced) if reduced else cache_root() / "reduced") if is_online else None
    if container:
        answer = _explain_binaries(path, chip)
    elif kind is Format.ONNX:
        from npuc.tools.explain.onnx_models import explain_onnx

        samples = Path(inputs) if inputs else None
        answer = explain_onnx(path, chip, dims or {}, folder, output, samples)
    else:
        with with_plugins(load):
            answer = _explain_graphs(source, chip, options, folder, output)
    caveat = version_caveat(soc)
    return attrs.evolve(answer, diagnostics=[*answer.diagnostics, *filter(None, [caveat])])


def with_plugins(files: Sequence[str | Path]) -> AbstractContextManager[object]:
    if not files:
        return nullcontext()
    from npuc.ir import registry  # it imports xDSL, which a log or a QNN graph does without

    return registry.loaded(map(Path, files))


def explain_log(source: str | Path) -> Explanation:
    """Logs hold other programs' stray bytes, so those that are not UTF-8 are let pass."""
    name = "standard input" if source == STANDARD_INPUT else str(source)
    try:
        data = (
            sys.stdin.buffer.read()
            if source == STANDARD_INPUT
            else Path(source).expanduser().read_bytes()
        )
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    text = data.decode("utf-8-sig", errors="replace")
    checked_text(text[:_LOG_HEAD], name)
    # A log that was copied from a web page has no-break spaces.
    found = diagnostics_for(text.replace("\xa0", " ").splitlines(), name)
    ok = False if any(each.severity == "error" for each in found) else None
    return Explanation(None, ok, found, "the catalogue of messages", verb=None)


def _explain_binaries(path: Path, soc: Soc) -> Explanation:
    from npuc.tools.reports.inspecting import inspect

    found = inspect(path, soc)
    return Explanation(soc, found.ok, found.diagnostics, "the binary's metadata", verb="load")


def _explain_graphs(
    source: str | Path,
    soc: Soc,
    flags: Mapping[str, Any],
    folder: Path | None,
    output: Path | None,
) -> Explanation:
    try:
        subject = open_subject(source, soc, flags)
    except RefusalError as error:
        coded = [attrs.evolve(each, code=each.code or "H004") for each in error.diagnostics]
        return Explanation(soc, False, coded)
    if output and output.suffix.lower() == ".onnx":
        raise InputError("only ONNX is repaired as ONNX", help="name OUT.json, or OUT.mlir")
    planner = Planner(judge_for(soc))
    with progress.stage("apply the rules"):
        results = [repair(graph, planner) for graph in progress.track(subject.graphs)]
    found, left = Problems(planner.judge), Problems(planner.judge)
    is_repaired = output is not None or subject.is_model
    for graph, result in zip(subject.graphs, results, strict=True):
        shown = [f for f in result.found if not is_repaired or f.node.name in result.repairs]
        found.add(graph, shown, result.repairs)
        left.add(result.graph, result.left if is_repaired else (), {})
    graphs = [result.graph for result in results] if is_repaired else subject.graphs
    standing = (left if is_repaired else found).all()
    # `npuc compile` shards a model. Finalizing any other graph of that size would take gigabytes.
    oversize = [] if subject.is_model else list(filter(None, map(too_large, graphs)))
    is_stuck = any(finding.is_refusal for result in results for finding in result.left)
    for problem in standing:
        problem.is_blocked = is_stuck or bool(oversize)
    answer = _judged(subject, graphs, standing, soc, None if oversize else folder)
    made = [p.repaired() if output else p.diagnostic("warning", True) for p in found.all()]
    answer = attrs.evolve(
        answer,
        ok=False if oversize else answer.ok,
        checked_by=answer.checked_by + subject.scope,
        diagnostics=[*(made if is_repaired else ()), *oversize, *answer.diagnostics],
    )
    return _saved(answer, subject, results, output) if output else answer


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
    if folder is None:
        is_unchecked = any(problem.is_unchecked for problem in problems)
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
    if problem.finding.kind in ("mask", "coarse"):
        return problem.diagnostic()
    note = "Qualcomm's compiler accepts it" + ", so the rule is wrong here" * problem.is_refusal
    diagnostic = problem.diagnostic("warning" if problem.is_refusal else "remark")
    return attrs.evolve(diagnostic, notes=(note,), help=())
