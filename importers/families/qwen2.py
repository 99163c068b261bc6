"""Qwen1.5, 2 and 2.5, which add biases to queries, keys and values."""

from npuc.importers.decoder import QKV
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import decoder_config

QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    lambda settings: decoder_config(settings, biased=QKV),
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    gguf=InGguf("qwen2", gguf.decoder_config),
)
