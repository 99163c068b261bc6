"""Explaining an ONNX file in the names of its own nodes, and repairing it."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import attrs
from onnx import ModelProto, NodeProto

from npuc.dialects.qnn import json_format
from npuc.dialects.qnn.graph import Graph, Node
from npuc.importers.onnx import files
from npuc.importers.onnx.units import Unit
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.targets.htp import provider
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.explain import wording
from npuc.targets.htp.explain.causes import Cause, too_large
from npuc.targets.htp.explain.report import excerpt_of, judge_for, later
from npuc.targets.htp.repair.graphs import Repair
from npuc.targets.htp.repair.search import Planner
from npuc.targets.socs import SOCS, Soc
from npuc.tools.explain.explanation import Explanation
from npuc.tools.explain.onnx_faults import Examined, Fault, headline_of, traced
from npuc.tools.explain.onnx_movement import movements, sample_inputs
from npuc.tools.explain.onnx_repairs import Mender
from npuc.tools.explain.onnx_varying import Varier
from npuc.tools.explain.vendor import Hearing, Reduction

_MOST_ROUNDS = 5
_MOST_NAMED = 12
_FIX = "`npuc explain --fix -o OUT.onnx`"


class _OwnNames:
    """Traces a node that ONNX Runtime or a repair has made to the user's node that it came from."""

    def __init__(self, nodes: Iterable[NodeProto]) -> None:
        self.ops, self._makers = dict[str, str](), dict[str, str]()
        for node in nodes:
            self.ops[node.name] = node.op_type
            self._makers |= dict.fromkeys(node.output, node.name)
        self._own = {name: name for name in self.ops}

    def _by_result(self, unit: Unit) -> str:
        """The user's node that wrote its result, or else the nearest result after it."""
        results = deque((*unit.node.output, *(r for m in unit.members[::-1] for r in m.output)))
        while results and results[0] not in self._makers:
            results += (
                r for node in unit.values.readers[results.popleft()][:1] for r in node.output
            )
        return self._makers[results[0]] if results else unit.node.name

    def __call__(self, unit: Unit) -> str:
        name = unit.node.name
        if name not in self._own:
            self._own[name] = self._own.get(traced(name, self._own) or "") or self._by_result(unit)
        return self._own[name]


@attrs.define
class _Trial:
    """Judges one model after another for a SoC. With a `reduced` folder, the provider is asked."""

    soc: Soc
    source: Path
    scratch: Path
    reduced: Path | None
    reductions: list[Reduction] = attrs.Factory(list)
    unplaced: list[Diagnostic] = attrs.Factory(list)
    _varier: Varier = attrs.Factory(lambda self: Varier(self._ask_variations), takes_self=True)

    @property
    def checked_by(self) -> str:
        return "the rules" + " and ONNX Runtime's QNN provider" * (self.reduced is not None)

    def __call__(self, model: ModelProto) -> tuple[Examined, list[Fault]]:
        """`unplaced` is left with the errors that are no one node's."""
        judge = judge_for(self.soc)
        with progress.stage("fold constants"):
            examined = Examined(files.simplified(model, self.scratch, self.source))
        self.unplaced = list(filter(None, [too_large(examined.graph)]))
        if self.unplaced:
            self.reduced = None
        if self.reduced is None:
            return examined, [*examined.predicted(judge), *examined.masks(judge)]
        with progress.stage("ask ONNX Runtime's QNN provider"):
            answer, dumps = self._ask(examined.model)
        faults = examined.confirmed(judge, answer, self._varier)
        if not faults and not answer.ok:
            faults = self._in_the_dumps(examined, dumps, self.reduced)
        if not faults and not answer.ok:
            reason = answer.failure or f"it leaves {wording.listed(answer.left)} to the CPU"
            message = f"ONNX Runtime could not make a session on {self.soc}"
            self.unplaced.append(Diagnostic(message, code="H060", notes=(reason,)))
        return examined, [*faults, *examined.masks(judge)]

    def _ask(self, model: ModelProto) -> tuple[provider.Answer, Path]:
        asked, dumps = self.scratch / "asked.onnx", Path(tempfile.mkdtemp(dir=self.scratch))
        files.write_model(model, asked)
        return provider.ask_provider(asked, self.soc, dumps), dumps

    def _ask_variations(self, model: ModelProto) -> provider.Answer:
        with progress.stage("vary the nodes that it leaves"):
            return self._ask(model)[0]

    def _in_the_dumps(self, examined: Examined, dumps: Path, reduced: Path) -> list[Fault]:
        """A failure in finalize names no node, so the provider's own QNN graphs are reduced."""
        with Backend(self.soc) as backend:
            hearing = Hearing(backend, (), reduced)
            for path in sorted(dumps.glob("*.json")):
                if not path.stem.endswith("_tensor_log"):
                    graph = json_format.read_graph(path)
                    hearing.hear(attrs.evolve(graph, name=self.source.stem), finalize=True)
        self.reductions += hearing.reductions
        faults = []
        for found in hearing.diagnostics:
            if name := traced(found.op or "", examined.units):
                cause = Cause(str(found.code), found.message, notes=found.notes)
                faults.append(
                    Fault(examined.units[name], cause, examined.nodes.get(name), is_late=True)
                )
        return faults


