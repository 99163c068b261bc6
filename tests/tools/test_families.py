"""Each family through the whole compiler, with outliers like Gemma's, and over a long text."""

from contextlib import ExitStack

import numpy as np
import pytest

import npuc
from npuc.dialects.step.simulate import logits_of
from npuc.importers.model import import_model
from npuc.runtime.executors import open_npu
from npuc.runtime.scoring import Score
from npuc.runtime.stepper import Stepper
from npuc.tools.running.model import Model
from tests.importers.families import TYPICAL, write_case
from tests.importers.test_checkpoint import edit_tensors

pytestmark = pytest.mark.extended

SMALL = {"context": 64, "chunk": 24, "verify_rows": 0}
ON_NPU = SMALL | {"extra_graphs": False, "calibration_tokens": 512, "strict": True}
PROMPT = list(b"a rose is a rose is a rose is")


@pytest.mark.parametrize("name", TYPICAL)
def test_every_mode_passes_the_gate_and_the_emulator_agrees(tmp_path, name):
    model = write_case(tmp_path / "model", name)
    modes = {
        "cpu": SMALL,
        "npu-prefill": ON_NPU | {"soc": "SM8750", "emulator_check": "none"},
        "hybrid": ON_NPU | {"soc": "SM8550"},
    }
    for mode, options in modes.items():
        bundle = npuc.compile(model, tmp_path / mode, mode=mode, **options)
        assert bundle.manifest.reports["gate"]["kl"] < 0.01
    assert {graph.target for graph in bundle.manifest.graphs.values()} == {"npu"}
    with Model(bundle, "emulator", native=True) as native:
        reply = native.generate(PROMPT, max_tokens=6).tokens
    with ExitStack() as stack:
        twin = Stepper(bundle, open_npu(bundle, "twin", stack), 1)
        logits = twin.prefill([*PROMPT, *reply[:-1]], len(PROMPT) - 1)
    # A near tie may go either way.
    assert (logits.max(axis=1) - logits[range(len(reply)), reply]).max() < 0.1


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "phi3", "lfm2", "qwen3_5"])
@pytest.mark.parametrize("soc", ["SM8450", "SM8850"])
def test_no_op_leaves_the_npu_of_an_older_or_a_newer_chip(tmp_path, name, soc):
    model = write_case(tmp_path / "model", name)
    bundle = npuc.compile(model, tmp_path / "bundle", soc=soc, **ON_NPU)
    assert {graph.target for graph in bundle.manifest.graphs.values()} == {"npu"}
    assert bundle.manifest.reports["gate"]["kl"] < 0.01


def past_float16(tensors):
    """As in Gemma: a norm after a block writes one channel so large that the norms that read it
    must drop it, and make up for its share of the mean square."""
    tensors["model.layers.0.post_feedforward_layernorm.weight"][3] = 2e5
    for name, values in tensors.items():
        if name.endswith(("input_layernorm.weight", "pre_feedforward_layernorm.weight")):
            values[3] = -1
    tensors["model.norm.weight"][3] = -1


def huge_before_a_norm(tensors):
    tensors["model.layers.0.mlp.up_proj.weight"][9] *= 3e4
    tensors["model.layers.1.self_attn.o_proj.weight"] *= 1e5


def huge_first_token(tensors):
    tensors["model.embed_tokens.weight"][ord("w"), 5] = 1e4


@pytest.mark.parametrize("plant", [past_float16, huge_before_a_norm, huge_first_token])
@pytest.mark.parametrize("mode", ["hybrid", "cpu"])
def test_outliers_around_norms_after_blocks_do_no_harm(tmp_path, plant, mode):
    model = write_case(tmp_path / "model", "gemma3", tie_word_embeddings=False)
    edit_tensors(model, plant)
    options = SMALL if mode == "cpu" else ON_NPU | {"soc": "SM8650", "emulator_check": "none"}
    bundle = npuc.compile(model, tmp_path / "bundle", mode=mode, **options)
    assert bundle.manifest.reports["gate"]["kl"] < 0.01


@pytest.mark.parametrize("chunk", [1, 128])
def test_a_quantized_state_does_not_drift_over_4096_tokens(tmp_path, chunk):
    kinds = ["linear_attention"] * 2
    model = write_case(tmp_path / "model", "qwen3_5", num_hidden_layers=2, layer_types=kinds)
    options = ON_NPU | {"context": 4096, "chunk": 128, "emulator_check": "none", "gate": False}
    bundle = npuc.compile(model, tmp_path / "bundle", soc="SM8650", **options)
    tokens = np.random.default_rng(0).choice([*b"abcdefghijklmnopqrstuvwxyz ,."], 4096).tolist()
    with ExitStack() as stack:
        twin = Stepper(bundle, open_npu(bundle, "twin", stack), 1)
        steps = [twin.prefill(tokens[at : at + chunk], 0) for at in range(0, 4096, chunk)]
    logits, exact = np.concatenate(steps), logits_of(import_model(model), tokens)
    early, late = Score(), Score()
    early.add(logits[256:768], exact[256:768], tokens[256:768])
    late.add(logits[-512:], exact[-512:], tokens[-512:])
    assert late.kl < min(1.5 * early.kl, 0.005)
