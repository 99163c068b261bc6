"""Vision towers: one pre-norm transformer over an image's patches, and each model's projector."""

from __future__ import annotations

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.dialects.model import ports
from npuc.dialects.model.ports import Entry, Pixels
from npuc.importers import config
from npuc.importers.blocks import Blocks
from npuc.importers.encoder import read_gelu
from npuc.importers.settings import Settings
from npuc.ir.tensors import OPEN, shape_of
from npuc.ir.weights import Weight

MOST_PATCHES = 4096
USUAL_TOKENS = 256
"""For a view of any size."""
_OPEN = "patches"
_COLOURS = 3
_LARGEST_PATCH, _LARGEST_MERGE, _MOST_FRAMES = 64, 16, 8


@attrs.frozen(kw_only=True)
class Tower(ABC):
    """SigLIP's layers. A model's subclass adds what turns each block of patches into a token."""

    PATH: ClassVar[str]
    PARTS: ClassVar[tuple[str, ...]]
    """The first words of its tensors' names."""
    LAYER: ClassVar[str] = "encoder.layers"
    MODULES: ClassVar[tuple[str, ...]] = (
        *("layer_norm1", "self_attn", "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2"),
    )
    MOST_VIEWS: ClassVar[int] = 1
    """That its processor usually makes of one image."""
    tokens_see_ahead: ClassVar[bool] = False
    """Whether, in the decoder, each of a view's tokens attends to them all."""

    pixels: Pixels
    layers: int
    width: int
    mlp_width: int
    heads: int
    epsilon: float
    gelu: str | None
    taps: tuple[int, ...] = ()
    """The layers whose results are also added to the decoder's stream, after its first layers."""

    @property
    def tokens(self) -> int:
        """The most that stand for one view."""
        return self.pixels.longest // self.pixels.merge**2

    def entry(self, width: int) -> Entry:
        """For a decoder of this width."""
        positions = [ports.Positions(open=_OPEN)] * self.pixels.is_fixed
        parts = (ports.Added(width=width, part=part) for part in range(1 + len(self.taps)))
        return Entry("see", (self.pixels, *positions), tuple(parts))

    def with_pixels(self, **changes: Any) -> Self:
        return attrs.evolve(self, pixels=attrs.evolve(self.pixels, **changes))

    def shortened(self, layers: int) -> Self:
        return attrs.evolve(self, layers=min(layers, self.layers), taps=(0,) * bool(self.taps))

    def axis_of(self, pair: int) -> Literal["y", "x"] | None:
        """Under M-RoPE, the `Place` that turns this pair of the decoder's heads."""
        return None

    def build(self, net: Blocks, placeholder: Weight, width: int) -> list[SSAValue]:
        """`placeholder` is the embedding that the first part's rows are to take the place of."""
        x, rope, hidden = self.embedding(net), self.rope(net), []
        for number in range(self.layers):
            path = f"{self.PATH}.{self.LAYER}.{number}"
            first, attention, output, second, *mlp = (f"{path}.{name}" for name in self.MODULES)
            heads = self.projected(net, attention, net.layer_norm(first, x, self.epsilon))
            if rope:
                heads[:2] = (net.op(attention, llm.RopeOp, each, *rope) for each in heads[:2])
            mixed = net.attention(attention, number, *heads, bidirectional=True)
            x = net.add(path, x, net.linear(output, mixed, self.width, bias=True))
            normal = net.layer_norm(second, x, self.epsilon)
            x = net.add(path, x, net.gelu_mlp(mlp, normal, self.mlp_width, self.width, self.gelu))
            hidden.append(x)
        parts = self.projector(net, hidden, width)
        net.shift_channels(parts[0], placeholder * -1.0)
        return parts

    @abstractmethod
    def projector(self, net: Blocks, hidden: list[SSAValue], width: int) -> list[SSAValue]:
        """From each layer's result to the parts, each of which a projection makes."""

    def embedding(self, net: Blocks) -> SSAValue:
        path, port = f"{self.PATH}.embeddings.patch_embedding", self.pixels
        table = f"{self.PATH}.embeddings.position_embedding"
        if not port.is_fixed:
            return self._embedded(net, path, net.weight(f"{path}.weight", *self._stem), table)
        filters = net.weight(f"{path}.weight", self.width, _COLOURS, port.patch, port.patch)
        return self._embedded(net, path, filters.transpose((0, 2, 3, 1)), table)

    @property
    def _stem(self) -> tuple[int, int]:
        return self.width, _COLOURS * self.pixels.patch**2

    def _embedded(self, net: Blocks, path: str, filters: Weight, table: str) -> SSAValue:
        port, (_, size) = self.pixels, self._stem
        x: SSAValue = net.features
        if port.is_fixed:
            side = math.isqrt(port.longest) // port.merge
            learned = net.weight(f"{table}.weight", port.longest, self.width)
            blocks = learned.reshape((side, port.merge, side, -1)).transpose((0, 2, 1, 3))
            shape = port.longest, self.width
            rows = net.constant(table, blocks.reshape(shape), *shape)
            placed = net.op(table, llm.EmbeddingOp, rows, net.positions)
        else:
            learned = net.weight(f"{table}.weight", port.grid**2, self.width).transpose()
            shares = net.op(table, llm.SliceOp, x, axis=1, start=size, stop=port.width)
            columns = net.constant(table, learned, self.width, port.grid**2)
            placed = net.op(table, llm.LinearOp, shares, columns)
            x = net.op(path, llm.SliceOp, x, axis=1, start=0, stop=size)
        matrix = net.constant(path, filters.reshape(self._stem), *self._stem)
        bias = net.constant(path, net.weight(f"{path}.bias", self.width), self.width)
        return net.add(table, net.op(path, llm.LinearOp, x, matrix, bias), placed)

    def rope(self, net: Blocks) -> Sequence[SSAValue]:
        return ()

    def projected(self, net: Blocks, path: str, x: SSAValue) -> list[SSAValue]:
        """The heads of the queries, the keys and the values."""
        paths = (f"{path}.{letter}_proj" for letter in "qkv")
        return [net.heads(at, net.linear(at, x, self.width, True), self.heads) for at in paths]

    def _last_norm(self, net: Blocks, x: SSAValue) -> SSAValue:
        return net.layer_norm(f"{self.PATH}.post_layernorm", x, self.epsilon)

    def _by_block(self, net: Blocks, path: str, x: SSAValue) -> SSAValue:
        """A block's patches side by side, in one row."""
        return net.op(path, llm.ReshapeOp, x, shape=[OPEN, self.pixels.merge**2 * self.width])


