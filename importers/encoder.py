"""The usual encoder, as BERT has it. A family that differs overrides the method for that part."""

from __future__ import annotations

import re
from typing import Any, ClassVar

import attrs
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers import config
from npuc.importers.blocks import Blocks
from npuc.importers.config import ModelConfig
from npuc.importers.pooled import Dense, Pooling
from npuc.importers.settings import Settings
from npuc.ir.diagnostics import InputError

_GELUS = {"gelu": None, "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
# Settings that change the mathematics, with the values at which they change nothing.
_NEUTRAL = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
_MOST_TOKEN_TYPES = 256
_NOT_READ = re.compile(r"(cls|lm_head)\.|embeddings\.(position|token_type)_ids$")


@attrs.frozen(kw_only=True)
class EncoderConfig(ModelConfig):
    """Learned positions, then post-norm layers of bidirectional attention and a GELU MLP."""

    EMBEDDING: ClassVar[str] = "embeddings.word_embeddings.weight"
    is_encoder: ClassVar[bool] = True
    ATTENTION: ClassVar[tuple[str, ...]] = (
        *("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"),
    )
    """Its modules within a layer's `attention`."""

    mlp_width: int
    heads: int
    norm_epsilon: float
    gelu: str | None
    """`llm.gelu`'s approximation."""
    first_position: int = 0
    """The row of the positions' table that a text starts at."""

    def build(self, net: Blocks) -> SSAValue:
        raise InputError(f"a {self.family} model embeds or scores texts, and cannot generate one")

    def hidden(self, net: Blocks) -> SSAValue:
        x = self.embedding(net)
        for number in range(self.layers):
            x = self.layer(net, number, x)
        return x

    def classifier(self, labels: int) -> tuple[Pooling, tuple[Dense, ...]]:
        return "first", (Dense("pooler.dense", self.width, tanh=True), Dense("classifier", labels))

    def unused_tensors(self) -> set[str]:
        return {"pooler.dense.weight"} - self.tensor_shapes().keys()

    def embedding(self, net: Blocks) -> SSAValue:
        words = net.embedding("embeddings.word_embeddings", net.tokens, self.vocabulary, self.width)
        path, types = "embeddings.position_embeddings", "embeddings.token_type_embeddings"
        rows = self.first_position + self.longest_context
        table = net.weight(f"{path}.weight", rows, self.width).slice(0, self.first_position, rows)
        if net.token_types:
            own = net.embedding(types, net.token_types, self.token_types, self.width)
            words = net.add("embeddings", words, own)
        elif self.token_types:  # every token is of the first type
            table += net.weight(f"{types}.weight", self.token_types, self.width).slice(0, 0, 1)
        constant = net.constant(path, table, self.longest_context, self.width)
        x = net.add("embeddings", words, net.op(path, llm.EmbeddingOp, constant, net.positions))
        return net.layer_norm("embeddings.LayerNorm", x, self.norm_epsilon)

    def layer(self, net: Blocks, number: int, x: SSAValue) -> SSAValue:
        path = f"encoder.layer.{number}"
        *inputs, output, norm = (f"{path}.attention.{module}" for module in self.ATTENTION)
        heads = [net.heads(at, net.linear(at, x, self.width, True), self.heads) for at in inputs]
        mixed = net.attention(f"{path}.attention", number, *heads, **self.attending(net))
        x = net.add(path, x, net.linear(output, mixed, self.width, True))
        x = net.layer_norm(norm, x, self.norm_epsilon)
        wide = net.linear(f"{path}.intermediate.dense", x, self.mlp_width, True)
        wide = net.op(f"{path}.intermediate", llm.GeluOp, wide, approximate=self.gelu)
        x = net.add(path, x, net.linear(f"{path}.output.dense", wide, self.width, True))
        return net.layer_norm(f"{path}.output.LayerNorm", x, self.norm_epsilon)

    def attending(self, net: Blocks) -> dict[str, Any]:
        """The attributes of each `llm.attention`."""
        return {"bidirectional": True}


def encoder_config(
    settings: Settings, kind: type[EncoderConfig] = EncoderConfig, first_position: int = 0
) -> EncoderConfig:
    for key, neutral in _NEUTRAL.items():
        if settings.get(key, neutral) != neutral:
            raise settings.wrong(key, "changes its mathematics, which is not implemented")
    width = settings.count("hidden_size", config.WIDEST_MODEL)
    if width % (heads := settings.count("num_attention_heads", config.MOST_HEADS)):
        raise settings.wrong("num_attention_heads", f"doesn't divide hidden_size = {width}")
    positions = settings.count("max_position_embeddings", config.LARGEST_VOCABULARY, 512)
    if positions <= first_position:
        raise settings.wrong("max_position_embeddings", f"must be more than {first_position}")
    return kind(
        family=settings.text("model_type"),
        layers=settings.count("num_hidden_layers", config.MOST_LAYERS),
        width=width,
        mlp_width=settings.count("intermediate_size", config.WIDEST_MLP),
        heads=heads,
        vocabulary=settings.count("vocab_size", config.LARGEST_VOCABULARY),
        token_types=settings.count("type_vocab_size", _MOST_TOKEN_TYPES, 2),
        norm_epsilon=settings.positive("layer_norm_eps", 1e-12),
        gelu=read_gelu(settings, "hidden_act"),
        first_position=first_position,
        longest_context=positions - first_position,
        tied=False,
    )


def read_gelu(settings: Settings, key: str, default: str = "gelu") -> str | None:
    """`llm.gelu`'s approximation."""
    if (activation := settings.text(key, default)) not in _GELUS:
        raise settings.wrong(key, f"is not implemented: npuc reads {', '.join(_GELUS)}")
    return _GELUS[activation]


def tensor_name(stored: str) -> str | None:
    """Without the body's prefix, and with today's names for a norm's tensors."""
    name = re.sub(r"^(bert|roberta|mpnet)\.", "", stored)
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return None if _NOT_READ.match(name) else name.replace("LayerNorm.beta", "LayerNorm.bias")
