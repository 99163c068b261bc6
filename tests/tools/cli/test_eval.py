import numpy as np
import pytest

from tests.checkpoints import PlainModel, write_checkpoint
from tests.commands import SMALL, npuc, refusal, succeeds

TEXT = "Forty boats came in before the storm,\nand two more came in after it had passed.\n" * 2


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize(("family", "start"), [("llama", []), ("llama3", [256])])
def test_the_second_half_of_each_window_is_scored(tmp_path, text, family, start):
    model, bundle = write_checkpoint(tmp_path / "model", family), tmp_path / "bundle"
    succeeds("compile", model, *SMALL, "-o", bundle)
    saved = tmp_path / "logits.npy"
    flags = ("--text", text, "--window", 50, "--save-logits", saved, "--format", "json")
    result = npuc("eval", bundle, *flags).json

    tokens = [*start, *TEXT.encode()]
    windows = [[*start, *tokens[at + len(start) : at + 50]] for at in (0, 50, 100)]
    exact = log_softmax(np.concatenate([PlainModel(model).logits(w)[25:49] for w in windows]))
    ours, targets = log_softmax(np.load(saved)), np.concatenate([w[26:] for w in windows])
    assert (ours.shape, ours.dtype) == ((72, 288), np.float32)
    for key, scores in (("perplexity", ours), ("float_perplexity", exact)):
        assert result[key] == pytest.approx(np.exp(-scores[range(72), targets].mean()), rel=1e-4)
    assert result["kl"] == pytest.approx((np.exp(exact) * (exact - ours)).sum(-1).mean(), abs=1e-5)
    assert 0 < result["kl"] < 0.01
    assert result["top1"] == (ours.argmax(-1) == exact.argmax(-1)).mean()


def test_a_text_saved_on_windows_scores_the_same(small_bundle, text):
    flags = ("eval", small_bundle, "--text", text, "--window", 64, "--format", "json")
    clean = npuc(*flags).json
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert npuc(*flags).json == clean


def test_another_reference_can_be_named(small_bundle, text, tmp_path):
    other = write_checkpoint(tmp_path / "other", seed=1)
    flags = ("--text", text, "--window", 64, "--reference", other, "--format", "json")
    assert npuc("eval", small_bundle, *flags).json["kl"] > 1


def test_what_cannot_be_scored_is_refused(small_bundle, text):
    assert "context of 64" in refusal("eval", small_bundle, "--text", text, "--window", 65)
    text.write_text("short")
    assert "has 5 tokens, fewer than one window" in refusal("eval", small_bundle, "--text", text)
    text.write_bytes(TEXT.encode("utf-16"))
    assert "save it as UTF-8" in refusal("eval", small_bundle, "--text", text)
