"""Holding the entries that read whole texts to the float model, and those that read their state."""

from __future__ import annotations

from typing import Any

import numpy as np

from npuc.dialects.model.ports import Entry, Text
from npuc.dialects.step.program import Program
from npuc.dialects.step.simulate import Simulation
from npuc.importers.media import audio
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic, RefusalError
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.measures import measure_of
from npuc.tools.diff.tracing import run_whole
from npuc.tools.diff.visits import run_visits
from npuc.tools.gate import blame
from npuc.tools.gate.floats import TextSupply, kl_by_row
from npuc.tools.gate.generation import Standard, TooCoarseError
from npuc.tools.gate.history import UNTRACKED
from npuc.tools.gate.schedule import schedule
from npuc.tools.gate.whole_floats import (
    FEWEST_TOKENS,
    HeldOutTexts,
    distance_of_whole_texts,
    float_rows,
)
from npuc.tools.running.prompts import load_tokenizer

_ONE_TEXT = 4  # times the limit on a step's mean
_REMEDIES = (
    "try more bits, with --quant w8a16 or --kv-bits 16, or your own text, with --calibration",
    "to keep the bundle as it is, raise --max-kl",
)


def hold_whole_texts(
    bundle: Bundle, stepper: Stepper, entry: Entry, standard: Standard
) -> dict[str, Any]:
    """The figures for the gate's report. Each step takes its texts packed, as in use."""
    steps, tokenizer = bundle.manifest.steps_of(entry), load_tokenizer(bundle)
    supply, share = HeldOutTexts(tokenizer, entry), standard.tokens // len(steps)
    pairs = [(s, t) for s in steps for t in supply.take(max(share, FEWEST_TOKENS), s.rows)]
    texts, names = [text for _, text in pairs], np.array([step.name for step, _ in pairs])
    with progress.stage("gate"):
        request = Simulation(standard.model)
        start_request(bundle, stepper, request)
        with progress.part(0, 0.6):
            exact = float_rows(standard.model, entry.name, texts, request)
        with progress.part(0.6, 1):
            by_step = (
                run_whole(stepper, step, [text for its, text in pairs if its is step])
                for step in progress.track(steps)
            )
            found = np.concatenate([*by_step])
    measure = measure_of(entry)
    distances = measure.distances(found, exact) + standard.moved
    means = {step.name: float(distances[names == step.name].mean()) for step in steps}
    worst = int(distances.argmax())
    if max(*means.values(), distances[worst] / _ONE_TEXT) > standard.limit:
        place = f"a text of {len(texts[worst].tokens)} tokens in {names[worst]}"
        raise _refusal(entry, standard, means, f"the furthest is {place}: {distances[worst]:.3g}")
    figures = measure.figures(found, exact) | {"distance": float(distances.mean())}
    return {name: round(figure, 6) for name, figure in figures.items()} | {
        "texts": len(texts),
        "tokens": sum(len(text.tokens) for text in texts),
        "text": "held-out" if tokenizer else "random",
        "steps": {name: {"distance": round(mean, 6)} for name, mean in means.items()},
    }


