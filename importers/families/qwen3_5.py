"""Qwen3.5: Gated DeltaNet in three layers of four, and attention with a gate in the fourth."""

from collections.abc import Hashable, Sequence
from itertools import accumulate

import attrs
from xdsl.ir import SSAValue

from npuc.dialects import blocks, llm
from npuc.importers import config
from npuc.importers.blocks import Blocks
from npuc.importers.decoder import ATTENTION, DecoderConfig
from npuc.importers.experts import COUNT_KEYS, Experts
from npuc.importers.family import Family, InGguf, Multimodal
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import FULL, biases, decoder_config
from npuc.importers.settings import Settings
from npuc.importers.stored import FLOAT_TYPES
from npuc.importers.towers import QwenTower
from npuc.ir.diagnostics import InputError
from npuc.ir.tensors import OPEN
from npuc.ir.weights import Weight, concat

_USUAL_PERIOD = 4
_GGUF_MODULES = gguf.MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_GGUF_SETTINGS = (
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank"),
    *("ssm.inner_size", "full_attention_interval", "attention.recurrent_layers"),
    *("rope.dimension_count", "rope.dimension_sections", "nextn_predict_layers"),
)


@attrs.frozen
class DeltaNet:
    key_heads: int
    key_size: int
    heads: int
    size: int
    taps_shape: tuple[int, ...]
    """As a channel's are stored. Its last axis counts them."""

    def __attrs_post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise InputError(
                f"the model's {self.heads} value heads of linear attention can't be shared evenly "
                f"among its {self.key_heads} key heads"
            )

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, keys and values, which one projection and one convolution make."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.heads * self.size


