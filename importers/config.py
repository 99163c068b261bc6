"""The shape of a decoder-only transformer, whatever family or file it came from."""

import math
from collections.abc import Iterator

import attrs
import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

# Far above any model that fits a phone, and low enough that a hostile size is refused at once.
MOST_LAYERS = 1024
MOST_HEADS = 1024
WIDEST_HEAD = 1024
WIDEST_MODEL = 65_536
WIDEST_MLP = 262_144
LARGEST_VOCABULARY = 2_097_152
LONGEST_CONTEXT = 2**31 - 1

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


@attrs.frozen(kw_only=True)
class DecoderConfig:
    """A stack of pre-norm layers, each with rotary grouped-query attention and a SwiGLU MLP.

    RoPE turns elements `i` and `i + head_size / 2` of a head by `position * rope_frequencies[i]`.
    """

    family: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...] = attrs.field(repr=False)
    longest_context: int
    tied: bool
    biased: frozenset[str] = frozenset()
    """The projections that add a bias, by their last name: `q_proj`, `down_proj`, …"""
    qk_norm: bool = False
    sliding_window: int | None = None
    """Some layer sees only this many tokens. Up to this context, that changes nothing."""

    def __attrs_post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(
                f"the model's {self.heads} attention heads can't be shared evenly among its "
                f"{self.kv_heads} key-value heads"
            )
        if self.head_size % 2:
            raise InputError(f"RoPE needs an even head size, and the model's is {self.head_size}")

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape, by its Hugging Face name. A tied model has no LM head of its own."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary, self.width)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in self._layer()}
        shapes["model.norm.weight"] = (self.width,)
        if not self.tied:
            shapes[LM_HEAD] = shapes[EMBEDDING]
        return shapes

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def _layer(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        projections = {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }
        yield "input_layernorm.weight", (self.width,)
        yield "post_attention_layernorm.weight", (self.width,)
        for name, shape in projections.items():
            yield f"{name}.weight", shape
            if name.partition(".")[2] in self.biased:
                yield f"{name}.bias", shape[:1]
        if self.qk_norm:
            yield "self_attn.q_norm.weight", (self.head_size,)
            yield "self_attn.k_norm.weight", (self.head_size,)


def plain_frequencies(theta: float, head_size: int) -> Array:
    """RoPE's inverse frequencies before any scaling."""
    return theta ** -(np.arange(0, head_size, 2) / head_size)


def as_float32_tuple(frequencies: Array) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())
