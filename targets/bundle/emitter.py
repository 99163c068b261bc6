"""Writes a lowered module as a bundle. It decides nothing: every choice is in the IR."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

import npuc
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model.entries import entries as entries_of
from npuc.dialects.step import variants
from npuc.dialects.step.lookahead import LookaheadShape
from npuc.dialects.step.ops import HeldOp, buffer_of
from npuc.dialects.step.program import Buffer
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import blobs, progress
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_python
from npuc.ir.tensors import is_static, shape_of
from npuc.ir.text import blob_names, print_module
from npuc.targets.bundle import settings
from npuc.targets.bundle.binaries import BinaryJob, Built
from npuc.targets.bundle.manifest import (
    DRAFT,
    IR_FILE,
    WEIGHTS,
    Bundle,
    GraphEntry,
    Manifest,
)
from npuc.targets.bundle.programs import step_programs
from npuc.targets.parts import NAMES, part

REMEDY = "run the pipeline that `npuc compile --print-pipeline` gives, or use `npuc compile`"


class Emitter(Protocol):
    """A target's `emitter` module. It is given the graphs that are placed on that target."""

    def check(self, module: ModuleOp, graphs: Sequence[FuncOp]) -> None:
        """Refuse graphs that are not ready, before anything is written."""

    def add_to(
        self, module: ModuleOp, graphs: Sequence[FuncOp], folder: Path, manifest: Manifest
    ) -> tuple[Manifest, Sequence[BinaryJob]]:
        """Write its files. Gives the manifest with its own fields, and what is left to build."""


@attrs.frozen
class Unfinished:
    """A bundle's folder with all but its context binaries and its manifest."""

    folder: Path
    manifest: Manifest
    jobs: tuple[BinaryJob, ...]
    draft: Unfinished | None = None

    def with_draft(self, module: ModuleOp) -> Unfinished:
        (folder := self.folder / DRAFT).mkdir()
        name = to_python(module.attributes.get(settings.DRAFT))
        draft = begin_bundle(module, folder)
        # Its manifest goes to a device as it is, so it names none of the host's files.
        draft = attrs.evolve(draft, manifest=attrs.evolve(draft.manifest, model=None))
        return attrs.evolve(self, draft=draft).reporting({DRAFT: {"model": name}})

    @property
    def all_jobs(self) -> tuple[BinaryJob, ...]:
        return (*self.jobs, *(self.draft.jobs if self.draft else ()))

    def preview(self) -> Bundle:
        """The folder as a bundle that the twin and the CPU can already run."""
        if self.draft:
            self.draft.preview()
        self.manifest.write(self.folder)
        return Bundle.open(self.folder)

    def reporting(self, added: dict[str, Any]) -> Unfinished:
        reports = self.manifest.reports | added
        return attrs.evolve(self, manifest=attrs.evolve(self.manifest, reports=reports))

    def finish(self, results: Sequence[Built]) -> None:
        """Write the manifest, once all the jobs have run."""
        if self.draft:
            self.draft.finish(results[len(self.jobs) :])
        results = results[: len(self.jobs)]
        estimates = {name: each for r in results for name, each in r.estimates.items()}
        reports = self.manifest.reports | ({"estimates": estimates} if estimates else {})
        sdk = results[0].sdk if results else None
        attrs.evolve(self.manifest, sdk=sdk, reports=reports).write(self.folder)


def begin_bundle(module: ModuleOp, folder: Path) -> Unfinished:
    """Fill an empty folder. The module is not needed afterwards, so its memory can go."""
    _check_emittable(module)
    parts: list[tuple[Emitter, list[FuncOp]]] = [
        (part(name, "targets", "emitter"), graphs)
        for name in NAMES
        if (graphs := variants.graphs(module, name))
    ]
    for emitter, graphs in parts:
        emitter.check(module, graphs)
    model, steps, jobs = ModelInfo.of(module), step_programs(module), list[BinaryJob]()
    if model.tokenizer:
        Tokenizer.from_blob(model.tokenizer).save(folder)
    manifest = Manifest(
        npuc_version=npuc.__version__,
        model=model.source,
        lookahead=settings.read_setting(module, settings.LOOKAHEAD, LookaheadShape),
        reports={
            name.removeprefix(settings.REPORT): to_python(value)
            for name, value in module.attributes.items()
            if name.startswith(settings.REPORT)
        },
        graphs={graph.sym_name.data: _entry(graph) for graph in variants.graphs(module)},
        entries=tuple(e for e in entries_of(module) if any(s.entry == e.name for s in steps)),
        caches=tuple(op.describe() for op in variants.caches(module)),
        held=_held_in(module),
        steps=steps,
    )
    for emitter, graphs in parts:
        manifest, more = emitter.add_to(module, graphs, folder, manifest)
        jobs += more
    with progress.stage("write IR and weights"):
        (folder / IR_FILE).write_text(print_module(module), encoding="utf-8")
        (folder / WEIGHTS).mkdir()
        blobs.export(blob_names(module), folder / WEIGHTS)
    return Unfinished(folder, manifest, tuple(jobs))


def _check_emittable(module: ModuleOp) -> None:
    for function in functions(module):
        name = function.sym_name.data
        if not all(map(is_static, function.args)):
            raise InputError(f"@{name} still has open rows, so it can't be emitted", help=REMEDY)
        if not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII):
            message = f"@{name} can't name a file: use only letters, digits, '_', '.' and '-'"
            raise InputError(at_op(function, message))
    if not variants.graphs(module):
        raise InputError("the module has no graph to emit", help=REMEDY)


def _held_in(module: ModuleOp) -> dict[str, Buffer]:
    types: dict[str, Buffer] = {}
    for op in (op for op in module.walk() if isinstance(op, HeldOp)):
        if types.setdefault(op.tensor.data, buffer_of(op.result)) != buffer_of(op.result):
            raise InputError(at_op(op, f"the held tensor {op.tensor.data} has two types"))
    return types


def _entry(graph: FuncOp) -> GraphEntry:
    inputs, outputs = variants.io_names(graph)
    shapes = tuple(shape_of(argument) for argument in graph.args)
    return GraphEntry(variants.target_of(graph), tuple(inputs), tuple(outputs), shapes)
