"""OLMoE: a mixture of experts, whose norms of queries and keys are over all the heads at once."""

import attrs
from xdsl.ir import SSAValue

from npuc.importers.blocks import Blocks
from npuc.importers.decoder import ATTENTION, DecoderConfig
from npuc.importers.experts import COUNT_KEYS, Experts
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import biases, decoder_config
from npuc.importers.settings import Settings


@attrs.frozen(kw_only=True)
class OlmoeConfig(DecoderConfig):
    def linear(self, net: Blocks, path: str, x: SSAValue, outputs: int) -> SSAValue:
        y = super().linear(net, path, x, outputs)
        is_normed = path.endswith((".q_proj", ".k_proj"))
        return self.norm(net, path.removesuffix("proj") + "norm", y) if is_normed else y


def _read(settings: Settings) -> OlmoeConfig:
    biased = biases(settings, attention_bias=ATTENTION)
    usual = decoder_config(settings.changed(sliding_window=None), biased, reads=COUNT_KEYS)
    normalize = settings.flag("norm_topk_prob")
    experts = Experts.read(settings, "intermediate_size", 64, normalize=normalize)
    return usual.extended(OlmoeConfig, experts=experts)


def _read_gguf(contents: gguf.Contents) -> OlmoeConfig:
    usual = gguf.decoder_config(contents, reads=gguf.EXPERT_SETTINGS)
    return usual.extended(OlmoeConfig, experts=gguf.experts(contents, normalize=False))


OLMOE = Family(
    "olmoe",
    "OlmoeForCausalLM",
    _read,
    defaults={
        "intermediate_size": 2048,
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "rms_norm_eps": 1e-5,
    },
    gguf=InGguf("olmoe", _read_gguf, gguf.MODULES | gguf.expert_modules()),
)
