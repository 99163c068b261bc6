"""Gemma 3: sliding and full layers with a RoPE each, norms after the blocks too, and GELU."""

from collections.abc import Callable, Sequence

import attrs
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers.blocks import Blocks
from npuc.importers.config import MOST_LAYERS, WIDEST_HEAD
from npuc.importers.decoder import ATTENTION, DecoderConfig
from npuc.importers.family import Family, InGguf, Multimodal
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import FULL, SLIDING, biases, decoder_config, refuse_unimplemented
from npuc.importers.rope import Rope, read_rope
from npuc.importers.settings import Settings
from npuc.importers.towers import Gemma3Tower
from npuc.ir.weights import Weight

SOFT_CAP = "final_logit_softcapping"
GGUF_SETTINGS = (SOFT_CAP, "rope.freq_base_swa", "attention.sliding_window_pattern")
GGUF_MODULES = gguf.MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GELU_FORMS = {"gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu": "none"}
_USUAL_PERIOD = 6
_LAYERS_OF_27B = 62


@attrs.frozen(kw_only=True)
class Gemma3Config(DecoderConfig):
    sliding_rope: Rope
    gelu_form: str = "tanh"
    logit_limit: float | None = None

    def rope_of(self, layer: int) -> Rope | None:
        return self.sliding_rope if layer in self.sliding_layers else super().rope_of(layer)

    def layer(self, net: Blocks, number: int, x: SSAValue, rope: Sequence[SSAValue]) -> SSAValue:
        path = f"model.layers.{number}"
        return self.blocks(
            net,
            path,
            x,
            lambda normal: self.mixer(net, path, number, normal, rope),
            self.mlp_width,
        )

    def blocks(
        self, net: Blocks, path: str, x: SSAValue, mix: Callable[[SSAValue], SSAValue], width: int
    ) -> SSAValue:
        """Attention, and then an MLP of this width, each between two norms."""
        mixed = mix(self.norm(net, f"{path}.input_layernorm", x))
        x = net.add(path, x, self.norm(net, f"{path}.post_attention_layernorm", mixed))
        normal, mlp = self.norm(net, f"{path}.pre_feedforward_layernorm", x), f"{path}.mlp"
        gate = self.linear(net, f"{mlp}.gate_proj", normal, width)
        up = self.linear(net, f"{mlp}.up_proj", normal, width)
        y = self.linear(net, f"{mlp}.down_proj", self.gated(net, mlp, gate, up), self.width)
        return net.add(path, x, self.norm(net, f"{path}.post_feedforward_layernorm", y))

    def gated(self, net: Blocks, path: str, gate: SSAValue, up: SSAValue) -> SSAValue:
        opening = net.op(path, llm.GeluOp, gate, approximate=self.gelu_form)
        return net.op(path, llm.MulOp, opening, up)

    def logits(self, net: Blocks, x: SSAValue) -> SSAValue:
        logits, limit = super().logits(net, x), self.logit_limit
        return net.op("lm_head", llm.SoftCapOp, logits, limit=limit) if limit else logits


def read_gemma(settings: Settings, full: Settings, sliding: Settings, size: int) -> Gemma3Config:
    """What Gemma 3 and 4 share, given each kind of layer's RoPE and a sliding head's size."""
    if (activation := settings.text("hidden_activation", "gelu_pytorch_tanh")) not in _GELU_FORMS:
        raise settings.wrong("hidden_activation", "is not implemented for this model")
    refuse_unimplemented(settings, reads=(SOFT_CAP, "hidden_act"))
    for rope in (full, sliding):
        is_proportional = rope.get("rope_type") == "proportional"
        refuse_unimplemented(rope, reads=["partial_rotary_factor"] * is_proportional)
    period = settings.count("sliding_window_pattern", MOST_LAYERS, _USUAL_PERIOD)
    usual = decoder_config(
        settings.changed(rope_scaling=None, rope_parameters=full.values),
        biases(settings, attention_bias=ATTENTION),
        qk_norm=True,
        reads=(SOFT_CAP, "hidden_act", "partial_rotary_factor"),
        slides=lambda layer: (layer + 1) % period != 0,
    )
    return usual.extended(
        Gemma3Config,
        embedding_scale=usual.width**0.5,
        sliding_rope=read_rope(sliding, size, usual.longest_context),
        gelu_form=_GELU_FORMS[activation],
        logit_limit=settings.positive(SOFT_CAP) if settings.get(SOFT_CAP) else None,
    )


def read_gemma_gguf(contents: gguf.Contents, usual: DecoderConfig, size: int) -> Gemma3Config:
    settings, key = contents.settings, contents.key("attention.sliding_window_pattern")
    if isinstance(settings.get(key), list):
        slides = settings.each_layer(key, usual.layers, (False, True)) or []
    else:
        period = settings.count(key, MOST_LAYERS, _USUAL_PERIOD)
        slides = [(layer + 1) % period != 0 for layer in range(usual.layers)]
    theta = settings.positive(contents.key("rope.freq_base_swa"), 10_000)
    rope, cap = Settings({"rope_theta": theta}, settings.source), contents.key(SOFT_CAP)
    return usual.extended(
        Gemma3Config,
        embedding_scale=usual.width**0.5,
        sliding_layers=frozenset(layer for layer in usual.sliding_layers if slides[layer]),
        sliding_rope=read_rope(rope, size, usual.longest_context),
        logit_limit=settings.positive(cap) if settings.get(cap) else None,
    )


def _read(settings: Settings) -> Gemma3Config:
    """transformers 4 keeps RoPE's settings at the top, and 5 by the kind of layer."""

    def rope(kind: str, theta: str) -> Settings:
        own = settings.section("rope_parameters").section(kind)
        return own.changed(rope_theta=own.get("rope_theta", settings.get(theta)))

    full = rope(FULL, "rope_theta").changed(**settings.section("rope_scaling").values)
    size = settings.count("head_dim", WIDEST_HEAD)
    config = read_gemma(settings, full, rope(SLIDING, "rope_local_base_freq"), size)
    scale = settings.positive("query_pre_attn_scalar") ** -0.5
    return attrs.evolve(config, norm_offset=1, score_scale=scale)


def _read_gguf(contents: gguf.Contents) -> Gemma3Config:
    usual = gguf.decoder_config(contents, qk_norm=True, reads=GGUF_SETTINGS)
    # The file lacks query_pre_attn_scalar, so llama.cpp knows the one odd model by its depth.
    scalar = usual.width / usual.heads if usual.layers == _LAYERS_OF_27B else usual.head_size
    config = read_gemma_gguf(contents, usual, usual.head_size)
    return attrs.evolve(config, norm_offset=1, score_scale=scalar**-0.5)


def _without_offset(config: Gemma3Config, name: str, weight: Weight) -> Weight:
    return weight + -1.0 if name.endswith("norm.weight") else weight


GEMMA3_TEXT = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _read,
    defaults={
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 10_000,
        "rope_theta": 1_000_000,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "vocab_size": 262208,
    },
    gguf=InGguf("gemma3", _read_gguf, GGUF_MODULES, _without_offset),
)
GEMMA3 = Multimodal(
    "gemma3", "Gemma3ForConditionalGeneration", "gemma3_text", tower=Gemma3Tower.read
)
