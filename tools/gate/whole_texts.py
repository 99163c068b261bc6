"""Holding the entries that read whole texts to the float model, and those that read their state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model import ports
from npuc.dialects.model.entries import entries
from npuc.dialects.model.ports import Entry
from npuc.dialects.step.ops import MaskOp
from npuc.dialects.step.program import Program
from npuc.dialects.step.simulate import Simulation
from npuc.dialects.step.variants import variant_of
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.whole_texts import whole_texts
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, RefusalError
from npuc.ir.rewriting import returned
from npuc.passes.quant.sweep import Sweep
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
from npuc.tools.running.prompts import load_tokenizer

_FEWEST_TOKENS = 256  # for a step, which then gets a dozen texts
_ONE_TEXT = 4  # times the limit on a step's mean
_REMEDIES = (
    "try more bits, with --quant w8a16 or --kv-bits 16, or your own text, with --calibration",
    "to keep the bundle as it is, raise --max-kl",
)


class HeldOutTexts:
    """Texts that calibration never saw, cut to fit an entry. With no tokenizer they are seeded."""

    def __init__(self, tokenizer: Tokenizer | None, entry: Entry) -> None:
        self._tokenizer, self._entry = tokenizer, entry
        self._supply = TextSupply(tokenizer, entry.tokens.size or (1 << 31 if tokenizer else 2))

    def take(self, tokens: int, longest: int) -> list[ports.Text]:
        """About so many tokens in short texts, and last a text that is the `longest`."""
        sequence = self._supply.take(tokens)
        if self._tokenizer:
            return whole_texts(self._tokenizer, self._entry, [sequence], longest)
        short = (sequence[at : at + min(longest, 8 + at % 13)] for at in range(0, tokens, 20))
        return [*map(ports.Text, (*short, self._supply.take(longest)))]


def hold_whole_texts(
    bundle: Bundle, stepper: Stepper, entry: Entry, standard: Standard
) -> dict[str, Any]:
    """The figures for the gate's report. Each step takes its texts packed, as in use."""
    steps, tokenizer = bundle.manifest.steps_of(entry), load_tokenizer(bundle)
    supply, share = HeldOutTexts(tokenizer, entry), standard.tokens // len(steps)
    pairs = [(s, t) for s in steps for t in supply.take(max(share, _FEWEST_TOKENS), s.rows)]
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
    """For generation from another entry's state: each step that writes it starts a request."""
    tokenizer, turns = load_tokenizer(bundle), max(1, len(_writing_steps(bundle)))
    supply, by_step, same_top = TextSupply(tokenizer, stepper.vocabulary), {}, list[bool]()
    readings = schedule(stepper.programs, standard.tokens // turns, bundle.manifest.context)
    with progress.stage("gate"):
        for turn in progress.track(range(turns)):
            start_request(bundle, stepper, request := Simulation(standard.model), turn)
            for reading in readings:
                exact = request.logits(tokens := supply.take(reading.tokens))
                for visit, logits in run_visits(stepper, reading.visits, tokens):
                    kl = kl_by_row(logits, exact[visit.rows]) + standard.moved
                    by_step.setdefault((visit.program.name, turn), list[float]()).extend(kl)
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
        text = supply.take(_FEWEST_TOKENS, max(3 * step.rows // 4, min(step.rows, 4)))[-1]
        run_whole(stepper, step, [text])
        if request:
            request.read(entry.name, text)


def run_each_whole_step(bundle: Bundle, stepper: Stepper) -> None:
    """For the sake of whatever watches the twin."""
    for entry in sorted(bundle.manifest.entries, key=lambda entry: not entry.gives_state):
        supply = HeldOutTexts(load_tokenizer(bundle), entry)
        for step in () if entry.generates else bundle.manifest.steps_of(entry):
            run_whole(stepper, step, supply.take(_FEWEST_TOKENS, step.rows)[-1:])


def float_rows(
    model: ModuleOp, name: str, texts: Sequence[ports.Text], request: Simulation | None = None
) -> Array:
    """What a caller would get for each text. If it can, it reads each weight once for them all."""
    request = request or Simulation(model)
    entry, (function, *_) = next(each for each in entries(model).items() if each[0].name == name)
    if variant_of(function) or any(isinstance(op, MaskOp) for op in function.body.ops):
        return entry.outputs[0].finished(np.stack([request.read(name, text) for text in texts]))
    samples = [entry.arguments(attrs.evolve(text, state=request.state)) for text in texts]
    sweep, rows = Sweep(function, samples), list[Array]()
    for op in sweep.ops():
        sweep.run(op)
        if (output := returned(function).operands[0]) in op.results:
            rows = sweep[output]
    return entry.outputs[0].finished(np.concatenate(rows))


def distance_of_whole_texts(model: ModuleOp, most: int = 128) -> Callable[[ModuleOp], float]:
    """How far another form of the model is from it, in the entry where that is furthest."""
    blob = ModelInfo.of(model).tokenizer
    tokenizer, texts = Tokenizer.from_blob(blob) if blob else None, dict[Entry, list[ports.Text]]()
    for entry in entries(model):
        longest = min(entry.tokens.longest or most, most)
        texts[entry] = HeldOutTexts(tokenizer, entry).take(_FEWEST_TOKENS, longest)

    def outputs(module: ModuleOp) -> Iterator[tuple[Entry, Array]]:
        request = Simulation(module)
        for entry in sorted(texts, key=lambda entry: not entry.gives_state):
            if entry.gives_state:
                request.read(entry.name, texts[entry][-1])
            elif entry.generates:
                yield entry, request.logits(texts[entry][-1].tokens)
            else:
                yield entry, float_rows(module, entry.name, texts[entry], request)

    exact = dict(outputs(model))

    def distance(module: ModuleOp) -> float:
        return max(
            float((kl_by_row if e.generates else measure_of(e).distances)(rows, exact[e]).mean())
            for e, rows in outputs(module)
        )

    return distance


def _writing_steps(bundle: Bundle) -> list[Program]:
    writers = {entry.name for entry in bundle.manifest.entries if entry.gives_state}
    return [step for step in bundle.manifest.steps if step.entry in writers]


def _listed(by_step: dict[str, float]) -> str:
    return "by step: " + ", ".join(f"{name} {each:.3g}" for name, each in by_step.items())


def _refusal(entry: Entry, standard: Standard, means: dict[str, float], note: str) -> RefusalError:
    worst, history, limit = max(means.values()), standard.history, standard.limit
    if history and len(history.snapshots) > 1:
        with progress.stage("find why the gate failed"):
            distance = distance_of_whole_texts(standard.model, entry.tokens.longest or 1)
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
