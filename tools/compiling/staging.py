"""Running a pipeline with its slow passes cached, so that a compile resumes and SoCs share work."""

from __future__ import annotations

import contextvars
import json
from collections.abc import Sequence
from pathlib import Path

import attrs
import cattrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.ir import blobs, cache, progress, registry, remarks
from npuc.ir.diagnostics import Diagnostic, NpucError
from npuc.ir.pass_manager import Observer, run_pipeline
from npuc.ir.pipeline import fingerprints
from npuc.ir.text import blob_names, parse_module, print_module, weights_in
from npuc.passes.model.fit_context import FitContextPass
from npuc.tools.gate.recorder import Recorder
from npuc.tools.opt.watching import WatchOptions

# Parsing takes about this long for each op, so a result is kept only if redoing it is slower.
_PARSE_SECONDS_AN_OP = 4e-4


@attrs.frozen
class _Stage:
    text: str
    warnings: list[Diagnostic]


def content_key(module: ModuleOp) -> str:
    """Changes with the module's text, and with the contents of the files that it reads."""
    files = sorted({file for weight in weights_in(module) for file in weight.files()})
    return cache.key_of(print_module(module), *map(cache.digest_of, files))


def run_cached(module: ModuleOp, passes: Sequence[ModulePass], key: str) -> ModuleOp:
    """The pipeline's result, from the latest cached stage on. `key` is the module's content key."""
    if passes and isinstance(passes[0], FitContextPass):
        # It seldom changes anything, and the contexts that it treats alike share the rest.
        run_pipeline(module, passes[:1], [Recorder()], verify_each=False)
        passes, key = passes[1:], content_key(module)
    folder = cache.folder("stages")
    paths = [folder / f"{cache.key_of(key, each)}.json" for each in fingerprints(passes)[1:]]
    done, warnings = 0, list[Diagnostic]()
    for index in reversed(range(len(passes))):
        if found := _load(paths[index], passes[index].name):
            (module, warnings), done = found, index + 1
            break
    for warning in warnings:
        remarks.report(warning)
    outside = contextvars.copy_context()

    def overhear(diagnostic: Diagnostic) -> None:
        if not isinstance(diagnostic, cache.DamageWarning):
            warnings.append(diagnostic)
        outside.run(remarks.report, diagnostic)

    with remarks.receiving(overhear):
        # The result is always verified. Doing so after each pass is to tell which plugin broke it.
        has_plugins = any(registry.current().origin(step.name) for step in passes)
        keeper = _Keeper(paths[done:], warnings)
        run_pipeline(module, passes[done:], [Recorder(), keeper], verify_each=has_plugins)
    return module


def run_watched(module: ModuleOp, passes: Sequence[ModulePass], watch: WatchOptions) -> ModuleOp:
    """Every pass runs, whatever the cache holds."""
    with watch.watching(passes) as observers:
        run_pipeline(module, passes, [*observers, Recorder()])
    return module


def _load(path: Path, name: str) -> tuple[ModuleOp, list[Diagnostic]] | None:
    """A cached stage. One that is damaged, or whose weights have gone, is simply made again."""
    if (text := cache.read(path)) is None:
        return None
    try:
        with progress.stage(f"resume after {name}"):
            stage = cattrs.structure(json.loads(text), _Stage)
            module = parse_module(stage.text, name=str(path), is_input=False)
            for blob in blob_names(module):
                blobs.find(blob)
    except NpucError:
        return None
    return module, stage.warnings


@attrs.define
class _Keeper(Observer):
    paths: Sequence[Path]
    warnings: list[Diagnostic]
    unsaved_seconds: float = 0.0

    def after(self, index: int, step: ModulePass, module: ModuleOp, seconds: float) -> None:
        self.unsaved_seconds += seconds
        if self.unsaved_seconds > _PARSE_SECONDS_AN_OP * sum(1 for _ in module.walk()):
            warnings = [each for each in self.warnings if each.severity == "warning"]
            # Blobs may lie beside the IR file that was compiled, which can go away.
            blobs.export(blob_names(module), cache.folder("blobs"))
            stage = _Stage(print_module(module), warnings)
            cache.write(self.paths[index], json.dumps(cattrs.unstructure(stage)))
            self.unsaved_seconds = 0.0
