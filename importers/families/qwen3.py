"""Qwen3, which has norms on queries and keys, and a head size of its own."""

from npuc.importers.decoder import ATTENTION, DecoderConfig
from npuc.importers.families.qwen2 import QWEN2
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import biases, decoder_config
from npuc.importers.settings import Settings


def _read(settings: Settings) -> DecoderConfig:
    return decoder_config(settings, biases(settings, attention_bias=ATTENTION), qk_norm=True)


QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    _read,
    defaults={**QWEN2.defaults, "head_dim": 128},
    gguf=InGguf("qwen3", lambda contents: gguf.decoder_config(contents, qk_norm=True)),
)
