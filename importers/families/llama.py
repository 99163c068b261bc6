"""Llama 1 to 3.3, and the models that took its shape, such as TinyLlama and SmolLM2."""

from npuc.importers.decoder import ATTENTION, MLP, DecoderConfig
from npuc.importers.family import Family, InGguf, Multimodal
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import biases, decoder_config
from npuc.importers.settings import Settings
from npuc.importers.towers import SmolVlmTower
from npuc.ir.weights import Weight


def _read(settings: Settings) -> DecoderConfig:
    return decoder_config(settings, biases(settings, attention_bias=ATTENTION, mlp_bias=MLP))


def with_halves_apart(config: DecoderConfig, name: str, weight: Weight) -> Weight:
    """llama.cpp puts the two elements that turn together side by side."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return weight
    heads = config.heads if ".q_proj." in name else config.kv_heads
    pairs = weight.reshape([heads, config.head_size // 2, 2, -1]).transpose([0, 2, 1, 3])
    rows = heads * config.head_size
    return pairs.reshape([rows] if name.endswith(".bias") else [rows, -1])


def _read_gguf(contents: gguf.Contents) -> DecoderConfig:
    """With experts, it is Mixtral."""
    if not contents.settings.get(contents.key("expert_count")):
        return gguf.decoder_config(contents)
    usual = gguf.decoder_config(contents, reads=gguf.EXPERT_SETTINGS)
    return usual.extended(DecoderConfig, experts=gguf.experts(contents))


LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    _read,
    defaults={"max_position_embeddings": 2048},
    gguf=InGguf("llama", _read_gguf, gguf.MODULES | gguf.expert_modules(), with_halves_apart),
)
IDEFICS3, SMOLVLM = (
    Multimodal(name.lower(), f"{name}ForConditionalGeneration", "llama", False, SmolVlmTower.read)
    for name in ("Idefics3", "SmolVLM")
)
