"""A text takes LongRoPE's short frequencies until it passes the limit, as in transformers."""

import functools
import os

import numpy as np
import pytest

import npuc
from npuc.dialects.step.simulate import logits_of
from npuc.ir import progress
from npuc.ir.text import load_module
from npuc.runtime.drafter import Draft, Drafter
from npuc.runtime.stepper import Stepper
from tests.importers.cases import RECORDED
from tests.importers.families import write_case

LIMIT, PROMPT = 40, 30
SHAPES = {"context": 64, "chunk": 16, "verify_rows": 8}
ON_NPU = SHAPES | {"soc": "SM8650", "extra_graphs": False, "calibration_tokens": 512}
NAMES = ("phi3", "phi3-whole-heads")  # the second also has a window


def recorded(name="phi3"):
    """A prompt with its greedy reply, and the logits that gave each token of the reply."""
    with np.load(RECORDED / "transformers_long_rope.npz") as file:
        return file[f"{name}.text"].tolist(), file[f"{name}.logits"]


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    @functools.cache
    def of(name="phi3"):
        model = write_case((folder := tmp_path_factory.mktemp(name)) / "model", name)
        return npuc.compile(model, folder / "bundle", mode="cpu", quant="f32", **SHAPES)

    return of


class Seer(Drafter):
    name = "seer"

    def __init__(self, whole):
        self.whole = whole

    def draft(self, text, rows):
        draft = Draft([text[-1]])
        for token in self.whole[len(text) :][: rows - 1]:
            draft.add(token, len(draft) - 1)
        return draft


@pytest.mark.parametrize("name", NAMES)
def test_replies_are_those_of_transformers_whatever_the_cache_held(bundles, name):
    text, _ = recorded(name)
    with npuc.load(bundles(name).path, threads=1) as model:
        for drafter in ("none", "retrieval", "lookahead", Seer(text)):
            for length in (PROMPT, LIMIT + 1, LIMIT, LIMIT - 1, LIMIT + 5):
                settings = {"max_tokens": len(text) - length, "speculate": drafter}
                assert model.generate(text[:length], **settings).tokens == text[length:]


def test_only_a_text_of_the_same_kind_is_reused(bundles):
    text, _ = recorded()
    with npuc.load(bundles().path, threads=1) as model:
        lengths = (PROMPT, LIMIT, LIMIT + 1, LIMIT + 4, LIMIT)
        read = [model.generate(text[:n], max_tokens=1).record.prefilled for n in lengths]
    assert read == [PROMPT, LIMIT - PROMPT, LIMIT + 1, 3, LIMIT]


@pytest.mark.parametrize("name", NAMES)
def test_steps_give_the_logits_of_transformers(bundles, name):
    text, expected = recorded(name)
    with Stepper(bundles(name), threads=1) as stepper:
        for length in (PROMPT, LIMIT + 1, LIMIT):
            stepper.start(length)
            (logits,) = stepper.prefill(text[:length], length - 1)
            np.testing.assert_allclose(logits, expected[length - PROMPT], atol=0.01)
        with pytest.raises(
            npuc.InputError, match="more than 40 tokens must be read from its start"
        ):
            stepper.prefill(text[LIMIT:], 0)


def test_so_does_the_ir_of_those_steps(bundles):
    (text, expected), module = recorded(), load_module(bundles().path / "model.mlir")
    for length in (LIMIT, LIMIT + 1):
        logits = logits_of(module, text[:length])[-1]
        np.testing.assert_allclose(logits, expected[length - PROMPT], atol=0.01)


@pytest.mark.parametrize("saved_at", [PROMPT, LIMIT, LIMIT + 1, "cancelled"])
def test_a_saved_cache_keeps_its_kind(bundles, tmp_path, saved_at):
    class Cancelling(progress.Listener):
        def advanced(self, done, total):
            if done:
                reply.cancel()

    (text, _), path = recorded(), os.fsencode(tmp_path / "saved")
    with npuc.load(bundles().path, threads=1) as model:
        if saved_at == "cancelled":  # which leaves a few tokens of a long text
            reply = model.stream(text)
            with progress.listening(Cancelling()):
                reply.finish()
        else:
            model.generate(text[:saved_at], max_tokens=1)
        model._runtime.call("npuc_save", path)
        for length in (LIMIT + 3, PROMPT + 3, LIMIT + 3):
            model._runtime.call("npuc_restore", path)
            reply = model.generate(text[:length], max_tokens=7)
            assert reply.tokens == text[length : length + 7]
            is_alike = saved_at != "cancelled" and (saved_at > LIMIT) == (length > LIMIT)
            assert (reply.record.prefilled < length) == is_alike


@pytest.mark.parametrize("window", [16, LIMIT + 1, LIMIT + 2])
def test_eval_finds_the_float_model_on_both_sides(bundles, window):
    assert npuc.evaluate(bundles().path, "Some text to be scored. " * 4, window=window).kl < 1e-4


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["hybrid", "npu-prefill"])
def test_on_the_npu(tmp_path, mode):
    model, (text, expected) = write_case(tmp_path / "model", "phi3"), recorded()
    bundle = npuc.compile(model, tmp_path / "bundle", mode=mode, **ON_NPU)
    assert bundle.manifest.reports["gate"]["kl"] < 0.02
    with npuc.Model(bundle, "emulator", native=True) as runner:
        theirs = text[: LIMIT - 2] + runner.generate(text[: LIMIT - 2], max_tokens=6).tokens
    with npuc.load(bundle.path, threads=1) as loaded:
        stepper = Stepper(bundle, loaded._runtime.npu, 1)

        def after(tokens):
            stepper.start(len(tokens))
            return stepper.prefill(tokens, len(tokens) - 1)[0]

        for length in (PROMPT, LIMIT, LIMIT + 1):
            error = after(text[:length]) - expected[length - PROMPT]
            assert np.sqrt(np.mean(error**2)) < 0.2 * expected.std()  # wrong rotations give 0.5
        # The emulator rounds otherwise than the twin, and so may break a near tie the other way.
        for length in range(LIMIT - 2, LIMIT + 4):
            logits = after(theirs[:length])
            assert logits.max() - logits[theirs[length]] < 0.1 * expected.std()


@pytest.mark.extended
def test_genie_is_refused_past_the_limit(tmp_path):
    model = write_case(tmp_path / "model", "phi3")
    options = ON_NPU | {"runtime": "genie", "verify_rows": 0, "gate": False}
    with pytest.raises(npuc.NpucError, match="--context 40 or less"):
        npuc.compile(model, tmp_path / "bundle", **options)
