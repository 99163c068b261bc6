"""A checkpoint as IR: one function from tokens and positions to logits, with its rows open."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp, i32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.step.ops import RopeTableOp
from npuc.importers.config import DecoderConfig
from npuc.importers.contents import Checkpoint
from npuc.ir.locations import module_location
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build
from npuc.ir.tensors import OPEN, tensor
from npuc.ir.weights import Weight


def import_checkpoint(checkpoint: Checkpoint, source: str) -> ModuleOp:
    """No weight is read: the module only refers to them."""
    config = checkpoint.config
    module = ModuleOp([build_decoder(config, checkpoint.weights)])
    tokenizer = checkpoint.tokenizer.to_blob() if checkpoint.tokenizer else None
    ModelInfo(source, tokenizer, config.longest_context, config.sliding_window).attach(module)
    return module


def build_decoder(config: DecoderConfig, weights: Mapping[str, Weight]) -> FuncOp:
    return _Decoder(config, weights).function


class _Decoder:
    def __init__(self, config: DecoderConfig, weights: Mapping[str, Weight]) -> None:
        self.config, self.weights = config, weights
        self.shapes = config.tensor_shapes()
        self.shapes["lm_head.weight"] = (config.vocabulary, config.width)
        ids = tensor([OPEN], i32)
        self.function = FuncOp("forward", ([ids, ids], [tensor([OPEN, config.vocabulary])]))
        self.block = self.function.body.block
        tokens, positions = self.block.args
        tokens.name_hint, positions.name_hint = "tokens", "positions"

        self.rotation = self.rope_table(positions)
        table = self.parameters("model.embed_tokens")
        x = self.add("model.embed_tokens", llm.EmbeddingOp, *table, tokens)
        for layer in range(config.layers):
            x = self.layer(layer, x)
        self.block.add_op(ReturnOp(self.linear("lm_head", self.norm("model.norm", x))))

    def at(self, path: str) -> Build:
        build = Build.at_end(self.block)
        build.location = module_location(path)
        return build

    def add(self, path: str, kind: type[TensorOp], *operands: SSAValue, **options: Any) -> SSAValue:
        return self.at(path)(kind, *operands, **options)

    def parameters(self, path: str) -> list[SSAValue]:
        """The module's weight, and its bias if it has one."""
        names = [name for name in (f"{path}.weight", f"{path}.bias") if name in self.shapes]
        return [llm.constant(self.at(path), self.weights[n], self.shapes[n]) for n in names]

    def rope_table(self, positions: SSAValue) -> tuple[SSAValue, ...]:
        half = tensor([OPEN, self.config.head_size // 2])
        op = RopeTableOp.make(
            positions, types=[half, half], frequencies=self.config.rope_frequencies
        )
        return self.at("model.rotary_emb").insert(op).results

    def linear(self, path: str, x: SSAValue) -> SSAValue:
        return self.add(path, llm.LinearOp, x, *self.parameters(path))

    def norm(self, path: str, x: SSAValue) -> SSAValue:
        weight = self.parameters(path)
        return self.add(path, llm.RmsNormOp, x, *weight, epsilon=float(self.config.norm_epsilon))

    def layer(self, number: int, x: SSAValue) -> SSAValue:
        path = f"model.layers.{number}"
        normal = self.norm(f"{path}.input_layernorm", x)
        x = self.add(path, llm.AddOp, x, self.attention(f"{path}.self_attn", number, normal))
        normal = self.norm(f"{path}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{path}.mlp.{name}_proj", normal) for name in ("gate", "up"))
        gated = self.add(f"{path}.mlp", llm.SwiGluOp, gate, up)
        return self.add(path, llm.AddOp, x, self.linear(f"{path}.mlp.down_proj", gated))

    def attention(self, path: str, layer: int, x: SSAValue) -> SSAValue:
        config = self.config
        query = self.heads(path, "q", x, config.heads)
        key, value = (self.heads(path, letter, x, config.kv_heads) for letter in "kv")
        mixed = self.add(path, llm.AttentionOp, query, key, value, layer=layer)
        joined = self.add(path, llm.ReshapeOp, mixed, shape=[OPEN, config.heads * config.head_size])
        return self.linear(f"{path}.o_proj", joined)

    def heads(self, path: str, letter: str, x: SSAValue, count: int) -> SSAValue:
        projection = f"{path}.{letter}_proj"
        shape = [OPEN, count, self.config.head_size]
        x = self.add(projection, llm.ReshapeOp, self.linear(projection, x), shape=shape)
        if letter == "v":
            return x
        if self.config.qk_norm:
            x = self.norm(f"{path}.{letter}_norm", x)
        return self.add(projection, llm.RopeOp, x, *self.rotation)