@attrs.frozen(kw_only=True)
class SmolVlmTower(Tower):
    PATH: ClassVar = "vision_model"
    PARTS: ClassVar = (PATH, "connector")
    MOST_VIEWS: ClassVar = 17

    def projector(self, net: Blocks, hidden: list[SSAValue], width: int) -> list[SSAValue]:
        blocks = self._by_block(net, "connector", self._last_norm(net, hidden[-1]))
        return [net.linear("connector.modality_projection.proj", blocks, width)]

    @classmethod
    def read(cls, saved: Settings, text: Settings) -> Self:
        usual = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
        vision = _vision(saved, None, **usual)
        token = saved.count("image_token_id", config.LARGEST_VOCABULARY, 128257)
        merge = saved.count("scale_factor", _LARGEST_MERGE, 2)
        return cls(pixels=_square(vision, merge, token), **_layers(vision))


@attrs.frozen(kw_only=True)
class Gemma3Tower(Tower):
    PATH: ClassVar = "vision_tower"
    PARTS: ClassVar = (PATH, "multi_modal_projector")
    tokens_see_ahead: ClassVar = True

    def projector(self, net: Blocks, hidden: list[SSAValue], width: int) -> list[SSAValue]:
        path, x = self.PARTS[1], self._last_norm(net, hidden[-1])
        x = net.op(path, llm.ReshapeOp, x, shape=[OPEN, self.pixels.merge**2, self.width])
        x = net.op(path, llm.MeanOp, x, axis=1)
        x = net.op(path, llm.ReshapeOp, x, shape=[OPEN, self.width])
        x = net.rms_norm(f"{path}.mm_soft_emb_norm", x, self.epsilon, offset=1)
        path = f"{path}.mm_input_projection"
        matrix = net.weight(f"{path}_weight", self.width, width).transpose()
        return [net.op(path, llm.LinearOp, x, net.constant(path, matrix, width, self.width))]

    @classmethod
    def read(cls, saved: Settings, text: Settings) -> Self:
        vision, key = _vision(saved, "siglip_vision_model"), "mm_tokens_per_image"
        tokens = saved.count(key, MOST_PATCHES, 256)
        merge = math.isqrt(_square(vision, 1, 0).longest // tokens)
        token = saved.count("image_token_index", config.LARGEST_VOCABULARY, 262144)
        pixels = _square(vision, merge or 1, saved.count("image_token_id", 2**31, token))
        if pixels.longest != tokens * merge**2:
            raise saved.wrong(
                key, f"is not a square that {pixels.longest} patches can be pooled to"
            )
        return cls(pixels=pixels, **_layers(vision))


@attrs.frozen(kw_only=True)
class Lfm2Tower(Tower):
    PATH: ClassVar = "vision_tower"
    PARTS: ClassVar = (PATH, "multi_modal_projector")
    MOST_VIEWS: ClassVar = 11

    projector_width: int
    projector_gelu: str | None
    has_norm: bool
    has_bias: bool

    def projector(self, net: Blocks, hidden: list[SSAValue], width: int) -> list[SSAValue]:
        path = self.PARTS[1]
        x = self._by_block(net, path, self._last_norm(net, hidden[-1]))
        x = net.layer_norm(f"{path}.layer_norm", x, 1e-5) if self.has_norm else x
        mlp, gelu = (f"{path}.linear_1", f"{path}.linear_2"), self.projector_gelu
        return [net.gelu_mlp(mlp, x, self.projector_width, width, gelu, self.has_bias)]

    @classmethod
    def read(cls, saved: Settings, text: Settings) -> Self:
        vision = _vision(saved, "siglip2_vision_model", num_patches=256)
        token = saved.count("image_token_id", config.LARGEST_VOCABULARY, 396)
        merge = saved.count("downsample_factor", _LARGEST_MERGE, 2)
        return cls(
            pixels=_any_size(vision, merge, token, "num_patches"),
            projector_width=saved.count("projector_hidden_size", config.WIDEST_MLP, 2560),
            projector_gelu=read_gelu(saved, "projector_hidden_act"),
            has_norm=saved.flag("projector_use_layernorm", True),
            has_bias=saved.flag("projector_bias", True),
            **_layers(vision),
        )


@attrs.frozen(kw_only=True)
class QwenTower(Tower):
    """Its heads turn with a patch's row and column, and so do the decoder's."""

    PATH: ClassVar = "visual"
    PARTS: ClassVar = (PATH,)
    LAYER: ClassVar = "blocks"
    MODULES: ClassVar = ("norm1", "attn", "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")

    frames: int
    theta: float
    sections: tuple[int, ...]
    """How many of the decoder's pairs turn with time, with y and with x. They take turns."""

    def axis_of(self, pair: int) -> Literal["y", "x"] | None:
        turn, axis = divmod(pair, 3)
        if not axis or turn >= self.sections[axis]:
            return None
        return "y" if axis == 1 else "x"

    def embedding(self, net: Blocks) -> SSAValue:
        """It was made for video, and takes a still as several equal frames."""
        path, patch = "visual.patch_embed.proj", self.pixels.patch
        filters = net.weight(f"{path}.weight", self.width, _COLOURS, self.frames, patch, patch)
        frames = (filters.slice(2, at, at + 1) for at in range(self.frames))
        summed = functools.reduce(operator.add, frames).transpose((0, 2, 3, 4, 1))
        return self._embedded(net, path, summed, "visual.pos_embed")

    def rope(self, net: Blocks) -> Sequence[SSAValue]:
        half = config.plain_frequencies(self.theta, self.width // self.heads // 2)
        along = [place for place in (net.place("y"), net.place("x")) for _ in half]
        return net.rope_table("visual.rotary_emb", config.as_float32_tuple(np.tile(half, 2)), along)

    def projected(self, net: Blocks, path: str, x: SSAValue) -> list[SSAValue]:
        joined, shape, heads = f"{path}.qkv", (3 * self.width, self.width), []
        for index, letter in enumerate("qkv"):
            own, rows = f"{joined}.{letter}", range(index * self.width, (index + 1) * self.width)
            weight = net.part(own, f"{joined}.weight", shape, 0, rows)
            bias = net.part(own, f"{joined}.bias", shape[:1], 0, rows)
            heads.append(net.heads(own, net.op(own, llm.LinearOp, x, weight, bias), self.heads))
        return heads

    def projector(self, net: Blocks, hidden: list[SSAValue], width: int) -> list[SSAValue]:
        def merged(path: str, x: SSAValue) -> SSAValue:
            mlp = f"{path}.linear_fc1", f"{path}.linear_fc2"
            return net.gelu_mlp(mlp, x, shape_of(x)[-1], width, None)

        normal = net.layer_norm("visual.merger.norm", hidden[-1], self.epsilon)
        parts = [merged("visual.merger", self._by_block(net, "visual.merger", normal))]
        for layer in sorted(self.taps):
            path = f"visual.deepstack_merger_list.{self.taps.index(layer)}"
            blocks = self._by_block(net, path, hidden[layer])
            parts.append(merged(path, net.layer_norm(f"{path}.norm", blocks, self.epsilon)))
        return parts

    @classmethod
    def read(cls, saved: Settings, text: Settings) -> Self:
        is_deep = saved.text("model_type") == "qwen3_vl"
        usual = {"hidden_size": 1152, "intermediate_size": 4304, "num_position_embeddings": 2304}
        vision = _vision(saved, None, **usual)
        vision = vision.changed(
            num_hidden_layers=vision.get("depth", 27),
            num_attention_heads=vision.get("num_heads", 16),
            layer_norm_eps=None,
        )
        layers, key = _layers(vision), "deepstack_visual_indexes"
        if layers["width"] // layers["heads"] % 4:
            raise vision.wrong("num_heads", "must leave each head a multiple of 4 elements to turn")
        taps, room = vision.get(key, [8, 16, 24]) if is_deep else [], range(layers["layers"])
        if type(taps) is not list or len({x for x in taps if x in room}) < len(taps):
            raise vision.wrong(key, f"must list different layers of the tower's {len(room)}")
        rope = text.section("rope_scaling" if text.get("rope_scaling") else "rope_parameters")
        rope = rope.changed(
            mrope_section=rope.get("mrope_section", [24, 20, 20] if is_deep else [11, 11, 10])
        )
        token = saved.count("image_token_id", 2**31, 151655 if is_deep else 248056)
        merge = vision.count("spatial_merge_size", _LARGEST_MERGE, 2)
        return cls(
            pixels=_any_size(vision, merge, token, "num_position_embeddings", aligns="corners"),
            taps=tuple(taps),
            frames=vision.count("temporal_patch_size", _MOST_FRAMES, 2),
            theta=vision.section("rope_parameters").positive("rope_theta", 10_000),
            sections=tuple(map(int, rope.numbers("mrope_section", 3))),
            **layers,
        )


def _vision(saved: Settings, kind: str | None, **usual: int) -> Settings:
    """With SigLIP's defaults, but for those that are `usual` in this model."""
    vision = saved.section("vision_config")
    if kind and vision.text("model_type", kind) != kind:
        raise vision.wrong("model_type", f"is not implemented for this model's tower: {kind} is")
    for key in ("num_channels", "in_channels"):
        if vision.get(key, _COLOURS) != _COLOURS:
            raise vision.wrong(key, "is not implemented: npuc reads red, green and blue")
    base = {"hidden_size": 768, "intermediate_size": 3072, "image_size": 224, "patch_size": 16}
    base |= {"num_hidden_layers": 12, "num_attention_heads": 12}
    return vision.changed(**{key: vision.get(key, value) for key, value in (base | usual).items()})


def _layers(vision: Settings) -> dict[str, Any]:
    width = vision.count("hidden_size", config.WIDEST_MODEL)
    if width % (heads := vision.count("num_attention_heads", config.MOST_HEADS)):
        raise vision.wrong("num_attention_heads", f"doesn't divide hidden_size = {width}")
    return {
        "layers": vision.count("num_hidden_layers", config.MOST_LAYERS),
        "width": width,
        "mlp_width": vision.count("intermediate_size", config.WIDEST_MLP),
        "heads": heads,
        "epsilon": vision.positive("layer_norm_eps", 1e-6),
        "gelu": read_gelu(vision, "hidden_act", "gelu_pytorch_tanh"),
    }


def _square(vision: Settings, merge: int, token: int) -> Pixels:
    patch = vision.count("patch_size", _LARGEST_PATCH)
    side = vision.count("image_size", (math.isqrt(MOST_PATCHES) + 1) * patch - 1) // patch
    if not side or side % merge:
        raise vision.wrong("image_size", f"must give whole blocks of {merge} patches a side")
    sizes: dict[str, Any] = {"width": _COLOURS * patch**2, "longest": side**2, "is_fixed": True}
    return Pixels(open=_OPEN, patch=patch, merge=merge, token=token, **sizes)


def _any_size(vision: Settings, merge: int, token: int, key: str, **others: Any) -> Pixels:
    patch, positions = vision.count("patch_size", _LARGEST_PATCH), vision.count(key, MOST_PATCHES)
    if (grid := math.isqrt(positions)) ** 2 != positions:
        raise vision.wrong(key, "must be a square")
    tokens = min(USUAL_TOKENS, MOST_PATCHES // merge**2)
    others |= {"width": _COLOURS * patch**2 + positions, "longest": tokens * merge**2}
    return Pixels(open=_OPEN, patch=patch, merge=merge, token=token, grid=grid, **others)
