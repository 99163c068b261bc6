"""Writes a lowered module as a bundle. It decides nothing: every choice is in the IR."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp

import npuc
from npuc.dialects.llm import WeightAttr, WeightOp
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model.entries import entries as entries_of
from npuc.dialects.qnn.convert import graph_of, is_lowered
from npuc.dialects.qnn.json_format import write_graph
from npuc.dialects.step import variants
from npuc.dialects.step.lookahead import LookaheadShape
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import blobs, progress, weights
from npuc.ir.diagnostics import InputError
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_python
from npuc.ir.tensors import is_static, shape_of
from npuc.ir.text import blob_names, print_module
from npuc.ir.verify import at_op
from npuc.targets import genie
from npuc.targets.bundle import settings
from npuc.targets.bundle.binaries import BinaryJob
from npuc.targets.bundle.manifest import (
    GRAPHS,
    IR_FILE,
    WEIGHTS,
    Bundle,
    GraphEntry,
    Manifest,
)
from npuc.targets.bundle.memory import finalize_memory
from npuc.targets.bundle.programs import step_programs
from npuc.targets.cpu import emitter as cpu_emitter
from npuc.targets.htp.records import Compiled, GraphOptions
from npuc.targets.htp.socs import find_soc


@attrs.frozen
class Unfinished:
    """A bundle's folder with all but its context binaries and its manifest."""

    folder: Path
    manifest: Manifest
    jobs: tuple[BinaryJob, ...]

    def preview(self) -> Bundle:
        """The folder as a bundle that the twin and the CPU can already run."""
        self.manifest.write(self.folder)
        return Bundle.open(self.folder)

    def reporting(self, added: dict[str, Any]) -> Unfinished:
        reports = self.manifest.reports | added
        return attrs.evolve(self, manifest=attrs.evolve(self.manifest, reports=reports))

    def finish(self, results: Sequence[Compiled]) -> None:
        """Write the manifest, once the jobs have run."""
        estimates = {name: attrs.asdict(e) for r in results for name, e in r.estimates.items()}
        reports = self.manifest.reports | ({"estimates": estimates} if estimates else {})
        sdk = results[0].sdk if results else None
        attrs.evolve(self.manifest, sdk=sdk, reports=reports).write(self.folder)


def begin_bundle(module: ModuleOp, folder: Path) -> Unfinished:
    """Fill an empty folder. The module is not needed afterwards, so its memory can go."""
    npu_graphs, model = variants.graphs(module, "npu"), ModelInfo.of(module)
    target = settings.read_setting(module, settings.TARGET, settings.Target)
    _check_emittable(module, npu_graphs, target)
    steps = step_programs(module)
    by_binary: dict[int, list[FuncOp]] = {}
    for graph in npu_graphs:
        _detach_from_checkpoint(graph)
        by_binary.setdefault(to_python(graph.attributes.get(variants.BINARY)) or 0, []).append(
            graph
        )
    entries = {graph.sym_name.data: _entry(graph) for graph in variants.graphs(module)}
    jobs = []
    with progress.stage("write graphs"):
        for number, (_, graphs) in enumerate(sorted(by_binary.items()), 1):
            assert target is not None
            name = "model.bin" if len(by_binary) == 1 else _shard_name(number, len(by_binary))
            jobs.append(job := _write_graphs(graphs, target, folder, name))
            for graph, path in zip(graphs, job.graphs, strict=True):
                entry, file = entries[graph.sym_name.data], path.relative_to(folder).as_posix()
                entries[graph.sym_name.data] = attrs.evolve(entry, file=file, binary=name)
    with progress.stage("write IR and weights"):
        (folder / IR_FILE).write_text(print_module(module), encoding="utf-8")
        (folder / WEIGHTS).mkdir()
        blobs.export(blob_names(module), folder / WEIGHTS)
        if model.tokenizer:
            Tokenizer.from_blob(model.tokenizer).save(folder)
    cpu_graphs = variants.graphs(module, "cpu")
    soc = find_soc(target.soc) if target and npu_graphs else None
    manifest = Manifest(
        npuc_version=npuc.__version__,
        model=model.source,
        soc=soc.name if soc else None,
        vtcm_mb=max(o.vtcm_mb or soc.vtcm_mb for j in jobs for o in j.options) if soc else None,
        lookahead=settings.read_setting(module, settings.LOOKAHEAD, LookaheadShape),
        reports={
            name.removeprefix(settings.REPORT): to_python(value)
            for name, value in module.attributes.items()
            if name.startswith(settings.REPORT)
        },
        binaries=tuple(job.output.name for job in jobs),
        cpu=cpu_emitter.emit(cpu_graphs, folder) if cpu_graphs else None,
        graphs=entries,
        entries=tuple(e for e in entries_of(module) if any(s.entry == e.name for s in steps)),
        caches=tuple(op.describe() for op in variants.caches(module)),
        steps=steps,
    )
    if target and target.runtime == "genie":
        genie.write_configuration(manifest, folder)
    return Unfinished(folder, manifest, tuple(jobs))


