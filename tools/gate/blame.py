"""Why the gate failed: the step, the ops, and the options that would mend them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from npuc.ir import registry
from npuc.ir.diagnostics import Diagnostic
from npuc.passes.model.expand_ops import ExpandOpsPass
from npuc.passes.stages.quantization import FIRST_WITH_WIDE_CACHE
from npuc.runtime.scoring import Score
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.socs import find_soc
from npuc.tools.diff.against_float import ON_THE_CPU
from npuc.tools.diff.compare import compare
from npuc.tools.diff.findings import Divergence
from npuc.tools.diff.visits import Visit
from npuc.tools.gate.history import EDIT, HISTORY, UNTRACKED

_MOST_BLAMED = 4
_LAST_RESORT = "to keep the model as it is, add --no-gate, or raise --max-kl"


@attrs.frozen
class Trial:
    """How one visit scored, among those that a text was shared out to."""

    tokens: list[int]
    visits: list[Visit]
    visit: Visit
    kl: float


def failure(
    bundle: Bundle, by_step: Mapping[str, Score], trials: Sequence[Trial], limit: float
) -> Diagnostic:
    """The first step to go wrong is blamed, since the later ones read what it cached."""
    failing = {name: each.kl for name, each in by_step.items() if not each.kl <= limit}
    turns = ((trial.visit.program.name, trial.kl) for trial in trials)
    step = next(name for name, kl in turns if name in failing and not kl < failing[name] / 2)
    score = by_step[step]
    mine = [trial for trial in trials if trial.visit.program.name == step]
    worst = mine[int(np.argmax([trial.kl * trial.visit.count for trial in mine]))]
    last = max(at for at, visit in enumerate(worst.visits) if visit.program.name == step)
    comparison = compare(bundle, worst.tokens, visits=worst.visits[: last + 1])
    departures = comparison.departures
    blamed = departures[:_MOST_BLAMED] or comparison.noisiest(_MOST_BLAMED)
    notes = ["KL by step: " + ", ".join(f"{name} {s.kl:.3g}" for name, s in by_step.items())]
    if not departures:
        notes.append("the error is spread over the model: no one op departs")
    notes += [f"{'departs' if departures else 'noisy'}: {each.describe()}" for each in blamed]
    if len(departures) > len(blamed):
        notes.append(f"{len(departures) - len(blamed)} more ops depart")
    remedies = list(_remedies(bundle, blamed, stand_out=bool(departures)))
    best = min(each.kl for each in by_step.values())
    if bundle.manifest.binaries and best < limit / 4 and not any(each.tokens for each in blamed):
        remedies.insert(0, _remedy_for_step(worst.visit))
    return Diagnostic(
        f"the compiled model is too far from the float one: KL {score.kl:.3g} is over the limit of "
        f"{limit} in the step {step}, and {score.top1:.0%} of {score.tokens} held-out tokens have "
        "the same top token",
        place=blamed[0].source,
        op=blamed[0].tensor,
        notes=tuple(notes),
        help=(
            *remedies,
            "`npuc diff` with the same model and options plots every op's error",
            _LAST_RESORT,
        ),
    )


def moved_by(culprit: str, kl: float, limit: float) -> Diagnostic:
    """For a model that had changed before the compile's own rounding could be to blame."""
    if culprit == EDIT:
        cause = "an edit to the IR between two passes"
        remedies = [f"if you meant to change the model, delete the module's {HISTORY} attribute"]
    elif culprit == UNTRACKED:
        cause, remedies = "rounding", ["run the pass that says changes_model before `calibrate`"]
    else:
        cause, known = f"the pass '{culprit}'", registry.current()
        remedies = [f"to see what it did: npuc-opt --print-ir-diff --print-ir-after={culprit}"]
        if culprit == ExpandOpsPass.name:
            remedies.insert(0, "a plugin's op must `expand` to what its `evaluate` computes")
        elif known.find_step(culprit) and not known.origin(culprit):
            remedies.append("this is a fault in npuc: please report it")
        else:
            remedies.insert(0, "if it is meant to, give its class `changes_model = True`")
    return Diagnostic(
        f"{cause} changed what the model computes: KL {kl:.3g} from the model as imported is over "
        f"the limit of {limit}",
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
