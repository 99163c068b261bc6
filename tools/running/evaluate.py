"""Scoring a bundle on a text or on examples, beside the float model that it was compiled from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.model import ports
from npuc.importers.contents import ADAPTERS, TRACED
from npuc.importers.examples import holds_examples, read_examples
from npuc.importers.hf.multimodal import ImageOptions
from npuc.importers.model import import_model
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import progress, remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.files import replacing
from npuc.runtime import scoring
from npuc.runtime.executors import open_npu
from npuc.runtime.saturation import Saturation, SaturationReport
from npuc.runtime.stepper import Stepper
from npuc.runtime.twin import Twin
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.adapting.adapt import open_adapter, write_adapter
from npuc.tools.gate.floats import Text, float_logits, require_weights, vocabulary_of
from npuc.tools.gate.history import History
from npuc.tools.running.examples import ExampleScores, score_examples
from npuc.tools.running.prompts import load_tokenizer
from npuc.tools.running.reading import entry_for

DEFAULT_WINDOW = 512
_TOKENS_AT_ONCE = 1024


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
    limit: int | None = None,
    adapter: str | Path | None = None,
) -> Evaluation:
    """Cut the text into windows, start each with an empty cache, and score its second half.

    `limit` is the most windows to score.
    """
    if holds_examples(text):
        raise not_plain_text("the text")
    bundle, tokenizer = _opened(bundle, limit)
    window = _window(window, bundle.manifest.context)
    windows, first = scoring.windows(text, tokenizer, window)[:limit], scoring.first_scored(window)
    score, saturation = scoring.Score(), None
    with ExitStack() as stack:
        if isinstance(npu := open_npu(bundle, on, stack, threads), Twin):
            npu.observer = saturation = Saturation()
        stepper = stack.enter_context(Stepper(bundle, npu, threads))
        exact = _adapt(stepper, adapter, reference) if adapter else _reference(bundle, reference)
        shape = (len(windows) * (window - 1 - first), stepper.vocabulary)
        saved = stack.enter_context(_logits_file(save_logits, shape)) if save_logits else None
        stack.enter_context(progress.stage("score"))
        for tokens, expected in _beside_float(windows, exact, first):
            stepper.start(window - 1)
            with progress.listening(progress.Listener()):
                logits = stepper.prefill(tokens[:-1], first)
            if saved:
                saved.write(np.ascontiguousarray(logits, "<f4").data)
            score.add(logits, expected, tokens[first + 1 :])
            progress.note(f"perplexity {score.perplexity:.2f}, KL {score.kl:.4f}")
    return Evaluation(
        score.perplexity,
        score.float_perplexity,
        score.kl,
        score.top1,
        score.tokens,
        window,
        saturation.report() if saturation else None,
    )


def evaluate_examples(
    bundle: Bundle | str | Path,
    examples: str | Path,
    *,
    on: str = "twin",
    reference: str | Path | None = None,
    threads: int | None = None,
    limit: int | None = None,
    adapter: str | Path | None = None,
) -> ExampleScores:
    """Score the examples in a JSON Lines file, or the first `limit` of them."""
    bundle, tokenizer = _opened(bundle, limit)
    chosen = read_examples(Path(examples))[:limit]
    with ExitStack() as stack:
        stepper = stack.enter_context(
            Stepper(bundle, open_npu(bundle, on, stack, threads), threads)
        )
        model = _adapt(stepper, adapter, reference) if adapter else _reference(bundle, reference)
        with progress.stage("score"):
            return score_examples(chosen, stepper, tokenizer, model)


def not_plain_text(name: str) -> InputError:
    return InputError(
        f"{name} is JSON, and as plain text its braces and keys would be scored too",
        help="score chats, or prompts with completions, with --examples",
    )


def _opened(bundle: Bundle | str | Path, limit: int | None) -> tuple[Bundle, Tokenizer]:
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, not {limit}")
    bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    entry_for(bundle.manifest, ports.Logits)
    if (tokenizer := load_tokenizer(bundle)) is None:
        raise InputError(f"the bundle {bundle.path} has no tokenizer, so it cannot score text")
    return bundle, tokenizer


def _beside_float(
    windows: list[list[int]], model: ModuleOp, first: int
) -> Iterator[tuple[list[int], Array]]:
    """Each window with its float logits, which are computed for a few windows at once."""
    count = -(-_TOKENS_AT_ONCE // len(windows[0]))
    for start in progress.track(range(0, len(windows), count)):
        batch = windows[start : start + count]
        with progress.part(0, 0.5):
            logits = float_logits(model, [Text(each[:-1], first) for each in batch])
        with progress.part(0.5, 1):
            yield from progress.track([*zip(batch, logits, strict=True)])


def _window(asked: int | None, context: int) -> int:
    if asked is None and context < DEFAULT_WINDOW:
        remarks.warn(f"windows are {context} tokens, the bundle's context, and not the usual 512")
    if asked is not None and asked > context:
        raise InputError(f"--window {asked} is more than the bundle's context of {context}")
    return min(DEFAULT_WINDOW, context) if asked is None else asked


def _reference(bundle: Bundle, reference: str | Path | None) -> ModuleOp:
    with ImageOptions(text_only=True).applied():
        model = import_model(reference) if reference else _compiled_from(bundle)
    if (vocabulary := vocabulary_of(model)) != bundle.manifest.vocabulary:
        raise InputError(
            f"the reference has a vocabulary of {vocabulary}, "
            f"and the bundle one of {bundle.manifest.vocabulary}"
        )
    return model


def _adapt(stepper: Stepper, folder: str | Path, base: str | Path | None) -> ModuleOp:
    """Put the stepper under the adapter, and give the float merge."""
    adapter = open_adapter(stepper.bundle, folder, str(base) if base else None)
    with TemporaryDirectory() as scratch:
        write_adapter(stepper.bundle, adapter, file := Path(scratch, "adapter"))
        stepper.adapt(file)
    return adapter.merged.to_module(None)


def _compiled_from(bundle: Bundle) -> ModuleOp:
    """It is imported again, since its checkpoint may have moved, unless that would not give it."""
    remedy, history = "name the float model with --reference", History.in_bundle(bundle)
    cause = "the bundle does not say which model it came from"
    is_own = history and (history.changed_by or TRACED in bundle.manifest.reports)
    if (name := bundle.manifest.model) and not is_own:
        try:
            return import_model(name, bundle.manifest.reports.get(ADAPTERS, ()))
        except InputError as error:
            cause = (
                f"cannot open {name}, which the bundle came from: {error.diagnostics[0].message}"
            )
    if history is None:
        raise InputError(cause, help=remedy)
    require_weights(model := history.model(), remedy)
    return model


@contextmanager
def _logits_file(path: Path, shape: tuple[int, int]) -> Iterator[BinaryIO]:
    """An .npy file with its header written, to take the rows a window at a time."""
    with replacing(path) as partial, partial.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield file
