"""The example family computes what transformers does, on every target."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import npuc
from npuc.dialects.step.simulate import logits_of
from npuc.ir import registry
from npuc.passes.quant.calibrate import Calibrate
from npuc.plugin import functions, import_model
from tests.checkpoints import write_checkpoint, write_json
from tests.commands import SMALL, succeeds

PLUGIN = Path(__file__).parents[2] / "examples" / "npuc-gpt2" / "npuc_gpt2.py"
PROMPT = "A small GPT"
CONFIG = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    **{"n_layer": 2, "n_embd": 48, "n_head": 3, "n_inner": 80, "n_positions": 1024},
    **{"vocab_size": 259, "layer_norm_epsilon": 1e-3, "scale_attn_by_inverse_layer_idx": True},
    **{"bos_token_id": 256, "eos_token_id": 258},
}
# From transformers' GPT2LMHeadModel: the last row's first logits, and its greedy tokens.
LOGITS = [3.98826, -1.18727, -0.63679, -1.31038, -0.49353, -4.27541, -0.41134, -2.65203]
GREEDY = [34, 34, 34, 34]


def write_gpt2(folder, prefix="transformer."):
    write_checkpoint(folder, num_hidden_layers=1)  # for its tokenizer
    write_json(folder / "config.json", CONFIG)
    random = np.random.RandomState(3)
    tensors = {"wte.weight": random.normal(0, 0.3, (259, 48))}
    tensors["wpe.weight"] = np.tile(random.normal(0, 0.3, (64, 48)), (16, 1))
    layer = {"attn.c_attn": (48, 144), "attn.c_proj": (48, 48), "ln_1": (48,), "ln_2": (48,)}
    layer |= {"mlp.c_fc": (48, 80), "mlp.c_proj": (80, 48)}
    modules = {f"h.{n}.{name}": shape for n in (0, 1) for name, shape in layer.items()}
    for name, shape in (modules | {"ln_f": (48,)}).items():
        tensors[f"{name}.weight"] = random.normal(len(shape) == 1, 0.15, shape)
        tensors[f"{name}.bias"] = random.normal(0, 0.2, shape[-1])
    tensors["h.0.attn.bias"] = np.tri(64)[None, None]
    stored = {prefix + name: values.astype(np.float32) for name, values in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_the_float_logits_are_those_of_transformers(tmp_path, prefix):
    with registry.loaded([PLUGIN]):
        logits = logits_of(import_model(write_gpt2(tmp_path, prefix)), list(PROMPT.encode()))
    np.testing.assert_allclose(logits[-1, : len(LOGITS)], LOGITS, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "places"),
    [
        (SMALL, ["twin", "emulator"]),
        pytest.param(["--mode", "cpu", "--context", 64], ["twin"], marks=pytest.mark.extended),
    ],
)
def test_it_compiles_and_gives_the_tokens_of_transformers(tmp_path, flags, places):
    model, bundle = write_gpt2(tmp_path / "model"), tmp_path / "bundle"
    succeeds("compile", model, *flags, "--load", PLUGIN, "-o", bundle)
    greedy = ("--raw", "--temperature", 0, "--max-tokens", len(GREEDY), "--format", "json")
    for place in places:
        reply = succeeds("run", bundle, "--on", place, "--prompt", PROMPT, *greedy)
        assert json.loads(reply.out)["tokens"] == GREEDY


def test_calibration_reaches_every_learned_position(tmp_path):
    with registry.loaded([PLUGIN]):
        module = import_model(write_gpt2(tmp_path))
    for tokens in (256, 1024):
        samples = Calibrate(tokens=tokens).samples(module, next(functions(module)))
        assert all(positions[0] == 0 for _, positions in samples)
        assert len(np.unique(np.concatenate([positions for _, positions in samples]))) > 1020


def test_a_context_past_the_learned_positions_is_refused(tmp_path):
    with pytest.raises(npuc.InputError, match="has learned 1024 positions"):
        npuc.compile(
            write_gpt2(tmp_path / "model"),
            tmp_path / "out",
            mode="cpu",
            context=1025,
            load=[PLUGIN],
        )
