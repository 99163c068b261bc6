"""Qwen3, which has norms on queries and keys, and a head size of its own; and its experts."""

from npuc.importers.config import MOST_LAYERS
from npuc.importers.decoder import ATTENTION, DecoderConfig
from npuc.importers.experts import COUNT_KEYS, Experts
from npuc.importers.families.qwen2 import QWEN2
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import biases, decoder_config
from npuc.importers.settings import Settings


def _read(settings: Settings) -> DecoderConfig:
    return decoder_config(settings, biases(settings, attention_bias=ATTENTION), qk_norm=True)


def _read_moe(settings: Settings) -> DecoderConfig:
    biased = biases(settings, attention_bias=ATTENTION)
    usual = decoder_config(settings, biased, True, reads=COUNT_KEYS, slides=lambda layer: True)
    step, dense = settings.count("decoder_sparse_step", MOST_LAYERS, 1), "mlp_only_layers"
    listed = settings.get(dense, [])
    if not isinstance(listed, list) or any(type(number) is not int for number in listed):
        raise settings.wrong(dense, "must be a list of layers' numbers")
    experts = Experts.read(
        settings,
        "moe_intermediate_size",
        128,
        normalize=settings.flag("norm_topk_prob"),
        dense_layers=frozenset([*listed, *(at for at in range(usual.layers) if (at + 1) % step)]),
    )
    return usual.extended(DecoderConfig, experts=experts)


def _read_moe_gguf(contents: gguf.Contents) -> DecoderConfig:
    usual = gguf.decoder_config(contents, qk_norm=True, reads=gguf.EXPERT_SETTINGS)
    return usual.extended(DecoderConfig, experts=gguf.experts(contents))


QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    _read,
    defaults={**QWEN2.defaults, "head_dim": 128},
    gguf=InGguf("qwen3", lambda contents: gguf.decoder_config(contents, qk_norm=True)),
)
QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    _read_moe,
    defaults={
        "intermediate_size": 6144,
        "max_position_embeddings": 32768,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "use_sliding_window": False,
    },
    gguf=InGguf("qwen3moe", _read_moe_gguf, gguf.MODULES | gguf.expert_modules()),
)