@attrs.frozen(kw_only=True)
class Qwen35Config(DecoderConfig):
    attending: frozenset[int]
    """The layers that have softmax attention."""
    delta: DeltaNet

    def kind_of(self, layer: int) -> Hashable:
        return layer in self.attending

    def prediction_head(self) -> "PredictionHead | None":
        own = {"layers": 1, "attending": frozenset({0}), "declares_head": False}
        return None if self.pooled else self.without_images().extended(PredictionHead, **own)

    def mixer(
        self, net: Blocks, path: str, layer: int, x: SSAValue, rope: Sequence[SSAValue]
    ) -> SSAValue:
        if layer in self.attending:
            return super().mixer(net, path, layer, x, rope)
        return self._delta_net(net, f"{path}.linear_attn", layer, x)

    def attention(
        self, net: Blocks, path: str, layer: int, x: SSAValue, rope: Sequence[SSAValue]
    ) -> SSAValue:
        def heads(letter: str, y: SSAValue, count: int) -> SSAValue:
            y = net.heads(f"{path}.{letter}_proj", y, count)
            return y if letter == "v" else self.positioned(net, path, letter, layer, y, rope)

        operands = [heads("q", self._half_of_queries(net, path, "q_proj", 0, x), self.heads)]
        for letter in "kv":
            y = self.linear(net, f"{path}.{letter}_proj", x, self.kv_heads * self.head_size)
            operands.append(heads(letter, y, self.kv_heads))
        mixed = self.attend(net, path, layer, *operands)
        gate = self._half_of_queries(net, path, "q_proj.gate", 1, x)
        gated = net.op(path, llm.MulOp, mixed, net.op(path, llm.SigmoidOp, gate))
        return self.linear(net, f"{path}.o_proj", gated, self.width)

    def _half_of_queries(
        self, net: Blocks, path: str, name: str, half: int, x: SSAValue
    ) -> SSAValue:
        """`q_proj` makes each head's query, and then that head's gate."""
        size, outputs = self.head_size, self.heads * self.head_size
        rows = [row for row in range(2 * outputs) if row // size % 2 == half]
        tails = {"weight": (self.width,), **({"bias": ()} if "q_proj" in self.biased else {})}
        parts = [
            net.constant(
                f"{path}.{name}",
                blocks.taken_rows(net.weight(f"{path}.q_proj.{role}", 2 * outputs, *tail), rows),
                outputs,
                *tail,
            )
            for role, tail in tails.items()
        ]
        return net.op(f"{path}.{name}", llm.LinearOp, x, *parts)

    def _delta_net(self, net: Blocks, path: str, layer: int, x: SSAValue) -> SSAValue:
        delta = self.delta
        ends, counts = [0, *accumulate(delta.widths)], (delta.key_heads,) * 2 + (delta.heads,)
        all_taps = net.weight(f"{path}.conv1d.weight", ends[-1], *delta.taps_shape)

        def heads(letter: str, start: int, stop: int, count: int) -> SSAValue:
            joined, conv = f"{path}.in_proj_qkv", f"{path}.conv1d.{letter}"
            module, shape = f"{joined}.{letter}", (ends[-1], self.width)
            weight = net.part(module, f"{joined}.weight", shape, 0, range(start, stop))
            y, taps = net.op(module, llm.LinearOp, x, weight), all_taps.slice(0, start, stop)
            y = net.convolved(
                conv, y, taps, delta.taps_shape[-1], layer=layer, holds=f"conv_{letter}"
            )
            return net.heads(
                conv, net.op(conv, llm.MulOp, y, net.op(conv, llm.SigmoidOp, y)), count
            )

        def vector(name: str, size: int) -> SSAValue:
            return net.constant(f"{path}.{name}", net.weight(f"{path}.{name}", size), size)

        operands = [*map(heads, "qkv", ends, ends[1:], counts)]
        strength = net.linear(f"{path}.in_proj_b", x, delta.heads)
        pacing = net.parameters(f"{path}.in_proj_a", delta.heads, self.width)
        pace = net.op(f"{path}.in_proj_a", llm.LinearOp, x, *pacing, vector("dt_bias", delta.heads))
        constants = vector("A_log", delta.heads), *net.parameters(f"{path}.norm", delta.size)
        options = {"epsilon": self.norm_epsilon, "layer": layer}
        y = net.op(path, llm.DeltaRuleOp, *operands, strength, pace, *constants, **options)
        y = net.op(path, llm.ReshapeOp, y, shape=[OPEN, delta.widths[2]])
        gate = net.linear(f"{path}.in_proj_z", x, delta.widths[2])
        return net.linear(f"{path}.out_proj", net.op(path, llm.SwiGluOp, gate, y), self.width)


@attrs.frozen(kw_only=True)
class PredictionHead(Qwen35Config):
    """One layer, over each token joined with the final hidden row of the token before it."""

    def embedding(self, net: Blocks) -> SSAValue:
        width, parts = self.width, []
        halves = {"embedding": super().embedding(net), "hidden": net.added(width)}
        for first, (name, x) in zip((0, width), halves.items(), strict=True):
            path, columns = f"model.fc.{name}", range(first, first + width)
            weight = net.part(path, "model.fc.weight", (width, 2 * width), 1, columns)
            normal = self.norm(net, f"model.pre_fc_norm_{name}", x)
            parts.append(net.op(path, llm.LinearOp, normal, weight))
        return net.add("model.fc", *parts)


def _every(period: int, layers: int) -> frozenset[int]:
    return frozenset(range(period - 1, layers, period))


def _read(settings: Settings, more: Sequence[str] = ()) -> Qwen35Config:
    # In text, the three positions that mrope_section shares the frequencies among are equal.
    reads = ("layer_types", "partial_rotary_factor", "mrope_section", *more)
    usual = decoder_config(settings, biases(settings, attention_bias=ATTENTION), True, reads=reads)
    if not settings.flag("attn_output_gate", True):
        raise settings.wrong("attn_output_gate", "is not implemented for this model")
    period = settings.count("full_attention_interval", config.MOST_LAYERS, _USUAL_PERIOD)
    attending = _every(period, usual.layers)
    if kinds := settings.each_layer("layer_types", usual.layers, (FULL, "linear_attention")):
        attending = frozenset(number for number, kind in enumerate(kinds) if kind == FULL)
    delta = DeltaNet(
        settings.count("linear_num_key_heads", config.MOST_HEADS),
        settings.count("linear_key_head_dim", config.WIDEST_HEAD),
        settings.count("linear_num_value_heads", config.MOST_HEADS),
        settings.count("linear_value_head_dim", config.WIDEST_HEAD),
        (1, config.taps(settings, "linear_conv_kernel_dim")),
    )
    own = {"norm_offset": 1, "declares_head": bool(settings.get("mtp_num_hidden_layers"))}
    return usual.extended(Qwen35Config, attending=attending, delta=delta, **own)


def _read_gguf(contents: gguf.Contents, more: Sequence[str] = ()) -> Qwen35Config:
    """Its norms' weights have had the 1 added. Layers that predict further tokens are left out."""
    settings, key = contents.settings, contents.key
    usual = gguf.decoder_config(contents, qk_norm=True, reads=(*_GGUF_SETTINGS, *more))
    layers = usual.layers
    if settings.get(key("nextn_predict_layers")):
        layers -= settings.count(key("nextn_predict_layers"), layers - 1)
    period = settings.count(key("full_attention_interval"), config.MOST_LAYERS, _USUAL_PERIOD)
    attending = _every(period, layers)
    if recur := settings.each_layer(key("attention.recurrent_layers"), layers, (False, True)):
        attending = frozenset(number for number in range(layers) if not recur[number])
    heads = settings.count(key("ssm.time_step_rank"), config.MOST_HEADS)
    delta = DeltaNet(
        settings.count(key("ssm.group_count"), config.MOST_HEADS),
        settings.count(key("ssm.state_size"), config.WIDEST_HEAD),
        heads,
        settings.count(key("ssm.inner_size"), heads * config.WIDEST_HEAD) // heads,
        (config.taps(settings, key("ssm.conv_kernel")),),
    )
    kinds = {t.type for name, (_, t) in contents.tensors.items() if ".ssm_out." in name}
    if heads != delta.key_heads and delta.size % blocks.BLOCK and kinds - FLOAT_TYPES.keys():
        complaint = "gives heads that quantized blocks straddle, which is not implemented"
        raise settings.wrong(key("ssm.inner_size"), complaint)
    return usual.extended(Qwen35Config, layers=layers, attending=attending, delta=delta)


def _read_moe(settings: Settings) -> Qwen35Config:
    shared = settings.count("shared_expert_intermediate_size", config.WIDEST_MLP)
    experts = Experts.read(settings, "moe_intermediate_size", 256, shared_width=shared)
    usual = _read(settings.changed(intermediate_size=experts.width), COUNT_KEYS)
    return attrs.evolve(usual, experts=experts)


def _read_moe_gguf(contents: gguf.Contents) -> Qwen35Config:
    key = "expert_shared_feed_forward_length"
    shared = contents.settings.count(contents.key(key), config.WIDEST_MLP)
    usual = _read_gguf(contents, (*gguf.EXPERT_SETTINGS, key))
    return attrs.evolve(usual, experts=gguf.experts(contents, shared_width=shared))


def _restore(model: Qwen35Config, name: str, weight: Weight) -> Weight:
    """llama.cpp stores −exp(A_log), and each key head's first value head before any second."""
    delta, (_, _, inner) = model.delta, name.partition(".linear_attn.")
    group, keys, values = delta.heads // delta.key_heads, sum(delta.widths[:2]), delta.widths[2]
    module = inner.partition(".")[0]
    if module == "A_log":
        weight = Weight("log", (weight * -1.0,))
    if group == 1 or module in ("", "norm"):
        return weight

    def regrouped(tiled: Weight, before: int, *shape: int) -> Weight:
        by_head = tiled.reshape([before, group, delta.key_heads, -1])
        return by_head.transpose([0, 2, 1, 3]).reshape(shape)

    match module:
        case "in_proj_qkv" | "conv1d":
            rest = regrouped(weight.slice(0, keys, keys + values), 1, values, -1)
            return concat([weight.slice(0, 0, keys), rest], 0)
        case "out_proj":
            return regrouped(weight, model.width, model.width, -1)
        case "A_log" | "dt_bias":
            return regrouped(weight, 1, delta.heads)
    return regrouped(weight, 1, values if module == "in_proj_z" else delta.heads, -1)


QWEN3_5_TEXT = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    _read,
    defaults={
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
    },
    gguf=InGguf("qwen35", _read_gguf, _GGUF_MODULES, _restore),
)
QWEN3_5 = Multimodal(
    "qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", tied=False, tower=QwenTower.read
)
QWEN3_5_MOE_TEXT = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    _read_moe,
    defaults={
        **QWEN3_5_TEXT.defaults,
        "moe_intermediate_size": 512,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
    },
    gguf=InGguf("qwen35moe", _read_moe_gguf, _GGUF_MODULES | gguf.expert_modules(), _restore),
)
QWEN3_5_MOE = attrs.evolve(
    QWEN3_5,
    name="qwen3_5_moe",
    architecture="Qwen3_5MoeForConditionalGeneration",
    text_family=QWEN3_5_MOE_TEXT.name,
)
