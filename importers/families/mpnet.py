"""MPNet: RoBERTa with no token types, whose attention adds a learned bias for each distance."""

import bisect
from typing import Any, ClassVar

import attrs

from npuc.dialects import blocks, llm
from npuc.importers.blocks import Blocks
from npuc.importers.encoder import EncoderConfig, encoder_config, tensor_name
from npuc.importers.families.roberta import RobertaConfig
from npuc.importers.family import Family
from npuc.importers.settings import Settings

# The least distance in each bucket: eight of one each, and then steps of √2, rounded up.
_STARTS = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)
_BUCKETS = 2 * len(_STARTS)
_REACH = _STARTS[-1]


@attrs.frozen(kw_only=True)
class MpnetConfig(RobertaConfig):
    ATTENTION: ClassVar[tuple[str, ...]] = ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")

    def attending(self, net: Blocks) -> dict[str, Any]:
        table = net.weight("encoder.relative_attention_bias.weight", _BUCKETS, self.heads)
        buckets = [
            bisect.bisect(_STARTS, abs(distance)) - 1 + (distance > 0) * len(_STARTS)
            for distance in range(-_REACH, _REACH + 1)
        ]
        bias = llm.WeightAttr(blocks.taken_rows(table, buckets))
        return super().attending(net) | {"distance_bias": bias, "reach": _REACH}


def _read(settings: Settings) -> EncoderConfig:
    if settings.get("relative_attention_num_buckets", _BUCKETS) != _BUCKETS:
        raise settings.wrong("relative_attention_num_buckets", f"must be {_BUCKETS}")
    return attrs.evolve(encoder_config(settings, MpnetConfig, first_position=2), token_types=0)


MPNET = Family("mpnet", "MPNetForMaskedLM", _read, tensor_name=tensor_name)
