"""Holding a model that sees to the float one, on what it says about held-out pictures."""

from __future__ import annotations

from typing import Any

import numpy as np

from npuc.dialects.model import ports
from npuc.dialects.model.ports import Entry, Pixels
from npuc.dialects.step.simulate import Simulation
from npuc.importers.media.samples import held_out_showing
from npuc.ir import progress
from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.visits import as_prompt, run_visits
from npuc.tools.gate.floats import kl_by_row
from npuc.tools.gate.generation import Standard, TooCoarseError
from npuc.tools.running.prompts import load_tokenizer

_PICTURES = 3
_ONE_PICTURE = 2  # times the limit on the mean
_REMEDIES = (
    "`npuc diff MODEL`, with the same options, names the first op that departs",
    "calibrate on pictures like yours, with --calibration-media, or try --kv-bits 16",
    "to leave images out, add --text-only; to keep the bundle as it is, raise --max-kl",
)


def hold_images(bundle: Bundle, stepper: Stepper, see: Entry, standard: Standard) -> dict[str, Any]:
    """The figures for the gate's report. The tower's steps take the pictures in turn."""
    manifest, port, tokenizer = bundle.manifest, see.port(Pixels), load_tokenizer(bundle)
    if not (port and tokenizer and (generate := manifest.entry_giving(ports.Logits))):
        raise InputError(f"the entry {see.name} cannot be scored", help="add --no-gate")
    steps, request = manifest.steps_of(see), Simulation(standard.model)
    kls, same_top = [], list[bool]()
    with progress.stage("gate, on pictures"):
        for turn in progress.track(range(max(_PICTURES, len(steps)))):
            step = steps[turn % len(steps)]
            showing = held_out_showing(port, turn, step.rows)
            tokens, (view,) = showing.tokens(tokenizer, manifest.context), showing.views
            parts = request.see(view), stepper.see(view, step)
            theirs, ours = (generate.showing(port, tokens, [(view, each)]) for each in parts)
            visits = run_visits(stepper, as_prompt(stepper.programs, ours), ours)
            scored = slice(port.end_in(tokens), None)
            found = np.concatenate([logits for _, logits in visits])[scored]
            exact = request.logits(theirs)[scored]
            kls.append(kl_by_row(found, exact) + standard.moved)
            same_top += list(found.argmax(axis=1) == exact.argmax(axis=1))
    kl, worst = float(np.concatenate(kls).mean()), max(float(each.mean()) for each in kls)
    if not max(kl, worst / _ONE_PICTURE) <= standard.limit:
        if standard.has_bits_to_spare:
            raise TooCoarseError(max(kl, standard.limit), standard.limit)
        message = (
            f"the compiled model is too far from the float one on pictures: KL may be "
            f"{standard.limit}, and is {kl:.3g} over all of them and {worst:.3g} on the worst"
        )
        note = "it passes on text alone"
        raise RefusalError(Diagnostic(message, notes=(note,), help=_REMEDIES))
    return {
        "kl": round(kl, 6),
        "top1": round(float(np.mean(same_top)), 4),
        "tokens": len(same_top),
        "text": "held-out",
        "pictures": len(kls),
    }
