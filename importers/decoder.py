"""The usual decoder. A family that differs from it overrides the method for that part."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers.blocks import Blocks
from npuc.importers.config import ModelConfig
from npuc.importers.contents import Checkpoint
from npuc.ir.diagnostics import InputError

QKV = frozenset({"q_proj", "k_proj", "v_proj"})
ATTENTION = QKV | {"o_proj"}
MLP = frozenset({"gate_proj", "up_proj", "down_proj"})


@attrs.frozen(kw_only=True)
class DecoderConfig(ModelConfig):
    """A stack of pre-norm layers, each with rotary grouped-query attention and a SwiGLU MLP.

    RoPE turns elements `i` and `i + head_size / 2` of a head by `position * rope_frequencies[i]`.
    """

    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...] = attrs.field(repr=False)
    biased: frozenset[str] = frozenset()
    """The projections that add a bias, by their last name: `q_proj`, `down_proj`, …"""
    qk_norm: bool = False

    def __attrs_post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(
                f"the model's {self.heads} attention heads can't be shared evenly among its "
                f"{self.kv_heads} key-value heads"
            )
        if self.head_size % 2:
            raise InputError(f"RoPE needs an even head size, and the model's is {self.head_size}")

    def build(self, net: Blocks) -> SSAValue:
        rope = net.rope_table("model.rotary_emb", self.rope_frequencies)
        x = net.embedding("model.embed_tokens", net.tokens, self.vocabulary, self.width)
        for number in range(self.layers):
            x = self.layer(net, number, x, rope)
        return net.linear("lm_head", self.norm(net, "model.norm", x), self.vocabulary)

    def layer(self, net: Blocks, number: int, x: SSAValue, rope: Sequence[SSAValue]) -> SSAValue:
        path = f"model.layers.{number}"
        normal = self.norm(net, f"{path}.input_layernorm", x)
        x = net.add(path, x, self.attention(net, f"{path}.self_attn", number, normal, rope))
        normal = self.norm(net, f"{path}.post_attention_layernorm", x)
        return net.add(path, x, self.mlp(net, f"{path}.mlp", normal))

    def attention(
        self, net: Blocks, path: str, layer: int, x: SSAValue, rope: Sequence[SSAValue]
    ) -> SSAValue:
        def heads(letter: str, count: int) -> SSAValue:
            module = f"{path}.{letter}_proj"
            y = net.heads(module, self.linear(net, module, x, count * self.head_size), count)
            if letter != "v" and self.qk_norm:
                y = self.norm(net, f"{path}.{letter}_norm", y)
            return y if letter == "v" else net.op(module, llm.RopeOp, y, *rope)

        operands = map(heads, "qkv", (self.heads, self.kv_heads, self.kv_heads))
        return self.linear(net, f"{path}.o_proj", net.attention(path, layer, *operands), self.width)

    def mlp(self, net: Blocks, path: str, x: SSAValue) -> SSAValue:
        gate = self.linear(net, f"{path}.gate_proj", x, self.mlp_width)
        up = self.linear(net, f"{path}.up_proj", x, self.mlp_width)
        gated = net.op(path, llm.SwiGluOp, gate, up)
        return self.linear(net, f"{path}.down_proj", gated, self.width)

    def norm(self, net: Blocks, path: str, x: SSAValue) -> SSAValue:
        return net.rms_norm(path, x, self.norm_epsilon)

    def linear(self, net: Blocks, path: str, x: SSAValue, outputs: int) -> SSAValue:
        return net.linear(path, x, outputs, bias=path.rpartition(".")[2] in self.biased)


import_checkpoint = Checkpoint.to_module