def _folded(faults: Iterable[Fault], repairs: Mapping[Fault, Repair | None]) -> list[list[Fault]]:
    alike: dict[object, list[Fault]] = {}
    for fault in faults:
        repair = repairs.get(fault)
        alike.setdefault((fault.kind, repair and repair.action), []).append(fault)
    return list(alike.values())


def _for_all(alike: Sequence[Fault], repairs: Mapping[Fault, Repair | None]) -> Repair | None:
    made = [repair for fault in alike if (repair := repairs.get(fault))]
    costs = dict.fromkeys(repair.cost for repair in made if repair.cost != "exact")
    return Repair(made[0].action, "; ".join(costs) or "exact") if made else None


def _about(alike: Sequence[Fault], own: _OwnNames, message: str) -> Diagnostic:
    first, (name, *others) = alike[0], dict.fromkeys(own(fault.unit) for fault in alike)
    op = own.ops.get(name, first.unit.node.op_type)
    place = f"{name} ({op})" + f", and {len(others)} more like it" * bool(others)
    rest = f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
    notes = [f"the same goes for {', '.join(others[:_MOST_NAMED])}{rest}"] * bool(others)
    after = {own(unit): unit for fault in alike for unit in fault.follow}
    if follow := [each for each in after if each not in (name, *others)]:
        count = f"{len(follow)} more nodes, from {follow[0]} on, stay"
        count = count if follow[1:] else f"{follow[0]} stays"
        notes.insert(0, f"as a result, {count} off the NPU too")
    return Diagnostic(message, code=first.cause.code, place=place, op=name, notes=(*notes,))


def _standing(
    alike: Sequence[Fault], own: _OwnNames, examined: Examined, repair: Repair | None, fixes: bool
) -> Diagnostic:
    """`fixes` is whether `--fix` would write a file."""
    fault, found = alike[0], _about(alike, own, headline_of(alike))
    notes, remedies, tensor = list(fault.cause.notes), list(fault.cause.help), fault.cause.tensor
    if not fault.is_warning:
        if fault.node and fault.finding:
            working = [
                soc for soc in SOCS if judge_for(soc).accepts(fault.node, examined.neighbours)
            ]
            notes.append(wording.where_it_works(working))
        notes.append(
            "ONNX Runtime's session would fail"
            if fault.is_fatal
            else "it would fall back to the CPU"
        )
        remedies += [f"in the export, {fault.in_the_export}"] * (repair is None)
    if repair and fixes:
        remedies.append(f"{_FIX} can {repair.action} ({repair.cost})")
    elif repair:
        notes.append(later(repair))
    return attrs.evolve(
        found,
        severity="warning" if fault.is_warning else "error",
        excerpt=excerpt_of(fault.node, tensor) if fault.node and tensor else None,
        notes=(*notes, *found.notes),
        help=(*remedies,),
    )


def _repaired(alike: Sequence[Fault], own: _OwnNames, repair: Repair) -> Diagnostic:
    alone = [attrs.evolve(fault, follow=()) for fault in alike]
    found = _about(alone, own, f"repaired: {headline_of(alike)}")
    notes = (f"the repair: {repair.action}", f"its cost: {repair.cost}", *found.notes)
    return attrs.evolve(
        found, severity="remark" if repair.cost == "exact" else "warning", notes=notes
    )


def _answer(
    trial: _Trial,
    examined: Examined,
    faults: Sequence[Fault],
    own: _OwnNames,
    offers: Mapping[Fault, Repair | None],
    fixes: bool = False,
) -> Explanation:
    errors = [fault for fault in faults if not fault.is_warning]
    is_unchecked = any(fault.cause.code == "H003" for fault in faults)
    standing = [
        _standing(f, own, examined, _for_all(f, offers), fixes) for f in _folded(faults, offers)
    ]
    on_cpu = (unit for f in errors if not f.is_fatal for unit in (f.unit, *f.follow))
    return Explanation(
        trial.soc,
        False if errors or trial.unplaced else None if is_unchecked else True,
        [*trial.unplaced, *standing],
        trial.checked_by,
        len(examined.units),
        [*trial.reductions],
        on_cpu=[*dict.fromkeys(map(own, on_cpu))],
    )


