"""The models and texts on which importers are held to transformers and llama.cpp."""

import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("recorded")
# Long enough for Llama 3's scaling to matter. Only some rows are recorded, to keep the file small.
TOKENS = np.random.RandomState(0).randint(0, 288, 80).tolist()
ROWS = [0, 1, 40, 79]

MODELS = {
    "llama": {"family": "llama"},
    "llama3": {"family": "llama3"},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3"},
    "llama-biased-float16": {"attention_bias": True, "mlp_bias": True, "dtype": "float16"},
    "llama-linear-rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-no-grouping": {"num_key_value_heads": None, "head_dim": 8},
    "mistral": {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
    "qwen2-tied-sharded": {"family": "qwen2", "tie_word_embeddings": True, "shards": 3},
    "qwen3-untied-bfloat16": {"family": "qwen3", "tie_word_embeddings": False, "dtype": "bfloat16"},
}

TEXTS = [
    "",
    " ",
    "The compiler puts the model on the phone.",
    "  two  spaces,\ttabs\n\nand lines \r\n",
    "I'll say it's 1234567 times, won't I? DON'T!",
    "naïve café, 東京, Привет 🙂‍↔️",
    "<s>start<|turn|> the end</s>then<|end|>more",
    "if (x >= 10) { return a[i]+b; }  // 3.14159",
]


def recorded_logits(source):
    return np.load(RECORDED / f"{source}.npz")


def recorded_tokens():
    return json.loads((RECORDED / "llama_cpp_tokens.json").read_text(encoding="utf-8"))
