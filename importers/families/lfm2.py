"""LFM2 and 2.5, in which most layers have a gated short convolution in place of attention."""

from collections.abc import Hashable, Sequence

import attrs
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers import config
from npuc.importers.blocks import Blocks
from npuc.importers.decoder import DecoderConfig
from npuc.importers.experts import COUNT_KEYS, Experts
from npuc.importers.family import Family, InGguf, Multimodal
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import FULL, decoder_config
from npuc.importers.settings import Settings
from npuc.importers.towers import Lfm2Tower

# The usual decoder's modules, as this family calls them.
_NAMES = {
    "model.norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_norm": "self_attn.q_layernorm",
    "self_attn.k_norm": "self_attn.k_layernorm",
    "self_attn.o_proj": "self_attn.out_proj",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
_GGUF_MODULES = {_NAMES.get(name, name): own for name, own in gguf.MODULES.items()} | {
    "model.embedding_norm": "token_embd_norm",
    **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
}
_MOE = {"block": "feed_forward", "scores": "sigmoid"}
_GGUF_MOE_SETTINGS = ("leading_dense_block_count", "expert_gating_func", "expert_weights_scale")
_GGUF_SIGMOID = 2


def _own(path: str) -> str:
    usual = next((name for name in _NAMES if path.endswith(name)), None)
    return path.removesuffix(usual) + _NAMES[usual] if usual else path


@attrs.frozen(kw_only=True)
class Lfm2Config(DecoderConfig):
    attending: frozenset[int]
    """The layers that have attention."""
    taps_shape: tuple[int, ...]
    """As it is stored. Its last axis counts the taps."""
    conv_bias: bool = False

    def kind_of(self, layer: int) -> Hashable:
        return layer in self.attending

    def mixer(
        self, net: Blocks, path: str, layer: int, x: SSAValue, rope: Sequence[SSAValue]
    ) -> SSAValue:
        if layer in self.attending:
            return super().mixer(net, path, layer, x, rope)
        path, width = f"{path}.conv", self.width
        entry, leave, signal = (
            self._third(net, f"{path}.in_proj", name, index * width, x)
            for index, name in enumerate("BCx")
        )
        taps = net.weight(f"{path}.conv.weight", *self.taps_shape)
        let_in = net.op(path, llm.MulOp, entry, signal)
        y = net.convolved(f"{path}.conv", let_in, taps, self.taps_shape[-1], layer=layer)
        if self.conv_bias:
            bias = net.constant(f"{path}.conv", net.weight(f"{path}.conv.bias", width), width)
            y = net.add(f"{path}.conv", y, bias)
        gated = net.op(path, llm.MulOp, leave, y)
        return net.linear(f"{path}.out_proj", gated, width, self.conv_bias)

    def _third(self, net: Blocks, joined: str, name: str, start: int, x: SSAValue) -> SSAValue:
        path, rows = f"{joined}.{name}", range(start, start + self.width)
        shapes = {"weight": (3 * self.width, self.width), "bias": (3 * self.width,)}
        roles = shapes if self.conv_bias else ["weight"]
        parts = [net.part(path, f"{joined}.{role}", shapes[role], 0, rows) for role in roles]
        return net.op(path, llm.LinearOp, x, *parts)

    def mlp(self, net: Blocks, path: str, x: SSAValue) -> SSAValue:
        gate, up = (self.linear(net, f"{path}.{n}_proj", x, self.mlp_width) for n in ("gate", "up"))
        gated = net.op(path.removesuffix("mlp") + "feed_forward", llm.SwiGluOp, gate, up)
        return self.linear(net, f"{path}.down_proj", gated, self.width)

    def norm(self, net: Blocks, path: str, x: SSAValue) -> SSAValue:
        return super().norm(net, _own(path), x)

    def linear(self, net: Blocks, path: str, x: SSAValue, outputs: int) -> SSAValue:
        return super().linear(net, _own(path), x, outputs)


def _mlp_width(settings: Settings) -> int:
    key = "block_ff_dim" if settings.get("block_ff_dim") else "intermediate_size"
    width = settings.count(key, config.WIDEST_MLP)
    if not settings.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if settings.get("block_ffn_dim_multiplier") is None:
        return width
    unit = settings.count("block_multiple_of", config.WIDEST_MLP)
    return -(-int(settings.positive("block_ffn_dim_multiplier") * width) // unit) * unit


def _attending(settings: Settings, layers: int) -> frozenset[int]:
    if kinds := settings.each_layer("layer_types", layers, (FULL, "conv")):
        return frozenset(number for number, kind in enumerate(kinds) if kind == FULL)
    listed = settings.get("full_attn_idxs", [*range(layers)])
    if not isinstance(listed, list) or any(type(number) is not int for number in listed):
        raise settings.wrong("full_attn_idxs", "must be a list of layers' numbers")
    return frozenset(listed)


def _read(settings: Settings, more: Sequence[str] = ()) -> Lfm2Config:
    usual_names = settings.changed(
        intermediate_size=_mlp_width(settings),
        rms_norm_eps=settings.positive("norm_eps"),
        tie_word_embeddings=settings.flag("tie_embedding", settings.flag("tie_word_embeddings")),
    )
    usual = decoder_config(usual_names, qk_norm=True, reads=["layer_types", *more])
    return usual.extended(
        Lfm2Config,
        attending=_attending(settings, usual.layers),
        taps_shape=(usual.width, 1, config.taps(settings, "conv_L_cache")),
        conv_bias=settings.flag("conv_bias"),
    )


def _read_gguf(contents: gguf.Contents, more: Sequence[str] = ()) -> Lfm2Config:
    """A layer with a convolution has no key-value heads."""
    settings, key = contents.settings, contents.key("attention.head_count_kv")
    layers = settings.count(contents.key("block_count"), config.MOST_LAYERS)
    counts = (
        settings.get(key) if isinstance(settings.get(key), list) else [settings.get(key)] * layers
    )
    if len(counts) != layers or len(distinct := {*filter(None, counts)}) > 1:
        raise settings.wrong(key, "must be 0 or one other number, for each layer")
    alike = attrs.evolve(contents, settings=settings.changed(**{key: next(iter(distinct), None)}))
    usual = gguf.decoder_config(alike, qk_norm=True, reads=["shortconv.l_cache", *more])
    return usual.extended(
        Lfm2Config,
        attending=frozenset(number for number, count in enumerate(counts) if count),
        taps_shape=(usual.width, config.taps(settings, contents.key("shortconv.l_cache"))),
    )


def _dense_layers(settings: Settings, key: str) -> frozenset[int]:
    return frozenset(range(settings.count(key, config.MOST_LAYERS) if settings.get(key) else 0))


def _read_moe(settings: Settings) -> Lfm2Config:
    experts = Experts.read(
        settings,
        "moe_intermediate_size",
        32,
        dense_layers=_dense_layers(settings, "num_dense_layers"),
        normalize=settings.flag("norm_topk_prob", True),
        is_biased=settings.flag("use_expert_bias", True),
        scale=settings.positive("routed_scaling_factor", 1),
        names=("w1", "w3", "w2"),
        **_MOE,
    )
    unadjusted = settings.changed(block_auto_adjust_ff_dim=False, block_ff_dim=None)
    return attrs.evolve(_read(unadjusted, COUNT_KEYS), experts=experts)


def _read_moe_gguf(contents: gguf.Contents) -> Lfm2Config:
    settings, own = contents.settings, _GGUF_MOE_SETTINGS
    dense, function, scale = map(contents.key, own)
    usual = _read_gguf(contents, (*gguf.EXPERT_SETTINGS, *own))
    if settings.get(function) != _GGUF_SIGMOID:
        raise settings.wrong(function, "is not the sigmoid, which is what this family has")
    experts = gguf.experts(
        contents,
        dense_layers=_dense_layers(settings, dense),
        is_biased=any(".exp_probs_b." in name for name in contents.tensors),
        scale=settings.positive(scale) if settings.get(scale) else 1,
        **_MOE,
    )
    return attrs.evolve(usual, experts=experts)


LFM2 = Family(
    "lfm2",
    "Lfm2ForCausalLM",
    _read,
    defaults={
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "conv_L_cache": 3,
        "intermediate_size": 12288,
        "max_position_embeddings": 128_000,
        "norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "rope_theta": 1_000_000,
        "tie_word_embeddings": True,
    },
    gguf=InGguf("lfm2", _read_gguf, _GGUF_MODULES),
)
LFM2_VL = Multimodal("lfm2_vl", "Lfm2VlForConditionalGeneration", "lfm2", tower=Lfm2Tower.read)
LFM2_MOE = Family(
    "lfm2_moe",
    "Lfm2MoeForCausalLM",
    _read_moe,
    defaults={
        **LFM2.defaults,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts_per_tok": 4,
    },
    gguf=InGguf("lfm2moe", _read_moe_gguf, _GGUF_MODULES | gguf.expert_modules("feed_forward")),
)
