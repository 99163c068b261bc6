"""Tiny seeded embedders and rerankers, saved as sentence-transformers saves them, without torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from npuc.importers.checkpoint import read_config
from tests.checkpoints import SPECIAL_TOKENS, _write_tokenizer, write_json

_CLASSES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "mpnet": "MPNet",
    "qwen3": "Qwen3",
}
_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": 130,
    "pad_token_id": 1,
}
_OWN = {
    "bert": {"type_vocab_size": 2},
    "roberta": {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32, "rope_theta": 10000.0},
}


def write_embedder(
    folder, family="bert", *, pooling="mean", dense=0, normalize=True, longest=64, prompts=None
):
    """`dense` is the width of a dense layer after the pooling, or 0 for none."""
    folder = _write_config(folder, family, "Model", longest)
    modules = {"Transformer": None, "Pooling": {"embedding_dimension": 64, "pooling_mode": pooling}}
    if dense:
        modules["Dense"] = {"in_features": 64, "out_features": dense, "bias": True}
        modules["Dense"]["activation_function"] = "torch.nn.modules.activation.Tanh"
    if normalize:
        modules["Normalize"] = None
    listed = []
    for index, (kind, settings) in enumerate(modules.items()):
        path = f"{index}_{kind}" if index else ""
        type_ = f"sentence_transformers.models.{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": type_})
        (folder / path).mkdir(exist_ok=True)
        if settings:
            write_json(folder / path / "config.json", settings)
    write_json(folder / "modules.json", listed)
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts or {}})
    return _write_weights(folder, "")


def write_reranker(folder, family="bert", *, longest=64):
    folder = _write_config(folder, family, "ForSequenceClassification", longest, id2label={0: "0"})
    return _write_weights(folder, {"xlm-roberta": "roberta."}.get(family, f"{family}."))


def _write_config(folder, family, head, longest, **more):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    named = {"model_type": family, "architectures": [_CLASSES[family] + head]}
    write_json(folder / "config.json", named | _SIZES | _OWN.get(family, {}) | more)
    _write_tokenizer(folder, adds_start_token=True)
    definition = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    processor, end = definition["post_processor"], "<|end|>"
    processor["special_tokens"][end] = {"id": end, "ids": [SPECIAL_TOKENS[end]], "tokens": [end]}
    processor["single"].append({"SpecialToken": {"id": end, "type_id": 0}})
    second = int(family == "bert")
    processor["pair"] = [
        *processor["single"],
        {"Sequence": {"id": "B", "type_id": second}},
        {"SpecialToken": {"id": end, "type_id": second}},
    ]
    write_json(folder / "tokenizer.json", definition)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|turn|>"}
    settings |= {"model_max_length": longest, "model_input_names": inputs}
    write_json(folder / "tokenizer_config.json", settings)
    return folder


def _write_weights(folder, prefix):
    random, files = np.random.RandomState(0), {}
    for name, shape in sorted(read_config(folder).tensor_shapes().items()):
        values = random.standard_normal(shape)
        if "norm" in name.lower() and name.endswith("weight"):
            values = 1 + 0.2 * values
        elif name.endswith(".bias"):
            values *= 0.1
        elif "embed" not in name and "attention_bias" not in name:
            values /= np.sqrt(shape[-1])
        home, _, inner = name.partition(".")
        if not home.endswith("_Dense"):
            in_body = home in ("embeddings", "encoder", "pooler")
            home, inner = "", prefix + name if in_body else name
            inner = inner if prefix else inner.removeprefix("model.")
        files.setdefault(home, {})[inner] = values.astype(np.float32)
    for home, tensors in files.items():
        save_file(tensors, folder / home / "model.safetensors", {"format": "pt"})
    return folder
