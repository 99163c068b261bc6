"""The HTP's `Emitter`: its graphs as QNN JSON, and the jobs that make context binaries of them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp

from npuc.dialects.llm import WeightAttr, WeightOp
from npuc.dialects.qnn.convert import graph_of, is_lowered
from npuc.dialects.qnn.json_format import read_graph, write_graph
from npuc.dialects.qnn.slots import MUX
from npuc.dialects.step import variants
from npuc.ir import cache, progress, weights
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op
from npuc.ir.syntax import to_python
from npuc.ir.text import blob_names
from npuc.targets import genie
from npuc.targets.bundle import settings
from npuc.targets.bundle.binaries import BinaryJob, Built
from npuc.targets.bundle.emitter import REMEDY
from npuc.targets.bundle.manifest import GRAPHS, Manifest
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import require_libraries
from npuc.targets.htp.memory import burden, finalize_memory
from npuc.targets.htp.records import GraphOptions
from npuc.targets.socs import find_soc


def check(module: ModuleOp, graphs: Sequence[FuncOp]) -> None:
    for graph in graphs:
        if not is_lowered(graph):
            ops = [op for op in graph.body.ops if not isinstance(op, WeightOp | ReturnOp)]
            left = next((op for op in ops if op.dialect_name() != "qnn"), graph)
            cause = at_op(left, f"{left.name} in @{graph.sym_name.data} is not lowered to QNN")
            raise InputError(attrs.evolve(cause, help=(REMEDY,)))
    _target_of(module)


def add_to(
    module: ModuleOp, graphs: Sequence[FuncOp], folder: Path, manifest: Manifest
) -> tuple[Manifest, Sequence[BinaryJob]]:
    target, by_binary = _target_of(module), dict[int, list[FuncOp]]()
    for graph in graphs:
        _detach_from_checkpoint(graph)
        number = to_python(graph.attributes.get(variants.BINARY)) or 0
        by_binary.setdefault(number, []).append(graph)
    entries, jobs = dict(manifest.graphs), []
    with progress.stage("write graphs"):
        for number, (_, shard) in enumerate(sorted(by_binary.items()), 1):
            name = "model.bin" if len(by_binary) == 1 else _shard_name(number, len(by_binary))
            jobs.append(job := _write_graphs(shard, target, folder, name))
            for path in job.graphs:
                file = path.relative_to(folder).as_posix()
                entries[path.stem] = attrs.evolve(entries[path.stem], file=file, binary=name)
    soc = find_soc(target.soc)
    manifest = attrs.evolve(
        manifest,
        soc=soc.name,
        vtcm_mb=max(each.vtcm_mb or soc.vtcm_mb for job in jobs for each in job.options),
        binaries=tuple(job.output.name for job in jobs),
        graphs=entries,
    )
    if target.runtime == "genie":
        genie.write_configuration(manifest, folder)
    return manifest, jobs


def sdk_digest() -> str:
    return cache.key_of(*map(cache.digest_of, sorted(require_libraries().glob("*QnnHtp.*"))))


def build(job: BinaryJob, path: Path, workers: ExitStack) -> Built:
    with workers.enter_context(Backend(job.soc)) as backend:
        graphs = [read_graph(file) for file in job.graphs]
        compiled = backend.compile(graphs, path, job.options, job.share_weights)
    return Built(compiled.sdk, {name: attrs.asdict(e) for name, e in compiled.estimates.items()})


def _target_of(module: ModuleOp) -> settings.Target:
    if (target := settings.read_setting(module, settings.TARGET, settings.Target)) is None:
        raise InputError("the module names no SoC", help="give --soc, or run set-target{soc=…}")
    return target


def _shard_name(number: int, count: int) -> str:
    """Padded, since Genie takes shards in the order of their names."""
    return f"model_{number:0{len(str(count))}}_of_{count}.bin"


def _detach_from_checkpoint(graph: FuncOp) -> None:
    """Store as blobs the constants that still read a checkpoint, so that the bundle can move."""
    for op in graph.body.ops:
        for name, value in op.attributes.items():
            if isinstance(value, WeightAttr) and value.data.files():
                op.attributes[name] = WeightAttr(weights.from_array(value.data.read()))


def _write_graphs(
    graphs: list[FuncOp], target: settings.Target, folder: Path, name: str
) -> BinaryJob:
    (folder / GRAPHS).mkdir(exist_ok=True)
    paths = tuple(folder / GRAPHS / f"{graph.sym_name.data}.json" for graph in graphs)
    chosen: dict[str, int] = {}
    for function, path in zip(progress.track(graphs), paths, strict=True):
        write_graph(graph := graph_of(function), path)
        muxes = (node for node in graph.nodes if node.type == MUX)
        chosen |= {each.name: each.nbytes for node in muxes for each in node.inputs[1:]}
    largest = burden(max(map(variants.constant_bytes, graphs)), sum(chosen.values()))
    options = (settings.read_setting(g, settings.GRAPH_OPTIONS, GraphOptions) for g in graphs)
    nodes = sum(bool(op.operands) for graph in graphs for op in graph.body.ops)
    return BinaryJob(
        target="npu",
        soc=target.soc,
        graphs=paths,
        options=tuple(each or GraphOptions() for each in options),
        share_weights=target.share_weights,
        blobs=tuple(sorted({blob for graph in graphs for blob in blob_names(graph)})),
        memory_bytes=finalize_memory(largest, len(graphs), nodes // len(graphs)),
        output=folder / name,
    )
