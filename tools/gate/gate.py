"""The accuracy gate: no compile ends with a broken model and says nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import attrs
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects import blocks
from npuc.dialects.model.ports import Logits
from npuc.importers.examples import Example, read_examples, split_examples
from npuc.importers.model import block_types
from npuc.ir import progress
from npuc.ir.diagnostics import InputError, RefusalError
from npuc.ir.options import option
from npuc.passes.quant.reference import reference_of
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.binaries import BinaryJob
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.compare import usual_limit
from npuc.tools.diff.tracing import open_stepper
from npuc.tools.gate.blame import moved_by
from npuc.tools.gate.emulation import EmulatorCheck
from npuc.tools.gate.floats import require_weights
from npuc.tools.gate.generation import Standard, hold_generation, run_each_step
from npuc.tools.gate.history import History
from npuc.tools.gate.images import hold_images
from npuc.tools.gate.schedule import MOST_TOKENS
from npuc.tools.gate.whole_texts import hold_requests, hold_whole_texts, run_each_whole_step
from npuc.tools.running.examples import ExampleScores

_FIGURES = {"cosine": "mean cosine", "least_cosine": "least", "spearman": "Spearman's correlation"}


@attrs.frozen
class GateOptions:
    gate: bool = option(True, "write the bundle without scoring it against the float model")
    max_kl: float | None = option(
        None,
        "the KL past which the gate fails (default 0.05; 0.2 with 4-bit weights; 0.5 with 8-bit "
        "activations), or an embedder's or a reranker's distance (default 0.4 of those)",
        metavar="KL",
    )
    gate_tokens: int = option(
        1024, "the fewest tokens that the gate scores", metavar="N", least=1, most=MOST_TOKENS
    )
    examples: Path | None = option(
        None,
        "your own task, as chats or as prompts with completions: calibrate on half of them, and "
        "gate on the rest",
        metavar="FILE.jsonl",
    )
    emulator_check: Literal["none", "sample", "all"] | None = option(
        None,
        "how much of Qualcomm's build to run on its emulator, against the twin (default: sample, "
        "which is the embedding, a layer of each kind and the LM head; none under --no-gate)",
    )
    has_bits_to_spare: bool = False
    """Whether the compile can answer a `TooCoarseError` by trying again."""

    def __attrs_post_init__(self) -> None:
        if self.max_kl is not None and not 0 < self.max_kl < 1000:
            raise InputError(f"--max-kl must be above 0 and below 1000, not {self.max_kl}")

    def held_out_examples(self) -> list[Example]:
        return split_examples(read_examples(Path(self.examples)))[1] if self.examples else []


def run_gate(
    bundle: Bundle, jobs: Sequence[BinaryJob], options: GateOptions, history: History | None
) -> dict[str, Any]:
    """The reports for the manifest, by name. The jobs need not have made their binaries yet."""
    if not bundle.manifest.steps:
        return {"gate": {"skipped": "the bundle declares no entry, only graphs"}}
    model = None
    if options.gate:
        model = history.model() if history else reference_of(bundle)
    extent = options.emulator_check or ("sample" if options.gate else "none")
    why = (
        "the IR records no float model to score against" if options.gate else "--no-gate was given"
    )
    reports: dict[str, Any] = {"gate": {"skipped": why}}
    with ExitStack() as stack:
        check = EmulatorCheck(bundle, jobs, extent)
        if model or check.parts:
            stepper = open_stepper(bundle, "twin", check, stack, check.load)
            if model:
                reports["gate"] = _hold_to_limit(bundle, stepper, model, history, options)
            else:
                with progress.stage("run on the twin"):
                    run_each_whole_step(bundle, stepper)
                    if stepper.programs:
                        run_each_step(bundle, stepper)
    return reports | ({"emulator": check.run()} if jobs else {})


def _hold_to_limit(
    bundle: Bundle, stepper: Stepper, model: ModuleOp, history: History | None, options: GateOptions
) -> dict[str, Any]:
    require_weights(model, "put the checkpoint back for the gate, or add --no-gate")
    examples, can_retry = options.held_out_examples(), options.has_bits_to_spare
    manifest, reference, reports = bundle.manifest, reference_of(bundle), {}
    has_requests = any(entry.gives_state for entry in manifest.entries)
    if examples and (has_requests or not stepper.programs):
        message = "--examples is for a model that generates from a prompt alone"
        raise InputError(message, help="give your own text with --calibration")
    for entry in sorted((x for x in manifest.entries if x.outputs), key=lambda x: x.gives_rows):
        limit = options.max_kl or usual_limit(entry, bundle, reference)
        standard = Standard(model, history, limit, options.gate_tokens, examples, can_retry)
        measure = "KL" if entry.generates or entry.gives_rows else "distance"
        if history and standard.moved > limit:
            raise RefusalError(moved_by(history.furthest(), standard.moved, limit, measure))
        if entry.gives_rows:
            report = hold_images(bundle, stepper, entry, standard)
        elif not entry.generates:
            report = hold_whole_texts(bundle, stepper, entry, standard)
        elif entry == manifest.entry_giving(Logits):
            report = (hold_requests if has_requests else hold_generation)(bundle, stepper, standard)
        else:
            raise InputError(f"'{entry.name}' is a second entry that generates, which cannot run")
        reports[entry.name] = report | {f"max_{measure.lower()}": limit}
    if not reports:
        return {"skipped": "no entry gives a result"}
    first = reports.pop(next(iter(reports))) | ({"other_entries": reports} if reports else {})
    return first | {
        "changed_by": list(history.changed_by if history else ()),
        "requantized_from": [
            kind
            for kind in block_types(model)
            if bundle.manifest.binaries or kind.lower() not in blocks.FORMATS
        ],
    }


def gate_summary(report: Mapping[str, Any]) -> str:
    """One line on the report named "gate"."""
    if "skipped" in report:
        return f"not checked: {report['skipped']}"
    formats = ", ".join(report.get("requantized_from", ()))
    cause = f"requantizing from {formats} cost " if formats else ""
    if "distance" in report:
        known = (f", {word} {report[key]:.4f}" for key, word in _FIGURES.items() if key in report)
        return (
            f"{cause}distance {report['distance']:.4f} (limit {report['max_distance']})"
            f"{''.join(known)}, on {report['texts']} {report['text']} texts"
        )
    about = f" about {report['pictures']} pictures" if "pictures" in report else ""
    return (
        f"{cause}KL {report['kl']:.4f} (limit {report['max_kl']}), same top token "
        f"{report['top1']:.0%}, on {report['tokens']} {report['text']} tokens{about}"
    )


def gate_lines(report: Mapping[str, Any]) -> list[str]:
    steps, stretches = report.get("steps", {}).items(), report.get("positions", ())
    details = {
        "against the model as changed by": report.get("changed_by", ()),
        "by step:": [f"{name} {each.get('kl', each.get('distance')):.4f}" for name, each in steps],
        "by position:": [f"{each['first']}-{each['last']} {each['kl']:.4f}" for each in stretches],
    }
    if ties := report.get("near_ties"):
        title = f"judged with near ties broken alike, in {ties['share']:.1%} of routers' choices:"
        details[title] = [f"KL {ties['kl']:.4f}"]
    if "examples" in report:
        details["held-out examples:"] = [ExampleScores(**report["examples"]).summary()]
    lines = (f"{title} {', '.join(items)}" for title, items in details.items() if items)
    others = report.get("other_entries", {}).items()
    return [gate_summary(report), *lines, *(f"{name}: {gate_summary(x)}" for name, x in others)]