def hold_requests(bundle: Bundle, stepper: Stepper, standard: Standard) -> dict[str, Any]:
    """For generation from another entry's state: each step that writes it starts a request.

    So does each held-out recording, and the text that is scored is then its transcript.
    """
    tokenizer = load_tokenizer(bundle)
    known = audio.replies(bundle.manifest.entries, tokenizer, held_out=True)[::-1]
    turns = max(1, len(_writing_steps(bundle)), len(known))
    supply, same_top = TextSupply(tokenizer, stepper.vocabulary), list[bool]()
    by_step = dict[tuple[str, int], list[float]]()
    readings = schedule(stepper.programs, standard.tokens // turns, bundle.manifest.context)
    with progress.stage("gate"):
        for turn in progress.track(range(turns)):
            start_request(bundle, stepper, request := Simulation(standard.model), turn)
            for number, reading in enumerate(readings):
                tokens = supply.take(reading.tokens)
                if known:
                    tokens = (known[turn % len(known)][number % 2] + tokens)[: reading.tokens]
                exact = request.logits(tokens)
                for visit, logits in run_visits(stepper, reading.visits, Text(tokens)):
                    kls = kl_by_row(logits, exact[visit.rows]) + standard.moved
                    by_step.setdefault((visit.program.name, turn), []).extend(kls)
                    same_top += list(logits.argmax(axis=1) == exact[visit.rows].argmax(axis=1))
    worst = {name: 0.0 for name, _ in by_step}
    for (name, _), each in by_step.items():
        worst[name] = max(worst[name], float(np.mean(each)))
    if not (kl := max(worst.values())) <= standard.limit:
        message = f"the gate found KL {kl:.3g}, which is over its limit of {standard.limit}"
        raise RefusalError(Diagnostic(message, notes=(_listed(worst),), help=_REMEDIES))
    return {
        "kl": round(float(np.concatenate([*by_step.values()]).mean()), 6),
        "top1": round(float(np.mean(same_top)), 4),
        "tokens": len(same_top),
        "text": "held-out" if tokenizer else "random",
        "steps": {name: {"kl": round(each, 6)} for name, each in worst.items()},
    }


def start_request(
    bundle: Bundle, stepper: Stepper, request: Simulation | None = None, turn: int = 0
) -> None:
    """Run each entry that gives state, on one of its steps, with a text that leaves spare rows."""
    for entry in (entry for entry in bundle.manifest.entries if entry.gives_state):
        step = (steps := bundle.manifest.steps_of(entry))[turn % len(steps)]
        supply = HeldOutTexts(load_tokenizer(bundle), entry)
        texts = supply.take(FEWEST_TOKENS, max(3 * step.rows // 4, min(step.rows, 4)))
        text = texts[-1 - (turn // len(steps)) % len(texts)]
        run_whole(stepper, step, [text])
        if request:
            request.read(entry.name, text)


def run_each_whole_step(bundle: Bundle, stepper: Stepper) -> None:
    """For the sake of whatever watches the twin."""
    for entry in sorted(bundle.manifest.entries, key=lambda entry: not entry.gives_state):
        supply = HeldOutTexts(load_tokenizer(bundle), entry)
        for step in () if entry.generates else bundle.manifest.steps_of(entry):
            run_whole(stepper, step, supply.take(FEWEST_TOKENS, step.rows)[-1:])


def _writing_steps(bundle: Bundle) -> list[Program]:
    writers = {entry.name for entry in bundle.manifest.entries if entry.gives_state}
    return [step for step in bundle.manifest.steps if step.entry in writers]


def _listed(by_step: dict[str, float]) -> str:
    return "by step: " + ", ".join(f"{name} {each:.3g}" for name, each in by_step.items())


def _refusal(entry: Entry, standard: Standard, means: dict[str, float], note: str) -> RefusalError:
    worst, history, limit = max(means.values()), standard.history, standard.limit
    if history and len(history.snapshots) > 1:
        with progress.stage("find why the gate failed"):
            distance = distance_of_whole_texts(standard.model, entry.first.longest or 1)
            culprit = history.culprit(distance, limit / 2)
        if culprit and culprit != UNTRACKED:
            return RefusalError(blame.moved_by(culprit, worst, limit, "distance"))
    if standard.has_bits_to_spare:
        return TooCoarseError(max(worst, limit), limit, "distance")
    message = (
        f"the gate found the {entry.outputs[0].kind}s too far from the float model's: a step's "
        f"distance may be {limit}, and one text's {_ONE_TEXT * limit:.3g}"
    )
    notes = (_listed(means), note, "a distance of 1 is as wrong as another text's result")
    looking = "`npuc diff MODEL`, with the same options, names the first op that departs"
    return RefusalError(Diagnostic(message, notes=notes, help=(looking, *_REMEDIES)))
