"""Models that see: their import beside transformers, and their compile, gate, repairs and tools."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npuc.dialects.step.simulate import Simulation
from npuc.importers.media import images
from npuc.importers.media.samples import held_out_showing
from npuc.importers.model import import_model, open_model
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.rewriting import functions, returned
from npuc.ir.text import load_module
from npuc.passes.quant.channels import multiply
from npuc.passes.stages.quantization import QuantizationOptions, rewrites, rounding
from npuc.plugin import assert_same_results
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.findings import signal_to_noise
from npuc.tools.opt.results import Results
from tests import seers
from tests.checkpoints import write_json
from tests.commands import files_of, npuc, refusal, succeeds
from tests.passes.quant.test_repairs import remedies_in
from tests.seers import CASES, write_seer

QUICK = ("--context", "128", "--chunk", "32", "--no-extra-graphs", "--gate-tokens", "128")
QUICK += ("--calibration-tokens", "256", "--format", "json")
LAYER = "model.vision_model.encoder.layers.0"
extended, exhaustive = pytest.mark.extended, pytest.mark.exhaustive


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("gemma3", "qwen3_vl") else extended) for x in CASES]
)
def test_the_import_is_transformers(tmp_path, name):
    found = seers.ours(folder := write_seer(tmp_path, name), import_model(folder))
    np.testing.assert_allclose(seers.some(found), np.load(seers.RECORDED)[name], atol=1e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("name", CASES)
def test_so_is_that_of_a_checkpoint_that_transformers_makes(tmp_path, name):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder := write_seer(tmp_path, name))
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype="float32")
    with torch.no_grad():  # it starts biases and projectors at zero
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    found = seers.ours(folder, import_model(folder))
    np.testing.assert_allclose(found, seers.theirs(folder, name, model), atol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", pytest.param("qwen3_vl", marks=extended)])
def test_an_images_rows_are_rotated_with_the_stream(tmp_path, name):
    module = import_model(folder := write_seer(tmp_path, name))
    view = held_out_showing(images.port_in(Simulation(module).entries), 0).views[0]
    before, rows = seers.ours(folder, module), Simulation(module).see(view)
    run_pipeline(module, "fold-norms,rotate-residual")
    np.testing.assert_allclose(seers.ours(folder, module), before, atol=1e-3)
    assert not any(map(np.allclose, rows, Simulation(module).see(view)))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("gemma3", "--soc SM8650 --mode npu-prefill", marks=extended),
        pytest.param("qwen3_vl", "--soc SM8450 --image-tokens 12", marks=extended),
        pytest.param("gemma3", "--mode cpu", marks=extended),
        pytest.param("lfm2_vl", "--mode cpu --image-tokens 16", marks=extended),
        pytest.param("gemma3", "--soc SM8450", marks=exhaustive),
        pytest.param("idefics3", "--soc SM8450", marks=exhaustive),
        pytest.param("smolvlm", "--soc SM8650 --quant w4a16", marks=exhaustive),
        pytest.param("lfm2_vl", "--soc SM8450", marks=exhaustive),
        pytest.param("lfm2_vl", "--soc SM8650 --length 24", marks=exhaustive),
        pytest.param("qwen3_5", "--soc SM8650 --image-tokens 20", marks=exhaustive),
        pytest.param("qwen3_vl", "--soc SM8650 --image-tokens 20", marks=exhaustive),
        pytest.param("qwen3_vl", "--mode cpu --image-tokens 20", marks=exhaustive),
    ],
)
def test_each_tower_passes_the_gate(tmp_path, name, flags):
    model = write_seer(tmp_path / "model", name)
    made = succeeds("compile", model, *QUICK, *flags.split(), "--strict", "-o", tmp_path / "b")
    assert "not rotated" not in made.err
    gate, manifest = made.json["gate"]["other_entries"]["see"], Bundle.open(tmp_path / "b").manifest
    assert gate["kl"] < gate["max_kl"] / 2
    called = (x for step in manifest.steps if step.entry == "see" for x in step.graphs())
    assert {manifest.graphs[x].target for x in called} == {"npu" if "soc" in flags else "cpu"}
    if "soc" in flags:
        assert any(x["graph"].startswith("encode") for x in made.json["emulator"]["checked"])


@extended
def test_a_fault_in_the_tower_fails_the_gate_and_diff_names_it(tmp_path):
    model, text = write_seer(tmp_path / "model", "idefics3"), tmp_path / "model.mlir"
    flags = ("--soc", "SM8650", *QUICK[:5])
    succeeds("compile", model, *flags, "--compile-to", "calibrate", "-o", text)
    lines = text.read_text().splitlines()
    at = next(n for n, x in enumerate(lines) if "%vision_model.encoder.layers.1.mlp.fc1 =" in x)
    lines[at] = re.sub(r"range = \[.*?]", "range = [-0.05, 0.05]", lines[at])
    text.write_text("\n".join(lines))
    rest = succeeds("compile", model, *flags, "--print-pipeline").out
    flags = ("--pipeline", rest[rest.index(",quantize") + 1 :], "--emulator-check", "none")
    flags += ("--gate-tokens", "128", "-o", tmp_path / "b")
    assert "on pictures" in refusal("compile", text, *flags, status=1)
    succeeds("compile", text, *flags, "--no-gate")
    found = npuc("diff", tmp_path / "b", "-o", tmp_path / "diff.html")
    assert found.status == 1
    assert "vision_model.encoder.layers.1.mlp.fc1" in found.out.partition("first to depart")[2][:99]
    assert npuc("diff", tmp_path / "b", "--prompt", "Hi", "-o", tmp_path / "diff.html").status == 0


def _fire_on_one_patch(tensors, size, written):
    """A channel of the first MLP is silent but at one position, as a ViT's registers are."""
    flag, channel = 5, 9
    tensors["model.vision_model.embeddings.position_embedding.weight"][20, flag] = 200
    tensors[f"{LAYER}.layer_norm2.weight"][flag] = 1
    tensors[f"{LAYER}.mlp.fc1.weight"][channel] = np.eye(64)[flag] * size / 2
    tensors[f"{LAYER}.mlp.fc1.bias"][channel] = -2.5 * size
    tensors[f"{LAYER}.mlp.fc2.weight"][:, channel] *= written / size * 8