def _diagnose(trial: _Trial, model: ModelProto, own: _OwnNames) -> Explanation:
    """A repair is offered only after it has been made, and judged, as `--fix` would."""
    examined, faults = trial(model)
    before = attrs.evolve(trial, reductions=[*trial.reductions])
    answer, _, made = _repair(trial, examined, faults, own)
    offers = {fault: made.get(own(fault.unit)) for fault in faults}
    return _answer(before, examined, faults, own, offers, answer.ok is not False)


def _repair(
    trial: _Trial, examined: Examined, faults: Sequence[Fault], own: _OwnNames
) -> tuple[Explanation, ModelProto, dict[str, Repair]]:
    """The answer about the repaired model; that model; and what worked, by the user's node."""
    mender = Mender(Planner(judge_for(trial.soc)))
    first, made = dict[str, Fault](), dict[str, Repair]()
    for _ in range(_MOST_ROUNDS):
        with progress.stage("repair"):
            repairs = mender.mend(examined, faults)
        if not repairs:
            break
        for fault in (fault for fault in faults if fault.unit.node.name in repairs):
            name = own(fault.unit)
            first.setdefault(name, fault)
            made[name] = repairs[fault.unit.node.name].after(made.get(name))
        try:
            examined, faults = trial(examined.model)
        except InputError as error:
            message = "npuc's repairs gave an invalid model, which is a bug in npuc"
            trial.unplaced = [Diagnostic(message, notes=(error.diagnostics[0].message,))]
            made.clear()
            break
    # A node that is past repair is reported with the fault that the user's file has.
    stuck = {own(fault.unit) for fault in faults if not fault.is_warning}
    left = [f if f.is_warning else first.get(own(f.unit), f) for f in faults]
    made = {name: repair for name, repair in made.items() if name not in stuck}
    done = {first[name]: repair for name, repair in made.items()}
    reports = [_repaired(f, own, r) for f in _folded(done, done) if (r := _for_all(f, done))]
    answer = _answer(trial, examined, list(dict.fromkeys(left)), own, {})
    return attrs.evolve(answer, diagnostics=[*reports, *answer.diagnostics]), examined.model, made


def explain_onnx(
    path: Path,
    soc: Soc,
    dims: files.Dims,
    reduced: Path | None,
    output: Path | None,
    inputs: Path | None,
) -> Explanation:
    """With an `output`, the answer is about the repaired model, written there if it is fine."""
    if output and output.suffix.lower() != ".onnx":
        raise InputError("ONNX is repaired as ONNX", help=f"add -o {output.stem}.onnx")
    if output and output.exists() and output.samefile(path):
        raise InputError(f"{output} is the input", help="give the repaired file another name")
    if output and not output.absolute().parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    model = files.read_model(path, dims)
    own = _OwnNames(model.graph.node)
    with tempfile.TemporaryDirectory(prefix="npuc-") as scratch:
        trial = _Trial(soc, path, Path(scratch), reduced if provider.is_installed() else None)
        if output is None:
            return _diagnose(trial, model, own)
        feeds, original = sample_inputs(model, inputs), Path(scratch, "original.onnx")
        files.write_model(model, original)
        answer, repaired, _ = _repair(trial, *trial(model), own)
        if answer.ok is False:
            return answer
        files.write_model(repaired, output, files.has_external_data(files.read_structure(path)))
        with progress.stage("compare the outputs"):
            moved = movements(original, output, feeds)
    if isinstance(moved, str):
        warning = Diagnostic("the outputs were not compared", "warning", notes=(moved,))
        return attrs.evolve(answer, output=output, diagnostics=[*answer.diagnostics, warning])
    return attrs.evolve(answer, output=output, moved=moved)


def onnx_graph(path: Path, dims: files.Dims) -> Graph:
    """The QNN nodes that the file would become, and any other as an op that no rule knows."""
    with tempfile.TemporaryDirectory(prefix="npuc-") as scratch:
        examined = Examined(files.simplified(files.read_model(path, dims), Path(scratch), path))
    others = (name for name in examined.units if name not in examined.nodes)
    foreign = [
        Node(name, examined.units[name].node.op_type, (), (), package="onnx") for name in others
    ]
    return attrs.evolve(examined.graph, nodes=(*examined.graph.nodes, *foreign))
