"""The gate, `npuc diff` and the saturation report, on sound models and on planted faults."""

import json
import re
from pathlib import Path

import pytest

from npuc.dialects.qnn import semantics
from npuc.tools.cli import opt
from tests.commands import SMALL, files_of, npuc, refusal, succeeds

FAULTS = Path(__file__).with_name("faults.py")
PLANTED = {
    "quantize=wrong-scale": "model.layers.1.mlp.up_proj",
    "calibrate=clipped-range": "model.layers.0.self_attn.v_proj",
}


def diff(*words, tmp_path):
    result = npuc("diff", *words, "-o", tmp_path / "page.html", "--format", "json")
    return result.status, json.loads(result.out)


def test_a_sound_model_passes_and_its_score_is_in_the_manifest(small_bundle):
    report = json.loads((small_bundle / "manifest.json").read_text())["reports"]["gate"]
    assert 0 < report["kl"] < 0.005
    assert (report["tokens"], report["text"], report["max_kl"]) == (128, "held-out", 0.05)


@pytest.mark.parametrize(("fault", "culprit"), PLANTED.items())
def test_the_gate_stops_a_fault_and_diff_traces_it(small_model, tmp_path, fault, culprit):
    output = tmp_path / "bundle"
    words = ("compile", small_model, *SMALL, "--load", FAULTS, "--after", fault, "-o", output)
    message = refusal(*words, status=1)
    assert f"--> {culprit}\n" in message
    assert ("is too narrow" in message) == ("clipped" in fault)
    assert not output.exists()

    assert "not checked" in succeeds(*words, "--no-gate").out
    status, found = diff(output, tmp_path=tmp_path)
    assert (status, found["departures"]) == (1, [culprit])
    assert found["first_isolated"]["source"] == found["first_accumulated"]["source"] == culprit
    assert (found["first_isolated"]["clipped"] > 0.1) == ("clipped" in fault)

    before = files_of(output)
    refusal(*words, status=1)
    assert files_of(output) == before


def test_eval_names_the_tensor_that_saturates(small_model, tmp_path):
    fault = ("--load", FAULTS, "--after", "calibrate=clipped-range", "--no-gate")
    succeeds("compile", small_model, *SMALL, *fault, "-o", tmp_path / "bundle")
    (tmp_path / "text").write_text("Any text will do, so long as it fills a window. " * 3)
    found = succeeds("eval", tmp_path / "bundle", "--text", tmp_path / "text", "--format", "json")
    worst = found.json["saturation"]["tensors"][0]
    assert worst["source"] == PLANTED["calibrate=clipped-range"]
    assert worst["share"] > 0.1


def test_a_wrong_rewrite_is_traced_to_its_pass(small_model, tmp_path, capsys):
    succeeds("import", small_model, "-o", tmp_path / "model.mlir")
    pipeline = "--pipeline=fold-norms,wrong-rewrite,rotate-residual"
    status = opt.main(
        [str(tmp_path / "model.mlir"), f"--load={FAULTS}", pipeline, "--check-results"]
    )
    assert status == 1
    assert re.search("error.*wrong-rewrite", capsys.readouterr().err)


def test_a_tight_limit_fails_a_sound_model_without_blaming_one_op(small_model, tmp_path):
    words = ("compile", small_model, *SMALL, "--max-kl", "1e-6", "-o", tmp_path / "bundle")
    assert "no one op departs" in refusal(*words, status=1)


@pytest.mark.parametrize("sides", ["float twin", "emulator twin", "float emulator"])
def test_the_sides_of_a_sound_model_agree(small_bundle, tmp_path, sides):
    prompt = ("--raw", "--prompt", "A prompt over two chunks.")
    status, found = diff(small_bundle, *prompt, "--between", *sides.split(), tmp_path=tmp_path)
    assert (status, found["departures"], found["first_accumulated"]) == (0, [], None)
    assert 0 < found["kl"] < 0.005
    tensors = [each["tensor"] for each in found["findings"]]
    whole = {re.sub(r"\.(p\d+|both)$", "", tensor) for tensor in tensors}
    assert {"model.embed_tokens", "model.layers.1.mlp.down_proj", "model.norm"} <= whole
    page = (tmp_path / "page.html").read_text()
    assert page.count("<circle") == len(tensors)
    assert not re.search(r"https?:|src=|<link", page)


def test_a_twin_that_is_wrong_is_caught_by_the_emulator(small_bundle, tmp_path, monkeypatch):
    monkeypatch.setitem(semantics._BUILDERS, "Sigmoid", semantics._BUILDERS["Relu"])
    words = ("--raw", "--prompt", "Hello", "--between", "twin", "emulator")
    status, found = diff(small_bundle, *words, tmp_path=tmp_path)
    assert status == 1
    assert found["first_isolated"]["tensor"] == "model.layers.0.mlp.swiglu.sigmoid"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--between", "twin", "twin"), "two different sides"),
        (("--raw", "--prompt", "x" * 65), "the context holds 64"),
        (("-o", "no/such/page.html"), "name a file in a folder that exists"),
    ],
)
def test_diff_refuses_bad_input(small_bundle, words, cause):
    assert cause in refusal("diff", small_bundle, *words)