def huge_channel(tensors):
    _fire_on_one_patch(tensors, 1e5, written=3)


def huge_residual(tensors):
    _fire_on_one_patch(tensors, 1e4, written=2e4)


def key_bias(tensors):
    tensors[f"{LAYER}.self_attn.k_proj.bias"][3::8] = 900


@extended
@pytest.mark.parametrize(
    ("plant", "remedy"),
    [(huge_channel, "split_channels"), (huge_residual, "shrink_rows"), (key_bias, "centre_keys")],
)
def test_an_outlier_in_an_encoder_is_mended(tmp_path, plant, remedy):
    folder, ratios = write_seer(tmp_path, "idefics3", plant), []
    view = held_out_showing(images.port_in(Simulation(import_model(folder)).entries), 1).views[0]
    for repair in (True, False):
        module, options = import_model(folder), QuantizationOptions(repair=repair)
        module.body.block.last_op.detach()  # the decoder
        (exact,) = Simulation(module).see(view)
        run_pipeline(module, ",".join(["name-tensors", *rewrites(options)]))
        np.testing.assert_allclose(Simulation(module).see(view)[0], exact, atol=5e-3)
        run_pipeline(module, ",".join(rounding(options)))
        assert (remedy in remedies_in(module)) == repair
        ratios.append(signal_to_noise(exact, Simulation(module).see(view)[0]))
    assert ratios[0] > max(30, ratios[1] + 6)


@extended
def test_the_users_own_pictures_are_calibrated_on(tmp_path):
    from PIL import Image

    model, own = write_seer(tmp_path / "model", "lfm2_vl"), tmp_path / "own"
    own.mkdir()
    Image.fromarray(np.uint8(np.indices((64, 64, 3)).sum(axis=0) % 2 * 255)).save(own / "a.png")
    flags, texts = (
        ("--soc", "SM8650", "--compile-to", "calibrate", "-o", tmp_path / "x.mlir"),
        set(),
    )
    for more in ((), ("--calibration-media", own)):
        succeeds("compile", model, *flags, "--calibration-tokens", "64", *more)
        texts.add((tmp_path / "x.mlir").read_text())
    assert len(texts) == 2
    (own / "notes.txt").write_text("not a picture")
    assert "notes.txt" in refusal("compile", model, *flags, "--calibration-media", own)


