"""Mistral: Llama with a sliding window. Mixtral has experts. In GGUF both are called llama."""

from npuc.importers.decoder import DecoderConfig
from npuc.importers.experts import COUNT_KEYS, Experts
from npuc.importers.family import Family, Multimodal
from npuc.importers.hf.config import decoder_config
from npuc.importers.settings import Settings


def _read_mixtral(settings: Settings) -> DecoderConfig:
    experts = Experts.read(settings, "intermediate_size", 8, names=("w1", "w3", "w2"))
    return decoder_config(settings, reads=COUNT_KEYS).extended(DecoderConfig, experts=experts)


MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    decoder_config,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
MISTRAL3 = Multimodal("mistral3", "Mistral3ForConditionalGeneration", "mistral")
MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    _read_mixtral,
    defaults={
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,
    },
    tensor_name=lambda name: name.replace(".block_sparse_moe.", ".mlp."),
)
