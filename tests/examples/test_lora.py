"""The example plugin changes a compiled bundle as its adapter should."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints import PlainModel, write_checkpoint, write_json
from tests.commands import SMALL, succeeds

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "npuc-lora"
MODULES = ["model.layers.0.self_attn.v_proj", "model.layers.0.mlp.down_proj", "lm_head"]


def write_adapter(folder, model):
    """Save an adapter, and merge it into `model` by plain arithmetic."""
    random, factors = np.random.RandomState(0), {}
    for module in MODULES:
        outputs, inputs = model.weights[f"{module}.weight"].shape
        down, up = random.normal(0, 0.1, (4, inputs)), random.normal(0, 0.1, (outputs, 4))
        factors[f"base_model.model.{module}.lora_A.weight"] = down.astype(np.float32)
        factors[f"base_model.model.{module}.lora_B.weight"] = up.astype(np.float32)
        model.weights[f"{module}.weight"] = model.weights[f"{module}.weight"] + 2 * up @ down
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8})
    return folder


def check_merging(folder, npuc, *flags):
    checkpoint = write_checkpoint(folder / "model", num_hidden_layers=1)
    merged = PlainModel(checkpoint)
    adapter = write_adapter(folder / "my adapter", merged)
    prompt, expected = merged.clear_prompt()
    assert PlainModel(checkpoint).greedy(list(prompt.encode()), len(expected)) != expected
    merge = f'merge-lora{{adapter="{adapter}"}}'
    npuc("compile", checkpoint, *SMALL, "-o", folder / "bundle", "--add-pass", merge, *flags)
    greedy = ("--raw", "--temperature", 0, "--max-tokens", len(expected), "--format", "json")
    assert (
        json.loads(npuc("run", folder / "bundle", "--prompt", prompt, *greedy))["tokens"]
        == expected
    )


def test_as_a_loaded_file(tmp_path):
    check_merging(tmp_path, lambda *words: succeeds(*words).out, "--load", EXAMPLE / "npuc_lora.py")


@pytest.mark.exhaustive
def test_installed_in_a_clean_environment(tmp_path):
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(program, *words):
        command = [str(word) for word in (program, *words)]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # pip builds in the source folder, so it gets a copy.
    unwanted = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=unwanted)
    example, programs = source / EXAMPLE.relative_to(ROOT), tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(programs / "pip", "install", "--no-compile", source, example, "pytest")
    assert "merge-lora  [the plugin 'lora'" in run(programs / "npuc-opt", "--list-passes")
    run(programs / "pytest", shutil.copytree(example / "tests", tmp_path / "example tests"))
    check_merging(tmp_path, lambda *words: run(programs / "npuc", *words))
