"""IR at any stage, and checkpoints, as subjects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model.entries import entries
from npuc.dialects.qnn.convert import FunctionGraph
from npuc.dialects.qnn.graph import Graph
from npuc.dialects.step import variants
from npuc.importers.hf.multimodal import ImageOptions
from npuc.importers.media import audio
from npuc.importers.model import open_model
from npuc.importers.qnn_json import export_qnn_json
from npuc.ir import progress
from npuc.ir.diagnostics import InputError
from npuc.ir.options import declared, flag_name
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.text import save_module
from npuc.passes.options import CompileOptions
from npuc.targets.socs import Soc
from npuc.tools.compiling.fitting import fitted
from npuc.tools.compiling.jobs import JobOptions
from npuc.tools.explain.sketch import is_model, sketch, treats_layers_alike
from npuc.tools.explain.subject import Subject, is_json, only_graph

_LAYERS = 2


def module_subject(source: str | Path, soc: Soc, flags: Mapping[str, Any]) -> Subject:
    of_images = {name: flags[name] for name in declared(ImageOptions) if name in flags}
    with ImageOptions(**of_images).applied():
        opened, scope = open_model(source), ""
    others = {name: value for name, value in flags.items() if name not in of_images}
    options = CompileOptions.from_flags(soc=soc.name, **others)
    if not isinstance(opened, ModuleOp) and opened.config != opened.config.without_images():
        options = fitted(opened.config, options, JobOptions())
    if not isinstance(opened, ModuleOp) and treats_layers_alike(options):
        layers, opened = opened.config.layers, opened.first_layers(_LAYERS)
        if layers > (kept := opened.config.layers):
            scope = f", on {kept} of its {layers} layers, which are alike"
    module = opened if isinstance(opened, ModuleOp) else opened.to_module(str(source))
    is_whole, is_made_up = is_model(module), False
    with progress.stage("lower"):
        if audio.port_in(entries(module)):
            options = options.for_speech(ModelInfo.of(module).longest_context or options.context)
        if is_whole:
            is_made_up = sketch(module, options)
        elif flags:
            raise InputError(f"{flag_name(next(iter(flags)))} applies only to a whole model")
        else:
            run_pipeline(module, "expand-ops,lower-to-qnn")
    lowered = [FunctionGraph(function) for function in variants.graphs(module, "npu")]

    def save(repaired: Sequence[Graph], output: Path) -> None:
        if is_made_up:
            raise InputError(
                f"{source} has not been calibrated, so there is nothing to write",
                help="`npuc compile` makes these repairs itself",
            )
        for each, graph in zip(lowered, repaired, strict=True):
            each.update(graph)
        if is_json(output):
            only_graph(repaired, output)
            export_qnn_json(lowered[0].function, output)
        else:
            save_module(module, output)

    return Subject([each.graph for each in lowered], save, is_whole, is_made_up, scope)