def _shard_name(number: int, count: int) -> str:
    """Padded, since Genie takes shards in the order of their names."""
    return f"model_{number:0{len(str(count))}}_of_{count}.bin"


def _check_emittable(
    module: ModuleOp, graphs: list[FuncOp], target: settings.Target | None
) -> None:
    remedy = "run the pipeline that `npuc compile --print-pipeline` gives, or use `npuc compile`"
    for function in functions(module):
        name = function.sym_name.data
        if not all(map(is_static, function.args)):
            raise InputError(f"@{name} still has open rows, so it can't be emitted", help=remedy)
        if not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII):
            message = f"@{name} can't name a file: use only letters, digits, '_', '.' and '-'"
            raise InputError(at_op(function, message))
    for graph in graphs:
        if not is_lowered(graph):
            ops = [op for op in graph.body.ops if not isinstance(op, WeightOp | ReturnOp)]
            left = next((op for op in ops if op.dialect_name() != "qnn"), graph)
            cause = at_op(left, f"{left.name} in @{graph.sym_name.data} is not lowered to QNN")
            raise InputError(attrs.evolve(cause, help=(remedy,)))
    if not variants.graphs(module):
        raise InputError("the module has no graph to emit", help=remedy)
    if graphs and target is None:
        raise InputError("the module names no SoC", help="give --soc, or run set-target{soc=…}")


def _detach_from_checkpoint(graph: FuncOp) -> None:
    """Store as blobs the constants that still read a checkpoint, so that the bundle can move."""
    for op in graph.body.ops:
        for name, value in op.attributes.items():
            if isinstance(value, WeightAttr) and value.data.files():
                op.attributes[name] = WeightAttr(weights.from_array(value.data.read()))


def _entry(graph: FuncOp) -> GraphEntry:
    inputs, outputs = variants.io_names(graph)
    shapes = tuple(shape_of(argument) for argument in graph.args)
    return GraphEntry(variants.target_of(graph), tuple(inputs), tuple(outputs), shapes)


def _write_graphs(
    graphs: list[FuncOp], target: settings.Target, folder: Path, name: str
) -> BinaryJob:
    (folder / GRAPHS).mkdir(exist_ok=True)
    paths = tuple(folder / GRAPHS / f"{graph.sym_name.data}.json" for graph in graphs)
    for graph, path in zip(progress.track(graphs), paths, strict=True):
        write_graph(graph_of(graph), path)
    options = (settings.read_setting(g, settings.GRAPH_OPTIONS, GraphOptions) for g in graphs)
    nodes = sum(bool(op.operands) for graph in graphs for op in graph.body.ops)
    return BinaryJob(
        soc=target.soc,
        graphs=paths,
        options=tuple(each or GraphOptions() for each in options),
        share_weights=target.share_weights,
        blobs=tuple(sorted({blob for graph in graphs for blob in blob_names(graph)})),
        memory_bytes=finalize_memory(
            max(map(variants.constant_bytes, graphs)), len(graphs), nodes // len(graphs)
        ),
        output=folder / name,
    )
