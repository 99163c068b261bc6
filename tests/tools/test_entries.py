"""Models that are more than tokens in and logits out, through a compile and its tools."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import npuc
from npuc.dialects.model.ports import Text
from npuc.dialects.step.simulate import Simulation
from npuc.importers.model import import_model
from npuc.ir.diagnostics import InputError
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.text import parse_module, print_module
from npuc.runtime.executors import open_npu
from npuc.runtime.stepper import Stepper
from npuc.tools.diff.measures import measure_of
from npuc.tools.diff.tracing import run_whole
from npuc.tools.gate.whole_floats import float_rows
from tests.commands import SMALL, refusal, succeeds
from tests.encoders import write_embedder, write_reranker
from tests.tools import translator

MODELS = {
    "bert": lambda folder: write_embedder(folder, dense=32),
    "mpnet": lambda folder: write_embedder(folder, "mpnet", pooling="max"),
    "qwen3": lambda folder: write_embedder(folder, "qwen3", pooling="lasttoken"),
    "reranker": write_reranker,
}
TEXTS = [
    Text([256, *text, 258], [0] * (len(text) // 2 + 1) + [1] * (len(text) - len(text) // 2 + 1))
    for text in (b"a", b"Rain", b"The tide comes in.", b"Snow outlasts the summer, and is ice.")
]
FAULT = """
from npuc.plugin import *

class Fault(ModulePass):
    name = "fault"
    run_after = "{after}"

    def apply(self, ctx, op):
        for function in (each for each in functions(op) if "{step}" in each.sym_name.data):
            for each in function.walk():
                each.attributes.pop("bidirectional", None)
