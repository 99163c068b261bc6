"""Checkpoints with real models' shapes and random weights, written a layer at a time."""

import itertools
import json
import tempfile
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from npuc.importers.checkpoint import ModelConfig, read_config


def _shape(family: str, *sizes: int, **others: Any) -> dict[str, Any]:
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    keys += " num_key_value_heads vocab_size max_position_embeddings"
    return {"model_type": family, **dict(zip(keys.split(), sizes, strict=True)), **others}


_TIED = {"tie_word_embeddings": True}
SHAPES = {
    "qwen3-0.6b": _shape("qwen3", 1024, 3072, 28, 16, 8, 151936, 40960, head_dim=128, **_TIED),
    "smollm2-135m": _shape("llama", 576, 1536, 30, 9, 3, 49152, 8192, **_TIED),
    "smollm2-1.7b": _shape("llama", 2048, 8192, 24, 32, 32, 49152, 8192, **_TIED),
    "llama-3.2-1b": _shape("llama", 2048, 8192, 16, 32, 8, 128256, 8192, **_TIED),
    "olmo-2-1b-as-llama": _shape("llama", 2048, 8192, 16, 16, 16, 100352, 4096),
    "tinyllama-1.1b": _shape("llama", 2048, 5632, 22, 32, 4, 32000, 2048),
    "qwen1.5-1.8b": _shape("qwen2", 2048, 5504, 24, 16, 16, 151936, 32768),
    "llama-2-7b": _shape("llama", 4096, 11008, 32, 32, 32, 32000, 4096),
    "gemma3-1b": _shape(
        "gemma3_text", 1152, 6912, 26, 4, 1, 262144, 32768, sliding_window=512, **_TIED
    ),
    "qwen3.5-0.8b": _shape(
        "qwen3_5_text", 1024, 3584, 24, 8, 2, 248320, 262144, linear_num_value_heads=16, **_TIED
    ),
    "granite-1b-a400m": _shape("granitemoe", 1024, 512, 24, 16, 8, 49155, 131072, **_TIED)
    | {"num_local_experts": 32, "num_experts_per_tok": 8},
    "lfm2-350m": _shape(
        "lfm2", 1024, 6656, 16, 16, 8, 65536, 128000, full_attn_idxs=[2, 5, 8, 10, 12, 14], **_TIED
    ),
}
# Looking random bytes up among normal quantiles is much faster than drawing normals.
_QUANTILES = np.array([NormalDist(0, 0.02).inv_cdf((n + 0.5) / 256) for n in range(256)], "f2")


def config_of(shape: str) -> ModelConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape]))
        return read_config(Path(folder))


def write_random_checkpoint(
    folder: Path, shape: str, layers: int | None = None, **changes: int
) -> Path:
    folder.mkdir(parents=True)
    config = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, **SHAPES[shape], **changes}
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config))
    random, files = np.random.default_rng(0), {}
    shapes = read_config(folder).tensor_shapes().items()
    groups = itertools.groupby(shapes, key=lambda entry: entry[0].split(".")[:3])
    for number, (_, group) in enumerate(groups):
        tensors = {name: _QUANTILES[random.integers(0, 256, size, "u1")] for name, size in group}
        tensors |= {name: values + 1 for name, values in tensors.items() if "norm" in name}
        save_file(tensors, folder / f"model-{number:05}.safetensors")
        files |= dict.fromkeys(tensors, f"model-{number:05}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
