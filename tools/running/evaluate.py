"""Scoring a bundle on a text, beside the float model that it was compiled from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.step.simulate import logits_of
from npuc.importers.contents import ADAPTERS
from npuc.importers.model import import_model
from npuc.ir import progress, remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.files import replacing
from npuc.runtime import scoring
from npuc.runtime.executors import open_npu
from npuc.runtime.saturation import Saturation, SaturationReport
from npuc.runtime.stepper import Stepper
from npuc.runtime.twin import Twin
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.running.prompts import load_tokenizer

DEFAULT_WINDOW = 512


@attrs.frozen
class Evaluation:
    """`kl` is KL(float ‖ bundle) in nats a token, and `top1` the share of equal top tokens."""

    perplexity: float
    float_perplexity: float
    kl: float
    top1: float
    tokens: int
    window: int
    saturation: SaturationReport | None
    """How often the NPU's tensors were clipped. Only the twin can tell."""


def evaluate(
    bundle: Bundle | str | Path,
    text: str,
    *,
    on: str = "twin",
    window: int | None = None,
    reference: str | Path | None = None,
    save_logits: Path | None = None,
    threads: int | None = None,
) -> Evaluation:
    """Cut the text into windows, start each with an empty cache, and score its second half."""
    bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    tokenizer, window = load_tokenizer(bundle), _window(window, bundle.manifest.context)
    if tokenizer is None:
        raise InputError(f"the bundle {bundle.path} has no tokenizer, so it cannot score text")
    windows, first = scoring.windows(text, tokenizer, window), scoring.first_scored(window)
    score, saturation = scoring.Score(), None
    with ExitStack() as stack:
        if isinstance(npu := open_npu(bundle, on, stack, threads), Twin):
            npu.observer = saturation = Saturation()
        stepper = stack.enter_context(Stepper(bundle, npu, threads))
        exact = _reference(bundle, reference)
        shape = (len(windows) * (window - 1 - first), stepper.vocabulary)
        saved = stack.enter_context(_logits_file(save_logits, shape)) if save_logits else None
        stack.enter_context(progress.stage("score"))
        for tokens in progress.track(windows):
            stepper.start(window - 1)
            with progress.listening(progress.Listener()):
                logits = stepper.prefill(tokens[:-1], first)
            float_logits = logits_of(exact, tokens[:-1])[first:]
            if float_logits.shape != logits.shape:
                raise InputError(
                    f"the reference has a vocabulary of {float_logits.shape[1]}, "
                    f"and the bundle one of {logits.shape[1]}"
                )
            if saved:
                saved.write(np.ascontiguousarray(logits, "<f4").data)
            score.add(logits, float_logits, tokens[first + 1 :])
    return Evaluation(
        score.perplexity,
        score.float_perplexity,
        score.kl,
        score.top1,
        score.tokens,
        window,
        saturation.report() if saturation else None,
    )


def _window(asked: int | None, context: int) -> int:
    if asked is None and context < DEFAULT_WINDOW:
        remarks.warn(f"windows are {context} tokens, the bundle's context, and not the usual 512")
    if asked is not None and asked > context:
        raise InputError(f"--window {asked} is more than the bundle's context of {context}")
    return min(DEFAULT_WINDOW, context) if asked is None else asked


def _reference(bundle: Bundle, reference: str | Path | None) -> ModuleOp:
    remedy = "name the float model with --reference"
    if (model := reference or bundle.manifest.model) is None:
        raise InputError("the bundle does not say which model it came from", help=remedy)
    try:
        return import_model(model, () if reference else bundle.manifest.reports.get(ADAPTERS, ()))
    except InputError as error:
        if reference:
            raise
        cause = f"cannot open {model}, which the bundle came from: {error.diagnostics[0].message}"
        raise InputError(cause, help=remedy) from None


@contextmanager
def _logits_file(path: Path, shape: tuple[int, int]) -> Iterator[BinaryIO]:
    """An .npy file with its header written, to take the rows a window at a time."""
    with replacing(path) as partial, partial.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield file
