"""Mistral: Llama with a sliding window. In GGUF it is called llama."""

from npuc.importers.family import Family, Multimodal
from npuc.importers.hf.config import decoder_config

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    decoder_config,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
MISTRAL3 = Multimodal("mistral3", "Mistral3ForConditionalGeneration", "mistral")