@extended
def test_text_only_gives_the_text_models_own_bundle(tmp_path):
    model = write_seer(tmp_path / "model", "qwen3_5")
    flags = ("--mode", "cpu", "--no-gate", "--context", "32", "--verify-rows", "0")
    succeeds("compile", model, *flags, "--text-only", "-o", tmp_path / "asked")
    (model / "preprocessor_config.json").unlink(), (model / "processor_config.json").unlink()
    warned = succeeds("compile", model, *flags, "-o", tmp_path / "bare").err
    assert "leaves out visual" in warned
    assert "put the model's preprocessor_config.json beside" in warned
    assert files_of(tmp_path / "asked") == files_of(tmp_path / "bare")
    assert [entry.name for entry in Bundle.open(tmp_path / "bare").manifest.entries] == ["generate"]


@extended
def test_a_longer_context_keeps_the_steps_that_text_would_have(tmp_path):
    model = write_seer(tmp_path, "lfm2_vl")

    def steps(*flags):
        text = succeeds("compile", model, "--soc", "SM8650", "--print-pipeline", *flags).out
        return text.partition("bind-kv-cache")[2].partition("partition")[0]

    assert "context=4096" in steps()
    assert "1x1024" in steps()
    assert "4096" not in steps("--text-only") + steps("--context", "1024")
    assert "encode" not in steps("--runtime", "genie")


@pytest.mark.parametrize(
    ("name", "vision", "flags", "named"),
    [
        ("idefics3", {"hidden_act": "relu"}, "", "add --text-only"),
        ("idefics3", {"image_size": 48}, "", "whole blocks of 4"),
        ("idefics3", {"num_hidden_layers": 3}, "", "layers.2.layer_norm1.weight is missing"),
        ("idefics3", {}, "--image-tokens 9", "a view always takes 4 tokens"),
        ("gemma3", {"model_type": "clip_vision_model"}, "", "not implemented"),
        ("gemma3", {}, "--chunk 8", "--chunk 8 would part them"),
        ("qwen3_vl", {"deepstack_visual_indexes": [3]}, "", "layers of the tower's 3"),
        ("qwen3_vl", {}, "--image-tokens 1025", "at most 1024"),
    ],
)
def test_what_cannot_be_compiled_is_refused_by_name(tmp_path, name, vision, flags, named):
    settings = json.loads((write_seer(model := tmp_path / "m", name) / "config.json").read_text())
    write_json(
        model / "config.json", settings | {"vision_config": settings["vision_config"] | vision}
    )
    assert named in refusal("compile", model, "--mode", "cpu", *flags.split(), "-o", tmp_path / "b")


def test_an_adapter_is_merged_into_the_tower_too(tmp_path):
    model, module = write_seer(tmp_path / "model", "gemma3"), "encoder.layers.1.self_attn.q_proj"
    (lora := tmp_path / "lora").mkdir()
    write_json(lora / "adapter_config.json", {"peft_type": "LORA", "r": 1, "lora_alpha": 1})
    stem, ones = f"base_model.model.vision_tower.vision_model.{module}", np.ones((1, 64), "f4")
    factors = {f"{stem}.lora_A.weight": ones, f"{stem}.lora_B.weight": ones.T}
    save_file(factors, lora / "adapter_model.safetensors")
    both = (
        open_model(model, each).weights[f"vision_tower.{module}.weight"] for each in ([], [lora])
    )
    np.testing.assert_allclose(next(both).read() + 1, next(both).read())


def test_a_checkpoint_without_its_towers_weights_gives_its_text_model(tmp_path, capsys):
    file = write_seer(tmp_path, "gemma3") / "model.safetensors"
    save_file({name: x for name, x in load_file(file).items() if "language" in name}, file)
    assert len(Simulation(import_model(tmp_path)).entries) == 1
    assert "holds none of its tower" in capsys.readouterr().err


@extended
def test_explain_and_the_check_of_each_pass_cover_the_tower(tmp_path):
    model, text = write_seer(tmp_path / "model", "qwen3_vl"), tmp_path / "model.mlir"
    flags = ("--soc", "SM8450", *QUICK[:5], "--length", "1024", "--format", "json")
    whole, alone = (succeeds("explain", model, *flags, *x).json for x in ([], ["--text-only"]))
    assert whole["ops"] > alone["ops"] > 0
    succeeds("import", model, "--image-tokens", "6", "-o", text)
    assert_same_results(module := load_module(text), "fold-norms,rotate-residual")
    earlier = Results.of(module)
    multiply(returned(next(functions(module))).operands[0].owner, 1, np.float32(-1))
    assert Results.of(module).change_from(earlier)[0] > 0.1
