"""Why the gate failed: the step, the ops, and the options that would mend them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.model import ports
from npuc.ir import registry
from npuc.ir.diagnostics import Diagnostic
from npuc.passes.model.expand_ops import ExpandOpsPass
from npuc.passes.quant.reference import reference_of
from npuc.passes.stages.quantization import FIRST_WITH_WIDE_CACHE
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.socs import find_soc
from npuc.tools.diff.against_float import ON_THE_CPU
from npuc.tools.diff.compare import compare
from npuc.tools.diff.findings import Divergence
from npuc.tools.diff.visits import Visit
from npuc.tools.gate.floats import float_logits, kl_by_row, takes_copies
from npuc.tools.gate.history import EDIT, HISTORY, UNTRACKED
from npuc.tools.gate.schedule import MOST_TOKENS
from npuc.tools.gate.tally import Part
from npuc.tools.running.examples import ExampleScores

_TWICE_IN_DECIBELS = 3
_MOST_BLAMED = 4
_LONGEST_TRACED = 256
_PLOT = "`npuc diff` with the same model and options plots every op's error"
_LAST_RESORT = "to keep the model as it is, add --no-gate, or raise --max-kl"


def failure(
    bundle: Bundle, whole: Part, failing: Sequence[Part], limit: float, culprit: str | None
) -> Diagnostic:
    """The first step to go wrong in the shortest text is blamed: later ones read what it cached."""
    steps = whole.by_step()
    trials = ((t, part) for part in failing for t in part.trials if t.kl.mean() >= part.kl / 2)
    trial, part = min(trials, key=lambda pair: (pair[0].visit.start, -pair[1].least_kl()))
    step, (first, last) = trial.visit.program.name, part.span
    notes = ["KL by step: " + ", ".join(f"{name} {each.kl:.3g}" for name, each in steps.items())]
    stretches = (f"{s.span[0]}-{s.span[1]} {s.kl:.3g}" for s in whole.by_stretch())
    notes.append(f"KL by position: {', '.join(stretches)}")
    remedies: list[str] = []
    if culprit and culprit != UNTRACKED:
        notes.append(f"the pass '{culprit}' moved the model that far")
        remedies.append(f"leave out '{culprit}', or see what it did: npuc-opt {_watching(culprit)}")
    blamed, departures = _blamed_ops(bundle, part)
    if blamed and not departures:
        notes.append("the error is spread over the model: no one op departs")
    notes += [f"{'departs' if departures else 'noisy'}: {each.describe()}" for each in blamed]
    if departures > len(blamed):
        notes.append(f"{departures - len(blamed)} more ops depart")
    is_rare = any(each.tokens for each in blamed)
    if bundle.manifest.binaries and min(s.kl for s in steps.values()) < limit / 4 and not is_rare:
        only_this = all(each.trials[0].visit.program.name == step for each in failing)
        remedies += [_remedy_for_step(trial.visit)] if only_this else []
    remedies += _remedies(bundle, blamed, stand_out=bool(departures)) if blamed else []
    if trial.visit.start >= _LONGEST_TRACED:
        remedies.append(f"the model is sound in short texts: compile with --context {first}")
    if trial.text.has_copies and trial.visit.start > trial.rows[0]:
        notes.append("the cache before those tokens was partly filled with copied entries")
        more = min(trial.reading.length, MOST_TOKENS)
        remedies.append(f"to score more real text and fewer copies, add --gate-tokens {more}")
    return Diagnostic(
        f"the compiled model is too far from the float one: KL {part.kl:.3g} is over the limit of "
        f"{limit} in the step {step}, at positions {first} to {last}, and {part.top1:.0%} of those "
        f"{part.tokens} held-out tokens have the same top token",
        place=blamed[0].source if blamed else None,
        op=blamed[0].tensor if blamed else None,
        notes=tuple(notes),
        help=(*remedies, _PLOT, _LAST_RESORT),
    )


def _blamed_ops(bundle: Bundle, part: Part) -> tuple[list[Divergence], int]:
    """The worst ops and how many depart, unless the text is too long to keep every tensor of."""
    short = [
        trial
        for trial in part.trials
        if trial.visit.rows.stop <= _LONGEST_TRACED and trial.positions[0] == trial.rows[0]
    ]
    if not short or reference_of(bundle) is None:
        return [], 0
    worst = max(short, key=lambda trial: trial.kl.sum())
    last = max(trial.visit.start for trial in short if trial.text is worst.text)
    visits = [visit for visit in worst.reading.visits if visit.start <= last]
    comparison = compare(
        bundle, ports.Text(worst.text.tokens[: visits[-1].rows.stop]), visits=visits
    )
    departures, noisiest = comparison.departures, comparison.noisiest(_MOST_BLAMED)
    # Beside 4-bit weights with twice its noise, mending an op that departs would gain little.
    coarsest = min((each.isolated for each in noisiest if each.is_coarse), default=math.inf)
    if all(each.isolated > coarsest + _TWICE_IN_DECIBELS for each in departures):
        departures = []
    return departures[:_MOST_BLAMED] or noisiest, len(departures)


def distance_on(part: Part, model: ModuleOp) -> Callable[[ModuleOp], float]:
    """The KL of another form of the model, on the part's tokens in its worst text."""
    text = max(part.trials, key=lambda trial: trial.kl.sum()).text
    rows = np.concatenate([trial.rows for trial in part.trials if trial.text is text])
    text = attrs.evolve(text, first=int(rows.min()))
    (exact,) = float_logits(model, [text])

    def distance(module: ModuleOp) -> float:
        if text.has_copies and not takes_copies(module):
            return 0.0
        (found,) = float_logits(module, [text])
        return float(kl_by_row(found, exact)[rows - text.first].mean())

    return distance


