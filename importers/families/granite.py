"""Granite 3: Llama with multipliers on the embedding, the scores, each block and the logits."""

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.importers.blocks import Blocks
from npuc.importers.decoder import ATTENTION, MLP, DecoderConfig
from npuc.importers.families.llama import with_halves_apart
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import biases, decoder_config
from npuc.importers.settings import Settings

_IN_JSON = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_IN_GGUF = ("embedding_scale", "attention.scale", "residual_scale", "logit_scale")


@attrs.frozen(kw_only=True)
class GraniteConfig(DecoderConfig):
    logit_divisor: float

    def logits(self, net: Blocks, x: SSAValue) -> SSAValue:
        normal = self.norm(net, "model.norm", x)
        net.scale_channels(normal, np.array(1 / self.logit_divisor))
        return net.linear("lm_head", normal, self.vocabulary)


def _multiplied(
    usual: DecoderConfig, embedding: float, scores: float, blocks: float, logits: float
) -> GraniteConfig:
    """The whole residual stream is divided by the blocks' multiplier, which then costs no op.

    Only norms read the stream, and nothing in them but the epsilon notices.
    """
    return usual.extended(
        GraniteConfig,
        embedding_scale=embedding / blocks,
        norm_epsilon=usual.norm_epsilon / blocks**2,
        score_scale=scores,
        logit_divisor=logits,
    )


def _read(settings: Settings) -> GraniteConfig:
    biased = biases(settings, attention_bias=ATTENTION, mlp_bias=MLP)
    usual = decoder_config(settings.changed(sliding_window=None), biased, reads=_IN_JSON)
    return _multiplied(usual, *(settings.positive(key, 1) for key in _IN_JSON))


def _read_gguf(contents: gguf.Contents) -> GraniteConfig:
    settings, usual = contents.settings, gguf.decoder_config(contents, reads=_IN_GGUF)
    if not settings.flag(key := contents.key("rope.scaling.finetuned"), True):
        raise settings.wrong(key, "turns Granite's RoPE off, which is not implemented")
    given = zip(map(contents.key, _IN_GGUF), (1, usual.head_size**-0.5, 1, 1), strict=True)
    return _multiplied(usual, *(settings.positive(key, default) for key, default in given))


GRANITE = Family(
    "granite",
    "GraniteForCausalLM",
    _read,
    defaults={"max_position_embeddings": 2048},
    gguf=InGguf("granite", _read_gguf, restore=with_halves_apart),
)
