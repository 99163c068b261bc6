"""Tiny seeded checkpoints of each family, made without torch, and a plain model to check them by.

The tokenizer has one token for each byte (its id is the byte), and then `SPECIAL_TOKENS`.
"""

import json
import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from npuc.importers.checkpoint import open_checkpoint, read_config
from npuc.importers.config import EMBEDDING, LM_HEAD

SPECIAL_TOKENS = {"<|begin|>": 256, "<|turn|>": 257, "<|end|>": 258}
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|turn|>{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)

_COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "bos_token_id": SPECIAL_TOKENS["<|begin|>"],
    "eos_token_id": SPECIAL_TOKENS["<|end|>"],
}
_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
FAMILIES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "llama3": _LLAMA
    | {
        "tie_word_embeddings": False,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "tie_word_embeddings": False,
        "rope_theta": 1000000.0,
        "rms_norm_eps": 1e-6,
    },
    "qwen3": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "tie_word_embeddings": True,
        "head_dim": 32,
        "rope_theta": 1000000.0,
        "rms_norm_eps": 1e-6,
    },
}


def write_checkpoint(folder, family="llama", *, seed=0, dtype="float32", shards=1, **overrides):
    """Write a checkpoint and return its folder. `overrides` are keys of `config.json`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = _COMMON | FAMILIES[family] | {"torch_dtype": dtype} | overrides
    write_json(folder / "config.json", settings)
    config = read_config(folder)
    random = np.random.RandomState(seed)
    element = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    tensors = {
        name: _draw(random, name, shape).astype(element)
        for name, shape in sorted(config.tensor_shapes().items(), key=_drawing_order)
    }
    for name in (name for name in tensors if "norm" in name and "linear_attn" not in name):
        tensors[name] -= getattr(config, "norm_offset", 0)
    _write_tensors(folder, tensors, shards)
    _write_tokenizer(folder, adds_start_token=family == "llama3")
    return folder


def write_json(path, document):
    path.write_text(json.dumps(document, indent=1), encoding="utf-8")


def _drawing_order(entry):
    """The recorded outputs depend on it."""
    name, _ = entry
    if not name.startswith("model.layers."):
        return (-1 if name == EMBEDDING else math.inf, 0)
    return (int(name.split(".")[2]), ("_norm" in name) - ("layernorm" in name))


def _draw(random, name, shape):
    values = random.standard_normal(shape)
    if name in (EMBEDDING, LM_HEAD):
        # Rows past the bytes are short, so that greedy decoding neither stops nor leaves the text.
        values[256:] *= 0.2
        return values * 1.6 / np.sqrt(shape[1])
    if name in ("model.norm.weight", "model.embedding_norm.weight"):
        # With both signs, a tied head doesn't just repeat the last token.
        return np.sign(values) * (1.5 + 0.2 * np.abs(values))
    if name.endswith(("feedforward_layernorm.weight", "per_layer_input_norm.weight")):
        return (0.25 if ".post_" in name else 1) * (1 + 0.2 * values)
    if "norm" in name or name.endswith("layer_scalar"):
        return 1 + 0.2 * values
    if name.endswith("A_log"):
        # From heads that forget within a token to heads that remember for thousands.
        return np.linspace(1.5, -7, len(values))
    if name.endswith("bias"):
        return 0.2 * values
    # The residual stream stays small enough for the latest token to matter in it.
    gain = 0.25 if re.search(r"o_proj|down_proj|out_proj|\.w2\.", name) else 1.0
    return values * gain / np.sqrt(shape[-1])


def _write_tensors(folder, tensors, shards):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    homes = {name: files[place * shards // len(tensors)] for place, name in enumerate(tensors)}
    for file in files:
        part = {name: tensors[name] for name in tensors if homes[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def byte_symbols():
    """The character that stands for each byte in a byte-level vocabulary."""
    spare = iter(range(256, 512))
    visible = [byte > 32 and chr(byte).isprintable() for byte in range(256)]
    return [chr(byte if visible[byte] else next(spare)) for byte in range(256)]


def _write_tokenizer(folder, adds_start_token):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    text = {"Sequence": {"id": "A", "type_id": 0}}
    start = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|begin|>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<|begin|>": {"id": "<|begin|>", "ids": [256], "tokens": ["<|begin|>"]}},
    }
    vocabulary = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": content, "special": True, **flags}
            for content, token in SPECIAL_TOKENS.items()
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": start if adds_start_token else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    write_json(folder / "tokenizer.json", definition)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin|>",
        "eos_token": "<|end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", settings)


class PlainModel:
    """A checkpoint's forward pass in float64, with no IR. Tests hold it to transformers."""

    def __init__(self, model):
        checkpoint = open_checkpoint(model)
        self.config, self.tokenizer = checkpoint.config, checkpoint.tokenizer
        self.weights = {name: w.read().astype(np.float64) for name, w in checkpoint.weights.items()}

    def logits(self, tokens):
        """One row for each token."""
        hidden = self.weights[EMBEDDING][list(tokens)]
        for layer in range(self.config.layers):
            path = f"model.layers.{layer}"
            normed = self._norm(hidden, f"{path}.input_layernorm")
            hidden = hidden + self._attend(normed, f"{path}.self_attn")
            normed = self._norm(hidden, f"{path}.post_attention_layernorm")
            gate, up = (self._project(normed, f"{path}.mlp.{n}_proj") for n in ("gate", "up"))
            hidden = hidden + self._project(
                gate / (1 + np.exp(-gate)) * up, f"{path}.mlp.down_proj"
            )
        return self._project(self._norm(hidden, "model.norm"), "lm_head")

    def greedy(self, tokens, steps, margin=0.0):
        """The next `steps` tokens, or fewer if the best logit ever leads by less than `margin`."""
        reply = []
        while len(reply) < steps:
            logits = self.logits([*tokens, *reply])[-1]
            second, best = np.sort(logits)[-2:]
            if best - second < margin:
                break
            reply.append(int(logits.argmax()))
        return reply

    def clear_prompt(self, length=12, steps=6, margin=0.6):
        """A text of `length` letters and its greedy reply, which varies and survives rounding.

        The text is meant raw, with no chat template. The search grows quickly with `steps`.
        """
        random = np.random.RandomState(length)
        for _ in range(5000):
            text = "".join(random.choice(list("abcdefghijklmnopqrstuvwxyz"), length))
            reply = self.greedy(self.tokenizer.encode(text), steps, margin)
            if len(reply) == steps and len(set(reply)) > steps // 2:
                return text, reply
        raise AssertionError(f"no prompt gives {steps} tokens that each lead by {margin}")

    def _project(self, rows, path):
        return rows @ self.weights[f"{path}.weight"].T + self.weights.get(f"{path}.bias", 0)

    def _norm(self, rows, path):
        mean_square = np.mean(rows**2, -1, keepdims=True)
        scale = self.weights[f"{path}.weight"]
        return rows / np.sqrt(mean_square + self.config.norm_epsilon) * scale

    def _attend(self, rows, path):
        count, size = len(rows), self.config.head_size
        angles = np.outer(np.arange(count), self.config.rope_frequencies)
        cos, sin = np.cos(angles), np.sin(angles)

        def heads(name):
            split = self._project(rows, f"{path}.{name}_proj").reshape(count, -1, size)
            split = split.swapaxes(0, 1).repeat(self.config.heads // split.shape[1], 0)
            if name == "v":
                return split
            if self.config.qk_norm:
                split = self._norm(split, f"{path}.{name}_norm")
            low, high = np.split(split, 2, -1)
            return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

        scores = heads("q") @ heads("k").swapaxes(1, 2) / np.sqrt(size)
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        mixed = (shares / shares.sum(-1, keepdims=True)) @ heads("v")
        return self._project(mixed.swapaxes(0, 1).reshape(count, -1), f"{path}.o_proj")
