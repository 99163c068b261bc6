"""Holding the steps that generate text to the float model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.interfaces.structure import Chooses
from npuc.dialects.model import ports
from npuc.importers.examples import Example
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import RefusalError
from npuc.passes.quant.sweep import Sweep
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.choices import Following, choices_of
from npuc.tools.diff.visits import Visit, run_visits
from npuc.tools.gate import blame
from npuc.tools.gate.floats import (
    Text,
    TextSupply,
    float_logits,
    kl_by_row,
    needs_unbroken_texts,
    takes_copies,
    vocabulary_of,
)
from npuc.tools.gate.history import History
from npuc.tools.gate.schedule import Reading, schedule
from npuc.tools.gate.tally import Part, Trial
from npuc.tools.running.examples import score_examples
from npuc.tools.running.prompts import load_tokenizer

_MOST_ROUNDS = 3
_FLOAT_SHARE = 0.4  # of a round's time
_EXAMPLES_FOR_EACH_1024 = 32
_Run: TypeAlias = tuple[int, Visit, int, Array]
"""The number of a text, a visit, its first row in that text, and its logits."""


class TooCoarseError(RefusalError):
    """The error is over the limit all through the model, so more bits would mend it."""

    def __init__(self, kl: float, limit: float, measure: str = "KL") -> None:
        super().__init__(f"the gate found {measure} {kl:.3g}, which is over its limit of {limit}")
        self.kl, self.limit = kl, limit


@attrs.frozen
class Standard:
    """What a bundle is held to."""

    model: ModuleOp
    history: History | None
    limit: float
    tokens: int
    examples: Sequence[Example] = ()
    has_bits_to_spare: bool = False
    """The compile will try again if it is told that the model is too coarse."""
    explains: bool = True
    """Without it, any failure is only a `TooCoarseError`."""

    @property
    def moved(self) -> float:
        """How far `model` is already from the model as imported."""
        return sum(kl for _, kl in self.history.moved) if self.history else 0.0


def hold_generation(bundle: Bundle, stepper: Stepper, standard: Standard) -> dict[str, Any]:
    """The figures for the gate's report. It reads more text while the verdict is in doubt."""
    tokenizer, limit = load_tokenizer(bundle), standard.limit
    examples = standard.examples[: max(1, standard.tokens * _EXAMPLES_FOR_EACH_1024 // 1024)]
    own = [each.encode(tokenizer).tokens for each in examples] if tokenizer else []
    supply = TextSupply(tokenizer, min(stepper.vocabulary, vocabulary_of(standard.model)), own)
    reach = None if takes_copies(standard.model) else standard.tokens
    readings, whole = schedule(stepper.programs, standard.tokens, reach), Part([])
    ties, tied = Following(limit), Part([])
    has_routers = any(isinstance(op, Chooses) for op in standard.model.walk())
    for title in ["gate", *["gate, on more text"] * (_MOST_ROUNDS - 1)]:
        with progress.stage(title):
            texts = [_text(each, supply, standard.model) for each in readings]
            whole.trials.extend(_trials(stepper, standard, readings, texts))
        if has_routers and (tied.trials or whole.failing(limit)):
            with progress.stage("gate, through the routers' near ties"):
                tied.trials.extend(_trials_following(ties, stepper, standard, readings, texts))
        if (judged := tied if tied.trials else whole).is_settled(limit):
            break
    if failing := judged.failing(limit):
        with progress.stage("find why the gate failed"):
            raise _refusal(bundle, standard, judged, failing)
    report = whole.figures() | {
        "text": "held-out" if tokenizer else "random",
        "steps": {name: step.figures() for name, step in whole.by_step().items()},
        "positions": [
            dict(zip(("first", "last"), stretch.span, strict=True)) | stretch.figures()
            for stretch in whole.by_stretch()
        ],
    }
    if tied.trials:
        report["near_ties"] = {"share": ties.followed / max(1, ties.choices), **tied.figures()}
    if tokenizer and examples:
        with progress.stage("gate, on the examples"):
            scores = score_examples(examples, stepper, tokenizer, standard.model)
        if not scores.kl + standard.moved <= limit:
            if standard.has_bits_to_spare or not standard.explains:
                raise TooCoarseError(scores.kl, limit)
            raise RefusalError(blame.on_examples(bundle, scores, limit))
        # Only line numbers, since a bundle goes to people who should not see the examples.
        report["examples"] = attrs.asdict(scores) | {"changed": [c.line for c in scores.changed]}
    return report


def run_each_step(bundle: Bundle, stepper: Stepper) -> None:
    """For the sake of whatever watches the twin."""
    supply = TextSupply(load_tokenizer(bundle), stepper.vocabulary)
    for reading in progress.track(schedule(stepper.programs, 0)):
        tokens = np.array(supply.take(reading.tokens))[reading.sources()].tolist()
        for _ in run_visits(stepper, reading.visits, ports.Text(tokens)):
            pass


def _text(reading: Reading, supply: TextSupply, model: ModuleOp) -> Text:
    is_unbroken = needs_unbroken_texts(model, reading.length)
    return Text(supply.take(reading.tokens), 0, reading.sources(), is_unbroken)


def _trials(
    stepper: Stepper, standard: Standard, readings: Sequence[Reading], texts: Sequence[Text]
) -> Iterator[Trial]:
    with progress.part(0, _FLOAT_SHARE):
        exact = float_logits(standard.model, texts)
    with progress.part(_FLOAT_SHARE, 1):
        yield from _scored(_runs(stepper, readings, texts), standard, readings, texts, exact)


def _trials_following(
    ties: Following,
    stepper: Stepper,
    standard: Standard,
    readings: Sequence[Reading],
    texts: Sequence[Text],
) -> Iterator[Trial]:
    """The bundle runs first, and the float model then breaks near ties as it did."""
    runs, by_visit = list[_Run](), list[list[Array]]()
    with progress.part(0, 1 - _FLOAT_SHARE), choices_of(stepper) as made:
        for run in _runs(stepper, readings, texts):
            runs.append(run)
            by_visit.append(made.copy())
            made.clear()

    def follow(op: Chooses, sweep: Sweep) -> None:
        theirs = [np.full_like(each, -1) for each in sweep[op.results[1]]]
        for (at, visit, done, _), routers in zip(runs, by_visit, strict=True):
            own = theirs[at][done:][: visit.count]
            if routers and (chosen := routers.pop(0)[: visit.count]).shape == own.shape:
                own[:] = chosen
        ties.follow(op, sweep, theirs)

    with progress.part(1 - _FLOAT_SHARE, 1):
        return _scored(runs, standard, readings, texts, float_logits(standard.model, texts, follow))


def _runs(stepper: Stepper, readings: Sequence[Reading], texts: Sequence[Text]) -> Iterator[_Run]:
    costs = [sum(visit.cost for visit in each.visits) for each in readings]
    for at in progress.track(range(len(readings)), costs.__getitem__):
        text, done = texts[at], 0
        for visit, logits in run_visits(stepper, readings[at].visits, text.placed(text.sources)):
            yield at, visit, done, logits
            done += visit.count


def _scored(
    runs: Iterable[_Run],
    standard: Standard,
    readings: Sequence[Reading],
    texts: Sequence[Text],
    exact: Sequence[Array],
) -> Iterator[Trial]:
    kl_sum, count = 0.0, 0
    for at, visit, done, logits in runs:
        rows, wanted = np.arange(done, done + visit.count), exact[at][done:][: visit.count]
        kl = kl_by_row(logits, wanted) + standard.moved
        same_top = logits.argmax(axis=1) == wanted.argmax(axis=1)
        yield Trial(readings[at], texts[at], visit, rows, rows - done + visit.start, kl, same_top)
        kl_sum, count = kl_sum + kl.sum(), count + visit.count
        progress.note(f"KL {kl_sum / count:.4f}")


def _refusal(bundle: Bundle, standard: Standard, whole: Part, failing: list[Part]) -> RefusalError:
    worst, history, limit = max(failing, key=Part.least_kl), standard.history, standard.limit
    if not standard.explains:
        return TooCoarseError(worst.kl, limit)
    culprit = None
    if history and standard.moved > limit / 2 and standard.moved > worst.kl / 2:
        return RefusalError(blame.moved_by(history.furthest(), worst.kl, limit))
    if history and len(history.snapshots) > 1:
        distance, least = blame.distance_on(worst, standard.model), max(limit / 2, worst.kl / 4)
        if early := history.before_rounding().culprit(distance, least):
            return RefusalError(blame.moved_by(early, worst.kl, limit))
        culprit = history.culprit(distance, least) if history != history.before_rounding() else None
    if standard.has_bits_to_spare and not culprit and whole.kl > limit / 2:
        return TooCoarseError(max(whole.kl, worst.least_kl()), limit)
    return RefusalError(blame.failure(bundle, whole, failing, limit, culprit))
