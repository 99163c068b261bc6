"""The gate, `npuc diff` and the saturation report, on sound models and on planted faults."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.builder import make_node
from npuc.dialects.qnn.graph import Graph, Role
from npuc.tools.cli import opt
from npuc.tools.gate.parts import parts_of, sample
from tests.checkpoints import write_checkpoint
from tests.commands import SMALL, files_of, npuc, refusal, succeeds
from tests.importers.families import write_case
from tests.passes.quant import planted
from tests.targets.htp.graphs import constant, tensor

FAULTS = Path(__file__).with_name("faults.py")
PLANTED = {
    "quantize=wrong-scale": "model.layers.1.mlp.up_proj",
    "calibrate=clipped-range": "model.layers.0.self_attn.v_proj",
}


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def diff(*words, tmp_path):
    result = npuc("diff", *words, "-o", tmp_path / "page.html", "--format", "json")
    return result.status, json.loads(result.out)


def test_a_sound_model_passes_and_its_score_is_in_the_manifest(small_bundle):
    report = json.loads((small_bundle / "manifest.json").read_text())["reports"]["gate"]
    assert 0 < report["kl"] < 0.005
    assert (report["text"], report["max_kl"]) == ("held-out", 0.05)
    assert list(report["steps"]) == ["prefill_16x64", "decode_1x64"]
    assert (report["positions"][0]["first"], report["positions"][-1]["last"]) == (0, 63)


def long(context):
    return "--soc", "SM8650", "--context", context, "--no-extra-graphs", "--emulator-check", "none"


@pytest.mark.parametrize("context", [extended(1024), 4096])
def test_a_long_context_is_scored_to_its_end(small_model, tmp_path, context):
    flags = ("-o", tmp_path / "bundle", "--format", "json")
    report = succeeds("compile", small_model, *long(context), *flags).json["gate"]
    assert 1024 <= report["tokens"] < 1300
    assert report["positions"][-1]["last"] == context - 1
    assert max(each["kl"] for each in report["positions"]) < 0.005


@pytest.mark.extended
@pytest.mark.parametrize("family", ["gemma3", "lfm2", "qwen3_5", "phi3"])
def test_rings_states_and_the_float_model_agree_on_copied_entries(tmp_path, family):
    flags = ("--mode", "cpu", "--quant", "f32", "--context", 1000, "--gate-tokens", 300)
    words = ("compile", write_case(tmp_path / "model", family), *flags, "-o", tmp_path / "bundle")
    report = succeeds(*words, "--format", "json").json["gate"]
    assert (report["tokens"] < 500, report["positions"][-1]["last"]) == (True, 999)
    assert report["kl"] < 1e-4


@pytest.mark.parametrize(("context", "kept"), [(1024, 640), extended(4096, 3000)])
def test_attention_that_forgets_late_in_the_context_fails(small_model, tmp_path, context, kept):
    fault = ("--load", FAULTS, "--after", f"expand-ops=set-window{{size={kept}}}")
    flags = ("--max-kl", "0.005", "-o", tmp_path / "bundle")
    message = refusal("compile", small_model, *long(context), *fault, *flags, status=1)
    assert "the pass 'set-window' changed" in message


@pytest.mark.extended
def test_a_fault_after_a_ring_wraps_fails(tmp_path):
    window = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    model = write_checkpoint(tmp_path / "model", **window, sliding_window=300)
    words = ("compile", model, *long(512), "--max-kl", "0.005", "-o", tmp_path / "bundle")
    succeeds(*words)
    fault = ("--load", FAULTS, "--after", "quantize=set-window{size=512}")
    message = refusal(*words, *fault, status=1)
    assert int(re.search(r"at positions (\d+)", message)[1]) >= 256
    assert "the pass 'set-window' moved the model" in message


@pytest.mark.extended
@pytest.mark.parametrize(
    ("recipe", "budget"), [("fast", ("--speed-budget", 0.55)), ("auto", ("--size-budget", "80kB"))]
)
def test_a_budget_that_is_not_the_users_is_raised(small_model, tmp_path, recipe, budget):
    flags = ("--quant", recipe, "--calibration-tokens", 512, "--max-kl", 0.005)
    words = ("compile", small_model, *SMALL, *flags, "-o", tmp_path / "bundle")
    assert "too far from the float one" in refusal(*words, *budget, status=1)
    result = succeeds(*words, "--format", "json")
    assert "compiles again" in result.err
    assert result.json["gate"]["kl"] <= result.json["gate"]["max_kl"] == 0.005


@pytest.fixture(scope="module")
def lowered(small_model, tmp_path_factory):
    """The IR of a bundle with every kind of step."""
    folder = tmp_path_factory.mktemp("every-step")
    flags = (
        "--soc",
        "SM8650",
        "--context",
        "64",
        "--chunk",
        "16",
        "--rung",
        "32",
        "--print-pipeline",
    )
    pipeline = succeeds("compile", small_model, *flags).out
    succeeds("import", small_model, "-o", folder / "model.mlir")
    words = [folder / "model.mlir", f"--pipeline={pipeline}", "-o", folder / "lowered.mlir"]
    assert opt.main([*map(str, words)]) == 0
    return folder / "lowered.mlir"


@pytest.mark.parametrize(
    "step",
    [
        "decode_1x32",
        *map(extended, ["decode_1x64", "verify_16x64", "prefill_16x16", "prefill_32x64"]),
    ],
)
def test_a_flat_softmax_in_one_step_fails_that_step(lowered, tmp_path, step):
    def flatten(function):
        return re.sub(r"(qnn\.softmax [^{]*\{)", r"\1beta = 1.0e-06 : f32, ", function[0])

    text = lowered.read_text()
    graph = re.search(rf"@{step}\(.*?step\.call @(\w+)", text, flags=re.S)[1]
    edited = re.sub(rf"func\.func @{graph}\W.*?func\.return", flatten, text, flags=re.S)
    assert edited != text
    (path := lowered.with_name(f"{step}.mlir")).write_text(edited)
    shutil.copytree(lowered.with_suffix(".weights"), path.with_suffix(".weights"))
    message = refusal("emit", path, "--max-kl", "0.01", "-o", tmp_path / "bundle", status=1)
    assert f"in the step {step}," in message
    assert "--> model.layers.0.self_attn\n" in message
    assert not (tmp_path / "bundle").exists()


def follow_the_help(*words):
    """Fail the gate, add the flags that its first remedy ends with, and pass."""
    message = refusal(*words, status=1)
    remedy = re.search(r"help: .*?(--.*)", message)[1]
    return remedy, succeeds(*words, *shlex.split(remedy), "--format", "json").json


@pytest.mark.extended
@pytest.mark.parametrize(
    ("plant", "flags", "expected"),
    [
        (planted.turning_key_bias, ("--no-repair",), "--kv-bits 16"),
        extended(planted.turning_key_bias, ("--soc", "SM8450"), "--kv-bits 16 --attention-on cpu"),
        extended(
            planted.hidden_trigger,
            ("--max-kl", "0.01"),
            f"--probe-token {planted.IN_THE_GATE_ONLY}",
        ),
        extended(
            planted.huge_channel, ("--quant", "w4a16-pc", "--max-kl", "0.02"), "--quant w8a16"
        ),
    ],
)
def test_the_first_remedy_works(tmp_path, plant, flags, expected):
    model = planted.write_planted(tmp_path / "model", plant)
    (text := tmp_path / "text").write_text("how do plants keep making leaves in a window? " * 30)
    small = SMALL[2:] if "--soc" in flags else SMALL
    words = (
        "compile",
        model,
        *small,
        *flags,
        "--calibration",
        text,
        "--calibration-tokens",
        "512",
        "-o",
        tmp_path / "bundle",
    )
    remedy, report = follow_the_help(*words)
    assert remedy == expected
    assert report["gate"]["kl"] < 0.01


@pytest.mark.parametrize(
    ("quant", "limit"), [extended("f32", 0.05), ("q8_0", 0.05), extended("q4_0", 0.2)]
)
def test_the_cpu_is_gated_and_its_cache_kept_in_range(tmp_path, quant, limit):
    model = planted.write_planted(tmp_path / "model", planted.lopsided_values)
    words = ("compile", model, "--mode", "cpu", "--quant", quant, "--context", "64")
    report = succeeds(*words, "-o", tmp_path / "bundle", "--format", "json").json
    assert report["gate"]["max_kl"] == limit
    assert report["gate"]["kl"] < limit / 5
    assert report["repairs"][0]["action"].startswith("values scaled by 2^-1")


def test_a_cache_that_overflows_float16_is_named(tmp_path):
    model = planted.write_planted(tmp_path / "model", planted.lopsided_values)
    words = ("compile", model, "--mode", "cpu", "--quant", "f32", "--context", "64")
    pipeline = succeeds(*words, "--print-pipeline").out.replace("balance-cache,", "")
    flags = ("--pipeline", pipeline, "--max-kl", "0.005", "-o", tmp_path / "bundle")
    message = refusal(*words, *flags, status=1)
    assert "the value cache of layer 0 overflows float16" in message
    assert "lm_head" not in message


@pytest.mark.parametrize(("extent", "layers"), [("sample", ["0"]), extended("all", ["0", "1"])])
def test_the_emulator_runs_parts_of_the_vendors_build(small_model, tmp_path, extent, layers):
    flags = ("--emulator-check", extent, "-o", tmp_path / "bundle")
    summary = succeeds("compile", small_model, *SMALL, *flags).out
    assert "agrees with the twin" in summary
    assert summary.count("the embedding") == 2
    assert "the LM head" in summary
    assert sorted(set(re.findall(r"layer (\d)", summary))) == layers


def test_a_sample_has_the_small_branch_of_a_layer_that_it_leaves_out():
    def layers(rows):
        x, nodes = tensor("x", "u16", (1, 1, rows, 4096)), []
        for layer, widths in enumerate([(4096,), (32, 4096), *[(4096,)] * 38]):
            for width in widths:
                weight = constant(f"w{layer}.{width}", "s8", (1, 1, 4096, width))
                y = tensor(f"y{layer}.{width}", "u16", (1, 1, rows, width), Role.OUTPUT)
                nodes.append(make_node("Conv2d", [x, weight], y, source=f"layers.{layer}.mlp"))
            x = y
        return parts_of(Graph.of(f"rows{rows}", nodes))

    taken = {(p.graph.name, p.title): p.nodes for p in sample([*layers(1), *layers(64)])}
    assert ("rows64", "layer 1") not in taken
    assert "y1.32" in [node.name for node in taken["rows64", "what is new in layer 1"]]


def test_a_build_that_differs_from_the_twin_is_refused(small_model, tmp_path, monkeypatch):
    monkeypatch.setitem(semantics._BUILDERS, "Sigmoid", semantics._BUILDERS["Relu"])
    flags = ("--no-gate", "--emulator-check", "sample", "-o", tmp_path / "bundle")
    message = refusal("compile", small_model, *SMALL, *flags, status=1)
    assert "Qualcomm's build of layer 0 in " in message
    assert not (tmp_path / "bundle").exists()


@pytest.mark.extended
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


@pytest.mark.extended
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
