"""The accuracy gate: no compile ends with a broken model and says nothing."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects import blocks
from npuc.dialects.step.simulate import logits_of
from npuc.importers.calibration import held_out_sequences
from npuc.importers.model import block_types
from npuc.ir import progress
from npuc.ir.diagnostics import InputError, RefusalError
from npuc.ir.options import option
from npuc.ir.text import weights_in
from npuc.passes.quant.reference import reference_of
from npuc.runtime.scoring import Score
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.binaries import BinaryJob
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.compare import kl_limit
from npuc.tools.diff.tracing import open_stepper
from npuc.tools.diff.visits import in_turn, run_visits
from npuc.tools.gate.blame import Trial, failure, moved_by
from npuc.tools.gate.emulation import EmulatorCheck
from npuc.tools.gate.floats import distance_from
from npuc.tools.gate.history import History
from npuc.tools.running.prompts import load_tokenizer

_TOKENS = 128
# A step's few tokens settle it only if its KL is well away from the limit.
_SURELY_SOUND, _SURELY_BROKEN = 0.5, 4.0
_MOST_TOKENS = 4 * _TOKENS


@attrs.frozen
class GateOptions:
    gate: bool = option(True, "write the bundle without scoring it against the float model")
    max_kl: float | None = option(
        None,
        "the KL past which the gate fails (default 0.05, or 0.5 with 4-bit weights or 8-bit "
        "activations)",
        metavar="KL",
    )
    emulator_check: Literal["none", "sample", "all"] | None = option(
        None,
        "how much of Qualcomm's build to run on its emulator, against the twin (default: sample, "
        "which is the embedding, a layer of each kind and the LM head; none under --no-gate)",
    )

    def __attrs_post_init__(self) -> None:
        if self.max_kl is not None and not 0 < self.max_kl < 1000:
            raise InputError(f"--max-kl must be above 0 and below 1000, not {self.max_kl}")


def run_gate(
    bundle: Bundle, jobs: Sequence[BinaryJob], options: GateOptions, history: History | None
) -> dict[str, Any]:
    """The reports for the manifest, by name. The jobs need not have made their binaries yet."""
    if not bundle.manifest.steps:
        return {"gate": {"skipped": "the bundle holds no language model"}}
    reference = None
    if options.gate:
        reference = history.model() if history else reference_of(bundle)
    extent = options.emulator_check or ("sample" if options.gate else "none")
    why = (
        "the IR records no float model to score against" if options.gate else "--no-gate was given"
    )
    reports: dict[str, Any] = {"gate": {"skipped": why}}
    with ExitStack() as stack:
        check = EmulatorCheck(bundle, jobs, extent)
        if reference or check.parts:
            with progress.stage("gate"):
                stepper = open_stepper(bundle, "twin", check, stack, check.load)
                if reference:
                    reports["gate"] = _hold_to_limit(bundle, stepper, history, reference, options)
                else:
                    _score(bundle, stepper, None, 0)
    return reports | ({"emulator": check.run()} if jobs else {})


def gate_summary(report: Mapping[str, Any]) -> str:
    """One line on the report named "gate"."""
    if "skipped" in report:
        return f"not checked: {report['skipped']}"
    formats = ", ".join(report["requantized_from"])
    cause = f"requantizing from {formats} cost " if formats else ""
    return (
        f"{cause}KL {report['kl']:.4f} (limit {report['max_kl']}), same top token "
        f"{report['top1']:.0%}, on {report['tokens']} {report['text']} tokens"
    )


def gate_lines(report: Mapping[str, Any]) -> list[str]:
    steps = ", ".join(f"{name} {each['kl']:.4f}" for name, each in report.get("steps", {}).items())
    changers = ", ".join(report.get("changed_by", ()))
    return [
        gate_summary(report),
        *([f"against the model as changed by {changers}"] if changers else []),
        *([f"by step: {steps}"] if steps else []),
    ]


def held_out_tokens(bundle: Bundle) -> list[list[int]]:
    """Sequences that fit the context: text that calibration never saw, or else seeded tokens."""
    if not bundle.manifest.steps:
        raise InputError(f"the bundle {bundle.path} holds graphs, but no language model to run")
    length, vocabulary = min(_TOKENS, bundle.manifest.context), bundle.manifest.vocabulary
    if (tokenizer := load_tokenizer(bundle)) is None:
        shape = (-(-_MOST_TOKENS // length), length)
        return list(np.random.RandomState(1).randint(vocabulary, size=shape).tolist())
    sequences = held_out_sequences(tokenizer, 64 * _TOKENS)
    opening = tokenizer.encode("")[: length - 1]
    starts = range(length, max(map(len, sequences)), length)
    later = ([*opening, *each[at:]] for at in starts for each in sequences if at < len(each))
    return [each[:length] for each in (*sequences, *later)]


@attrs.define
class _Scores:
    whole: Score = attrs.Factory(Score)
    by_step: dict[str, Score] = attrs.Factory(lambda: defaultdict(Score))
    """In the order of their first runs."""
    trials: list[Trial] = attrs.Factory(list)


def _hold_to_limit(
    bundle: Bundle,
    stepper: Stepper,
    history: History | None,
    reference: ModuleOp,
    options: GateOptions,
) -> dict[str, Any]:
    if missing := sorted(f for w in weights_in(reference) for f in w.files() if not f.exists()):
        raise InputError(
            f"the gate needs the float model's weights, and {missing[0]} is missing",
            help="put the checkpoint back, or add --no-gate",
        )
    limit = options.max_kl or kl_limit(bundle, reference_of(bundle))
    earlier = dict(history.moved if history else ())
    if (moved := sum(earlier.values())) > limit:
        raise RefusalError(moved_by(max(earlier, key=earlier.__getitem__), moved, limit))
    scores = _score(bundle, stepper, reference, limit)
    if not (worst := np.max([score.kl for score in scores.by_step.values()]) + moved) <= limit:
        early = history.before_rounding() if history else None
        if early and (culprit := early.culprit(distance_from(reference), limit / 2)):
            raise RefusalError(moved_by(culprit, worst, limit))
        raise RefusalError(failure(bundle, scores.by_step, scores.trials, limit - moved))

    def figures(score: Score) -> dict[str, Any]:
        return {
            "kl": round(score.kl + moved, 6),
            "top1": round(score.top1, 4),
            "tokens": score.tokens,
        }

    return figures(scores.whole) | {
        "max_kl": limit,
        "changed_by": list(history.changed_by if history else ()),
        "text": "held-out" if load_tokenizer(bundle) else "random",
        "requantized_from": [
            kind
            for kind in block_types(reference)
            if bundle.manifest.binaries or kind.lower() not in blocks.FORMATS
        ],
        "steps": {name: figures(score) for name, score in scores.by_step.items()},
    }


def _score(bundle: Bundle, stepper: Stepper, reference: ModuleOp | None, limit: float) -> _Scores:
    """Run every step, and go on with more text while one of them is near the limit."""
    scores, seen = _Scores(), set[str]()
    for tokens in itertools.cycle(held_out_tokens(bundle)):
        visits = in_turn(stepper.programs, len(tokens), seen)
        is_new = not seen >= (names := {visit.program.name for visit in visits})
        if not is_new and (reference is None or _is_settled(scores, limit)):
            return scores
        seen |= names
        with progress.stage("run in float"):
            exact = logits_of(reference, tokens) if reference else None
        with progress.stage("run on the twin"):
            for visit, logits in run_visits(stepper, visits, tokens):
                if exact is not None:
                    alone = Score()
                    for score in (alone, scores.whole, scores.by_step[visit.program.name]):
                        score.add(logits, exact[visit.rows], tokens[visit.rows])
                    scores.trials.append(Trial(tokens, visits, visit, alone.kl))
    raise AssertionError("there is always held-out text")


def _is_settled(scores: _Scores, limit: float) -> bool:
    worst = np.max([score.kl for score in scores.by_step.values()]) / limit
    is_near = _SURELY_SOUND < worst < _SURELY_BROKEN
    return scores.whole.tokens >= (_MOST_TOKENS if is_near else _TOKENS)