def on_examples(bundle: Bundle, scores: ExampleScores, limit: float) -> Diagnostic:
    worst = sorted(scores.changed, key=lambda change: -change.kl)[:_MOST_BLAMED]
    finer = "--quant w8a16 --kv-bits 16" if bundle.manifest.binaries else "--quant f32"
    return Diagnostic(
        f"the compiled model is too far from the float one on your examples: KL {scores.kl:.3g} "
        f"on their answers is over the limit of {limit}",
        notes=(scores.summary(), *(change.describe() for change in worst)),
        help=(f"give it more bits, such as {finer}", _LAST_RESORT),
    )


def _watching(name: str) -> str:
    return f"--print-ir-diff --print-ir-after={name}"


def moved_by(culprit: str, kl: float, limit: float, measure: str = "KL") -> Diagnostic:
    """For a model that had changed before the compile's own rounding could be to blame."""
    if culprit == EDIT:
        cause = "an edit to the IR between two passes"
        remedies = [f"if you meant to change the model, delete the module's {HISTORY} attribute"]
    elif culprit == UNTRACKED:
        cause, remedies = "rounding", ["run the pass that says changes_model before `calibrate`"]
    else:
        cause, known = f"the pass '{culprit}'", registry.current()
        remedies = [f"to see what it did: npuc-opt {_watching(culprit)}"]
        if culprit == ExpandOpsPass.name:
            remedies.insert(0, "a plugin's op must `expand` to what its `evaluate` computes")
        elif known.find_step(culprit) and not known.origin(culprit):
            remedies.append("this is a fault in npuc: please report it")
        else:
            remedies.insert(0, "if it is meant to, give its class `changes_model = True`")
    return Diagnostic(
        f"{cause} changed what the model computes: {measure} {kl:.3g} from the model as imported "
        f"is over the limit of {limit}",
        help=(*remedies, _LAST_RESORT),
    )


def _remedy_for_step(visit: Visit) -> str:
    name = visit.program.name
    if visit.program.target == "cpu":
        return f"other steps pass, and {name} runs on the CPU: give it floats with --cpu-quant f32"
    return f"other steps pass: undo any edit to the graphs of {name}, or try --lowering baseline"


def _remedies(bundle: Bundle, blamed: list[Divergence], stand_out: bool) -> Iterator[str]:
    """The likeliest first. The last of them always works, at a price."""
    first = blamed[0]
    if not bundle.manifest.binaries:
        yield from _remedies_on_cpu(bundle, first)
        return
    if first.clipped and not first.is_attention:
        if first.tokens:
            flags = " ".join(f"--probe-token {token}" for token in first.tokens)
            yield f"a few tokens go past the range of {first.clipped_in}: add {flags}"
        yield (
            f"the range of {first.clipped_in} is too narrow: calibrate on text like your prompts "
            "with --calibration FILE, or raise --calibration-tokens"
        )
    if coarse := [each for each in blamed if each.is_coarse]:
        modules = dict.fromkeys(re.sub(r"\.\w+_proj$", "", str(each.source)) for each in coarse)
        lines = ", ".join(f'"{module}" = "w8a16"' for module in modules)
        if stand_out:
            yield f"give those layers more bits, under a recipe file's [modules]: {lines}"
        yield "give every layer more bits: --quant w8a16"
    elif first.is_attention or not stand_out:
        yield from _wide_cache(bundle)
    if stand_out:
        yield f"if a plugin or an edit set the scales of {first.tensor} or its weight, check them"
    if not coarse:
        yield "round every weight with its errors compensated: --rounding compensated"
        yield "failing those, compute in floats: --mode cpu --quant f32"


def _wide_cache(bundle: Bundle) -> Iterator[str]:
    if any(np.dtype(cache.type.dtype).itemsize == 1 for cache in bundle.manifest.caches):
        if (soc := find_soc(str(bundle.manifest.soc))).arch >= FIRST_WITH_WIDE_CACHE:
            yield "keep the cache in 16 bits: --kv-bits 16"
        else:
            yield (
                f"keep the cache in 16 bits, which on {soc.name} only the CPU can read: "
                "--kv-bits 16 --attention-on cpu"
            )


def _remedies_on_cpu(bundle: Bundle, first: Divergence) -> Iterator[str]:
    if first.clipped:
        yield (
            f"{first.clipped_in} overflows float16: take the NPU's scaled 16-bit cache, with "
            "--mode hybrid --kv-bits 16 and a --soc"
        )
    elif set((bundle.manifest.cpu or {}).get("formats", ())) - {"f32"}:
        yield "keep the weights in floats: --quant f32"
    elif first.op != ON_THE_CPU:
        yield "float16 is too coarse for this cache: try --mode hybrid --kv-bits 16 and a --soc"
