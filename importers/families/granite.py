"""Granite 3: Llama with multipliers on the embedding, the scores, each block and the logits."""

from collections.abc import Sequence

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.importers.blocks import Blocks
from npuc.importers.decoder import ATTENTION, MLP, DecoderConfig
from npuc.importers.experts import COUNT_KEYS, Experts
from npuc.importers.families.llama import with_halves_apart
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import biases, decoder_config
from npuc.importers.settings import Settings

_IN_JSON = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_IN_GGUF = ("embedding_scale", "attention.scale", "residual_scale", "logit_scale")
_MOE = {"block": "block_sparse_moe", "router": "router"}
_MOE_NAMES = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.weight": "router.weight",
}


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


def _read(settings: Settings, more: Sequence[str] = ()) -> GraniteConfig:
    biased = biases(settings, attention_bias=ATTENTION, mlp_bias=MLP)
    usual = decoder_config(settings.changed(sliding_window=None), biased, reads=(*_IN_JSON, *more))
    return _multiplied(usual, *(settings.positive(key, 1) for key in _IN_JSON))


def _read_gguf(contents: gguf.Contents, more: Sequence[str] = ()) -> GraniteConfig:
    settings, usual = contents.settings, gguf.decoder_config(contents, reads=(*_IN_GGUF, *more))
    if not settings.flag(key := contents.key("rope.scaling.finetuned"), True):
        raise settings.wrong(key, "turns Granite's RoPE off, which is not implemented")
    given = zip(map(contents.key, _IN_GGUF), (1, usual.head_size**-0.5, 1, 1), strict=True)
    return _multiplied(usual, *(settings.positive(key, default) for key, default in given))


def _read_moe(settings: Settings) -> GraniteConfig:
    experts = Experts.read(settings, "intermediate_size", 8, stored="joined", **_MOE)
    return attrs.evolve(_read(settings, COUNT_KEYS), experts=experts)


def _read_moe_gguf(contents: gguf.Contents) -> GraniteConfig:
    usual = _read_gguf(contents, gguf.EXPERT_SETTINGS)
    return attrs.evolve(usual, experts=gguf.experts(contents, **_MOE))


def _moe_name(name: str) -> str:
    for stored, own in _MOE_NAMES.items():
        name = name.replace(f"_moe.{stored}", f"_moe.{own}")
    return name


GRANITE = Family(
    "granite",
    "GraniteForCausalLM",
    _read,
    defaults={"max_position_embeddings": 2048},
    gguf=InGguf("granite", _read_gguf, restore=with_halves_apart),
)
GRANITE_MOE = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    _read_moe,
    defaults={**GRANITE.defaults, "num_experts_per_tok": 2},
    tensor_name=_moe_name,
    gguf=InGguf(
        "granitemoe", _read_moe_gguf, gguf.MODULES | gguf.expert_modules(**_MOE), with_halves_apart
    ),
)