"""


def stepper_of(bundle, stack):
    return stack.enter_context(Stepper(bundle, open_npu(bundle, "twin", stack)))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    model = write_reranker(tmp_path_factory.mktemp("entries") / "model")
    return model, npuc.compile(model, model.parent / "bundle", soc="SM8650", emulator_check="none")


@pytest.fixture(scope="module")
def on_twin(compiled):
    with ExitStack() as stack:
        yield stepper_of(compiled[1], stack)


def test_each_length_has_a_step_and_each_step_is_gated(compiled):
    manifest = compiled[1].manifest
    assert [(step.entry, step.rows) for step in manifest.steps] == [("rerank", 32), ("rerank", 64)]
    report = manifest.reports["gate"]
    assert [*report["steps"]] == [step.name for step in manifest.steps]
    assert 0 < report["distance"] < report["max_distance"] / 4
    assert report["spearman"] > 0.98


@given(st.lists(st.lists(st.integers(0, 255), min_size=1, max_size=30), min_size=2, max_size=5))
def test_a_texts_result_does_not_depend_on_those_that_share_its_step(on_twin, tokens):
    texts, longest = [*map(Text, tokens)], on_twin.manifest.steps[-1]
    alone = np.concatenate([run_whole(on_twin, longest, [text]) for text in texts])
    np.testing.assert_allclose(run_whole(on_twin, longest, texts), alone, atol=2e-3)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"mode": "cpu"}) for name in MODELS),
        ("bert", {"soc": "SM8450"}),
        ("mpnet", {"soc": "SM8650", "length": [16]}),
        ("qwen3", {"soc": "SM8650", "one_graph": True, "max_shard_size": "60kB"}),
        ("reranker", {"soc": "SM8650", "one_graph": True, "attention_on": "cpu"}),
        ("bert", {"soc": "SM8650", "one_graph": True, "quant": "auto", "max_kl": 0.5}),
    ],
)
def test_it_gives_the_float_models_rows(tmp_path, name, options):
    model = MODELS[name](tmp_path / "model")
    bundle = npuc.compile(model, tmp_path / "bundle", **options)
    (entry,), reports = bundle.manifest.entries, bundle.manifest.reports
    with ExitStack() as stack:
        found = run_whole(stepper_of(bundle, stack), bundle.manifest.steps[-1], TEXTS)
    exact = float_rows(import_model(model), entry.name, TEXTS)
    assert measure_of(entry).distances(found, exact).max() < reports["gate"]["max_distance"]
    assert "soc" not in options or reports["emulator"]["checked"]


@pytest.mark.extended
@pytest.mark.parametrize(("after", "step"), [("expand-ops", ""), ("specialize", "32x32")])
def test_the_gate_fails_a_pass_that_makes_attention_causal(tmp_path, after, step):
    (plugin := tmp_path / "fault.py").write_text(FAULT.format(after=after, step=step))
    flags = ("--mode", "cpu", "--length", "32", "--load", plugin, "-o", tmp_path / "bundle")
    said = refusal("compile", write_embedder(tmp_path / "model"), *flags, status=1)
    assert "the pass 'fault' changed what the model computes: distance" in said
    assert not (tmp_path / "bundle").exists()


def test_the_gates_limit_can_be_set(tmp_path):
    flags = ("--mode", "cpu", "--max-kl", "1e-9", "-o", tmp_path / "bundle")
    said = refusal("compile", write_embedder(tmp_path / "model"), *flags, status=1)
    assert "the embeddings too far" in said


def test_diff_and_inspect_work_on_it(compiled, tmp_path):
    path, page = compiled[1].path, tmp_path / "diff.html"
    report = succeeds("diff", path, "--prompt", "Why?", "-o", page, "--format", "json").json
    assert {"llm.attention", "llm.layer_norm", "llm.tanh"} <= {f["op"] for f in report["findings"]}
    assert report["distance"] < report["max_distance"]
    assert "to score (activation 'sigmoid')" in succeeds("inspect", path).out


@pytest.mark.extended
def test_so_do_explain_the_dry_run_and_the_emulator(compiled, tmp_path):
    model, bundle = compiled
    assert succeeds("explain", model, "--soc", "SM8450", "--format", "json").json["ok"]
    flags = ("--soc", "SM8650", "--dry-run", "-o", tmp_path / "none", "--format", "json")
    plan, size = succeeds("compile", model, *flags).json, bundle.manifest.files["model.bin"].size
    assert plan["kv_cache"] == 0
    assert size / 2 < plan["shards"][0]["binary"] < 2 * size
    page = tmp_path / "diff.html"
    assert "agree" in succeeds("diff", bundle.path, "--between", "twin", "emulator", "-o", page).out


@pytest.mark.parametrize(
    "flags", [("--mode", "lookahead"), ("--runtime", "genie"), ("--chunk", "8")]
)
def test_options_for_generating_are_refused(compiled, tmp_path, flags):
    said = refusal("compile", compiled[0], "--soc", "SM8650", *flags, "-o", tmp_path / "bundle")
    assert flags[0] in said


def test_every_pass_keeps_a_requests_state():
    module, source, reply = translator.load(None), Text([*b"A source text"]), [*b"A reply"]

    def logits():
        (request := Simulation(parse_module(print_module(module)))).read("encode", source)
        return request.logits(reply)

    exact = logits()
    for each in ("bind-kv-cache{context=32}", "specialize{prefill=4 encode=source:16}", "outline"):
        run_pipeline(module, each)
        np.testing.assert_allclose(logits(), exact, atol=1e-4, err_msg=each)
    assert "@encode_16x16" in print_module(module)


@pytest.mark.parametrize(
    "flags",
    [("--mode", "cpu", "--context", "64"), pytest.param(SMALL[:-2], marks=pytest.mark.extended)],
)
def test_a_plugins_decoder_reads_the_state_of_its_last_request(tmp_path, small_model, flags):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((small_model / name).read_bytes())
    (model := tmp_path / "model.translator").touch()
    loading = ("--load", Path(translator.__file__), "-o", tmp_path / "bundle")
    assert "KL 0.00" in succeeds("compile", model, *flags, *loading).out
    reply, request, replies = [*b"A reply"], Simulation(translator.load(None)), []
    with npuc.load(tmp_path / "bundle") as loaded, ExitStack() as stack:
        lifetimes = [cache.lifetime for cache in loaded.bundle.manifest.caches]
        assert sorted(lifetimes) == ["request", "request", "sequence", "sequence"]
        with pytest.raises(InputError, match="no entry has written the state"):
            loaded.generate("Hello", max_tokens=1)
        stepper = stepper_of(loaded.bundle, stack)
        for source in (b"A long source text, which fills most of it.", b"Short"):
            stepper.run("encode", [{"tokens": [*source]}])
            request.read("encode", Text([*source]))
            assert stepper.cached == 0
            replies.append(found := stepper.prefill(reply, 0))
            assert np.abs(found - request.logits(reply)).mean() < 0.08
    assert np.abs(replies[0] - replies[1]).mean() > 0.3


@pytest.mark.extended
def test_a_nearly_dead_channel_is_right_on_the_emulator(tmp_path):
    """The backend gives arbitrary codes for a channel whose scale is far below its result's."""
    tensors = load_file(file := write_embedder(tmp_path / "model") / "model.safetensors")
    for role in ("weight", "bias"):
        tensors[f"encoder.layer.0.output.dense.{role}"][:8] *= 1e-6
    save_file(tensors, file, {"format": "pt"})
    bundle = npuc.compile(file.parent, tmp_path / "bundle", soc="SM8650", one_graph=True)
    assert "layer 0" in [each["part"] for each in bundle.manifest.reports["emulator"]["checked"]]
