"""The usual decoder. A family that differs from it overrides the method for that part."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, Self, TypeVar

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.dialects.model.ports import Entry
from npuc.importers.blocks import Blocks
from npuc.importers.config import ModelConfig
from npuc.importers.experts import Experts
from npuc.importers.rope import LongRope, Rope
from npuc.importers.towers import Tower
from npuc.ir.diagnostics import InputError

QKV = frozenset({"q_proj", "k_proj", "v_proj"})
ATTENTION = QKV | {"o_proj"}
MLP = frozenset({"gate_proj", "up_proj", "down_proj"})
ROPE = "model.rotary_emb"

_Config = TypeVar("_Config", bound="DecoderConfig")


@attrs.frozen(kw_only=True)
class DecoderConfig(ModelConfig):
    """A stack of pre-norm layers, each with rotary grouped-query attention and a SwiGLU MLP.

    With n `rope_frequencies`, RoPE turns elements `i` and `i + n` of a head by the position times
    frequency `i`, and leaves those from `2n` on.
    """

    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...] = attrs.field(repr=False)
    rope_gain: float = 1.0
    long_rope: LongRope | None = None
    biased: frozenset[str] = frozenset()
    """The projections that add a bias, by their last name: `q_proj`, `down_proj`, …"""
    qk_norm: bool = False
    norm_offset: float = 0.0
    """Added to every norm's weight."""
    sliding_layers: frozenset[int] = frozenset()
    """Those that see only the `sliding_window`."""
    score_scale: float | None = None
    """What multiplies attention's scores, if not 1/√head_size."""
    embedding_scale: float = 1.0
    tower: Tower | None = None
    experts: Experts | None = None

    def __attrs_post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(
                f"the model's {self.heads} attention heads can't be shared evenly among its "
                f"{self.kv_heads} key-value heads"
            )
        if self.head_size % 2:
            raise InputError(f"RoPE needs an even head size, and the model's is {self.head_size}")

    def extended(self, kind: type[_Config], **fields: Any) -> _Config:
        """These settings and some more, as a family's own subclass."""
        return kind(**attrs.asdict(self, recurse=False) | fields)

    @property
    def telling_layers(self) -> int:
        kinds = [(self.kind_of(at), self.experts_of(at)) for at in range(self.layers)]
        return 1 + max(map(kinds.index, kinds))

    def without_images(self) -> Self:
        return attrs.evolve(self, tower=None) if self.tower else self

    def shortened(self, layers: int) -> Self:
        return attrs.evolve(self, layers=layers, tower=self.tower and self.tower.shortened(layers))

    def other_entries(self) -> Mapping[Entry, Callable[[Blocks], Sequence[SSAValue]]]:
        return {self.tower.entry(self.width): self._see} if self.tower else {}

    def _see(self, net: Blocks) -> Sequence[SSAValue]:
        assert self.tower is not None
        table, token = (
            net.weight(self.EMBEDDING, self.vocabulary, self.width),
            self.tower.pixels.token,
        )
        placeholder = table.slice(0, token, token + 1).reshape([self.width]) * self.embedding_scale
        return self.tower.build(net, placeholder, self.width)

    def kind_of(self, layer: int) -> Hashable:
        """Equal for layers that are built alike."""
        return self.window_of(layer), self.rope_of(layer)

    def experts_of(self, layer: int) -> Experts | None:
        return None if self.experts and layer in self.experts.dense_layers else self.experts

    def as_stored(self, names: Container[str]) -> Self:
        experts = self.experts and self.experts.as_stored(names, self.layers)
        return self if experts == self.experts else attrs.evolve(self, experts=experts)

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.sliding_layers else None

    def rope_of(self, layer: int) -> Rope | None:
        return Rope(self.head_size, self.rope_frequencies, self.rope_gain, self.long_rope)

    def build(self, net: Blocks) -> SSAValue:
        ropes, x = self.ropes(net), self._shown(net, "model.embed_tokens", self.embedding(net), 0)
        for number, rope in enumerate(ropes):
            x = self.layer(net, number, x, rope)
            x = self._shown(net, f"model.layers.{number}", x, number + 1)
        return self.logits(net, x)

    def _shown(self, net: Blocks, path: str, x: SSAValue, part: int) -> SSAValue:
        """With that part of the images' rows, if the tower gives so many."""
        if self.tower is None or part > len(self.tower.taps):
            return x
        return net.add(f"{path}.images", x, net.added(self.width, part))

    def ropes(self, net: Blocks) -> list[Sequence[SSAValue]]:
        """The cosines and sines of each layer, or nothing for a layer without RoPE."""
        each = [self.rope_of(number) for number in range(self.layers)]
        tables = {rope: self.rope_tables(net, rope) for rope in dict.fromkeys(each) if rope}
        return [tables[rope] if rope else () for rope in each]

    def rope_tables(self, net: Blocks, rope: Rope) -> Sequence[SSAValue]:
        still = (0.0,) * (rope.head_size // 2 - len(rope.frequencies))
        axes = (self.tower and self.tower.axis_of(pair) for pair in range(rope.head_size // 2))
        along = [net.place(axis) if axis else net.positions for axis in axes]
        tables = net.rope_table(ROPE, rope.frequencies + still, along)
        if rope.long is None:
            return tables
        pairs = zip(tables, net.rope_table(ROPE, rope.long.frequencies + still, along), strict=True)
        limit = rope.long.past
        return [net.op(ROPE, llm.ByLengthOp, *pair, net.positions, limit=limit) for pair in pairs]

    def embedding(self, net: Blocks) -> SSAValue:
        x = net.embedding("model.embed_tokens", net.tokens, self.vocabulary, self.width)
        return net.times("model.embed_tokens", x, self.embedding_scale)

    def logits(self, net: Blocks, x: SSAValue) -> SSAValue:
        return net.linear("lm_head", self.norm(net, "model.norm", x), self.vocabulary)

    def layer(self, net: Blocks, number: int, x: SSAValue, rope: Sequence[SSAValue]) -> SSAValue:
        path = f"model.layers.{number}"
        normal = self.norm(net, f"{path}.input_layernorm", x)
        x = net.add(path, x, self.mixer(net, path, number, normal, rope))
        normal = self.norm(net, f"{path}.post_attention_layernorm", x)
        if experts := self.experts_of(number):
            return net.add(path, x, experts.build(net, path, normal))
        return net.add(path, x, self.mlp(net, f"{path}.mlp", normal))

    def mixer(
        self, net: Blocks, path: str, layer: int, x: SSAValue, rope: Sequence[SSAValue]
    ) -> SSAValue:
        """The block of the layer at `path` that looks at other tokens."""
        return self.attention(net, f"{path}.self_attn", layer, x, rope)

    def attention(
        self, net: Blocks, path: str, layer: int, x: SSAValue, rope: Sequence[SSAValue]
    ) -> SSAValue:
        def heads(letter: str, count: int) -> SSAValue:
            module = f"{path}.{letter}_proj"
            y = net.heads(module, self.linear(net, module, x, count * self.head_size), count)
            return y if letter == "v" else self.positioned(net, path, letter, layer, y, rope)

        operands = map(heads, "qkv", (self.heads, self.kv_heads, self.kv_heads))
        mixed = self.attend(net, path, layer, *operands)
        return self.linear(net, f"{path}.o_proj", mixed, self.width)

    def positioned(
        self, net: Blocks, path: str, letter: str, layer: int, x: SSAValue, rope: Sequence[SSAValue]
    ) -> SSAValue:
        """The heads of the queries ("q") or keys ("k") that a projection has just made, after their
        norm and RoPE."""
        if self.qk_norm:
            x = self.norm(net, f"{path}.{letter}_norm", x)
        if (turn := self.rope_of(layer)) is None:
            return x
        if turn.is_partial:
            # Scores don't depend on the order of a head's elements. In this one, RoPE is the usual
            # op on the whole head, with a frequency of zero for the pairs that stay.
            pairs, size = len(turn.frequencies), turn.head_size
            if letter == "q" and turn.gain != 1:
                net.scale_channels(x, np.where(np.arange(size) < 2 * pairs, turn.gain**2, 1))
            middle = size // 2 + pairs
            runs = ((0, pairs), (2 * pairs, middle), (pairs, 2 * pairs), (middle, size))
            net.reorder_channels(x, [at for run in runs for at in range(*run)])
        return net.op(f"{path}.{letter}_proj", llm.RopeOp, x, *rope)

    def attend(self, net: Blocks, path: str, layer: int, *heads: SSAValue) -> SSAValue:
        """From the heads of queries, keys and values to `[rows, heads × size]`."""
        scale, turn = self.score_scale, self.rope_of(layer)
        if turn and turn.gain != 1 and not turn.is_partial:
            scale = (scale or turn.head_size**-0.5) * turn.gain**2
        if self.tower and self.tower.tokens_see_ahead:
            heads = (*heads, net.place("ahead"))
        return net.attention(path, layer, *heads, scale=scale, window=self.window_of(layer))

    def mlp(self, net: Blocks, path: str, x: SSAValue) -> SSAValue:
        gate = self.linear(net, f"{path}.gate_proj", x, self.mlp_width)
        up = self.linear(net, f"{path}.up_proj", x, self.mlp_width)
        gated = net.op(path, llm.SwiGluOp, gate, up)
        return self.linear(net, f"{path}.down_proj", gated, self.width)

    def norm(self, net: Blocks, path: str, x: SSAValue) -> SSAValue:
        return net.rms_norm(path, x, self.norm_epsilon, self.norm_offset)

    def linear(self, net: Blocks, path: str, x: SSAValue, outputs: int) -> SSAValue:
        return net.linear(path, x, outputs, bias=path.rpartition(".")[2] in self.biased)
