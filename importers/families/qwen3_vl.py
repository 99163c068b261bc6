"""Qwen3-VL, whose text model is Qwen3 with M-RoPE."""

from npuc.importers.decoder import ATTENTION, DecoderConfig
from npuc.importers.families.qwen3 import QWEN3
from npuc.importers.family import Family, Multimodal
from npuc.importers.hf.config import biases, decoder_config
from npuc.importers.settings import Settings
from npuc.importers.towers import QwenTower


def _read(settings: Settings) -> DecoderConfig:
    # In text, the three positions that mrope_section shares the frequencies among are equal.
    biased = biases(settings, attention_bias=ATTENTION)
    return decoder_config(settings, biased, qk_norm=True, reads=["mrope_section"])


QWEN3_VL_TEXT = Family(
    "qwen3_vl_text",
    "Qwen3VLTextModel",
    _read,
    defaults={**QWEN3.defaults, "max_position_embeddings": 128_000, "rope_theta": 500_000},
)
QWEN3_VL = Multimodal(
    "qwen3_vl", "Qwen3VLForConditionalGeneration", "qwen3_vl_text", False, QwenTower.read
)
