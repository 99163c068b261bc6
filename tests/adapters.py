"""Seeded LoRA adapters, as PEFT saves them."""

import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints import write_json


def write_lora(folder, base, *, seed=0, size=0.3, ranks=(4, 2), only="_proj", more=(), **settings):
    """For each matrix with `only` in its name, of about `size` times that matrix. `folder/merged`
    is the base with it merged in, by plain arithmetic."""
    weights, factors, random = (
        load_file(base / "model.safetensors"),
        {},
        np.random.RandomState(seed),
    )
    chosen = [name for name, x in sorted(weights.items()) if only in name and x.ndim == 2]
    for number, name in enumerate(chosen):
        matrix = weights[name].T if settings.get("fan_in_fan_out") else weights[name]
        (outputs, inputs), rank = matrix.shape, ranks[number % len(ranks)]
        scale = 6 / (rank**0.5 if settings.get("use_rslora") else rank)
        down = random.normal(0, rank**-0.5, (rank, inputs)).astype(np.float32)
        up = random.normal(0, size * 1.5 * np.median(abs(matrix)) / scale, (outputs, rank)).astype(
            np.float32
        )
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
        matrix += scale * up @ down
    shutil.copytree(base, folder / "merged")
    save_file(weights, folder / "merged/model.safetensors")
    save_file(factors | dict(more), folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": max(ranks), "lora_alpha": 6}
    write_json(folder / "adapter_config.json", usual | settings)
    return folder
