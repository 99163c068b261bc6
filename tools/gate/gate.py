"""The accuracy gate: no compile ends with a broken model and says nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.step.simulate import logits_of
from npuc.importers.calibration import held_out_sequences
from npuc.importers.model import block_types
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError
from npuc.ir.text import weights_in
from npuc.passes.flags import flag
from npuc.passes.quant.reference import reference_of
from npuc.runtime.scoring import Score
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.compare import compare, kl_limit
from npuc.tools.diff.findings import Comparison, Divergence
from npuc.tools.diff.tracing import open_stepper
from npuc.tools.running.prompts import load_tokenizer

_TOKENS = 128
_MOST_BLAMED = 4
_NOTABLE_CLIPPING = 1e-3


@attrs.frozen
class GateOptions:
    gate: bool = flag(True, "write the bundle without scoring it against the float model")
    max_kl: float | None = flag(
        None, "the KL past which the gate fails (default 0.05, or 0.5 below W8A16)", metavar="KL"
    )

    def __attrs_post_init__(self) -> None:
        if self.max_kl is not None and not 0 < self.max_kl < 1000:
            raise InputError(f"--max-kl must be above 0 and below 1000, not {self.max_kl}")


def run_gate(bundle: Bundle, options: GateOptions) -> dict[str, Any]:
    """The report for the manifest. The bundle need not have its context binaries yet."""
    if not options.gate:
        return {"skipped": "--no-gate was given"}
    if not bundle.manifest.steps:
        return {"skipped": "the bundle holds no language model"}
    if (reference := reference_of(bundle)) is None:
        return {"skipped": "the IR records no float model to score against"}
    if missing := sorted(f for w in weights_in(reference) for f in w.files() if not f.exists()):
        raise InputError(
            f"the gate needs the float model's weights, and {missing[0]} is missing",
            help="put the checkpoint back, or add --no-gate",
        )
    with progress.stage("gate"):
        sequences, limit = held_out_tokens(bundle), options.max_kl or kl_limit(bundle, reference)
        score = _score(bundle, reference, sequences)
        if not score.kl <= limit:
            raise RefusalError(_failure(score, limit, compare(bundle, sequences[0])))
    return {
        "kl": round(score.kl, 6),
        "top1": round(score.top1, 4),
        "tokens": score.tokens,
        "max_kl": limit,
        "text": "held-out" if load_tokenizer(bundle) else "random",
        "requantized_from": block_types(reference) if bundle.manifest.binaries else [],
    }


def gate_summary(report: Mapping[str, Any]) -> str:
    """One line on what `run_gate` returned."""
    if "skipped" in report:
        return f"not checked: {report['skipped']}"
    formats = ", ".join(report["requantized_from"])
    cause = f"requantizing from {formats} cost " if formats else ""
    return (
        f"{cause}KL {report['kl']:.4f} (limit {report['max_kl']}), same top token "
        f"{report['top1']:.0%}, on {report['tokens']} {report['text']} tokens"
    )


def held_out_tokens(bundle: Bundle) -> list[list[int]]:
    """Sequences that fit the context: text that calibration never saw, or else seeded tokens."""
    if not bundle.manifest.steps:
        raise InputError(f"the bundle {bundle.path} holds graphs, but no language model to run")
    length = min(_TOKENS, bundle.manifest.context)
    if (tokenizer := load_tokenizer(bundle)) is None:
        return [np.random.RandomState(1).randint(bundle.manifest.vocabulary, size=length).tolist()]
    chosen: list[list[int]] = []
    for sequence in held_out_sequences(tokenizer, 64 * _TOKENS):
        if sum(map(len, chosen)) < _TOKENS:
            chosen.append(sequence[:length])
    return chosen


def _score(bundle: Bundle, reference: ModuleOp, sequences: list[list[int]]) -> Score:
    score = Score()
    with ExitStack() as stack, progress.listening(progress.Listener()):
        stepper = open_stepper(bundle, "twin", None, stack)
        for tokens in sequences:
            score.add(_logits(stepper, tokens), logits_of(reference, tokens), tokens)
    return score


def _logits(stepper: Stepper, tokens: list[int]) -> Array:
    """Where another target decodes, the last quarter goes through it a token at a time."""
    targets = {program.target for program in stepper.programs}
    prefilled = len(tokens) - (len(tokens) // 4 if len(targets) > 1 else 0)
    stepper.rewind(0)
    rows = [stepper.prefill(tokens[:prefilled], 0)]
    for position in range(prefilled, len(tokens)):
        rows.append(stepper.step([tokens[position]], [position], [-1], [0]))
        stepper.commit([0])
    return np.concatenate(rows)


def _failure(score: Score, limit: float, comparison: Comparison) -> Diagnostic:
    departures = comparison.departures
    blamed = departures[:_MOST_BLAMED] or comparison.noisiest(_MOST_BLAMED)
    notes = [f"{'departs' if departures else 'noisy'}: {each.describe()}" for each in blamed]
    if not departures:
        notes.insert(0, "the error is spread over the model: no one op departs")
    if len(departures) > len(blamed):
        notes.append(f"{len(departures) - len(blamed)} more ops depart")
    return Diagnostic(
        f"the compiled model is too far from the float one: KL {score.kl:.3g} is over the limit of "
        f"{limit}, and {score.top1:.0%} of {score.tokens} held-out tokens have the same top token",
        place=blamed[0].source,
        op=blamed[0].tensor,
        notes=tuple(notes),
        help=(
            *_remedies(blamed[0], stands_out=bool(departures)),
            "`npuc diff` with the same model and options plots every op's error",
            "to keep the model as it is, add --no-gate, or raise --max-kl",
        ),
    )


def _remedies(finding: Divergence, stands_out: bool) -> Iterator[str]:
    if finding.clipped > _NOTABLE_CLIPPING:
        yield (
            f"the range of {finding.clipped_in} is too narrow: calibrate on text like your prompts "
            "with --calibration FILE, or raise --calibration-tokens"
        )
    if finding.op == "llm.attention":
        yield "keep the cache in 16 bits: --kv-bits 16"
    if finding.is_coarse:
        yield "give the noisiest layers more bits, with --quant auto or a recipe file"
        yield "4-bit weights need --rounding compensated, which is the default"
    elif stands_out:
        yield f"if a plugin or an edit set the scales of {finding.tensor} or its weight, check them"
    else:
        yield "spread less error with --rounding compensated"
