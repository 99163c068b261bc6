"""Gemma 4: Gemma 3 with wider heads in its full layers, last layers that read earlier layers' keys
and values, and an embedding for each layer."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers import config
from npuc.importers.blocks import Blocks
from npuc.importers.families import gemma3
from npuc.importers.family import Family, InGguf, Multimodal
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import FULL, SLIDING
from npuc.importers.settings import Settings
from npuc.ir.diagnostics import InputError

_TABLES, _PROJECTION = "model.embed_tokens_per_layer", "model.per_layer_model_projection"
_PROJECTION_NORM = "model.per_layer_projection_norm"
_KeysAndValues = dict[bool, Sequence[SSAValue]]
"""The latest that a sliding layer made, and that a full one did."""


@attrs.frozen(kw_only=True)
class Gemma4Config(gemma3.Gemma3Config):
    """`head_size` and `kv_heads` are the full layers'."""

    sliding_kv_heads: int
    stored_layers: int
    """How many layers the checkpoint has, even if fewer are built."""
    first_sharing: int
    """From this layer on, none has keys and values of its own."""
    sharing_mlp_width: int
    keys_are_values: bool
    """A full layer makes both from one projection."""
    layer_input_width: int

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.heads % self.sliding_kv_heads or self.sliding_rope.head_size % 2:
            raise InputError(
                f"the sliding layers' {self.sliding_kv_heads} key-value heads must divide the "
                f"{self.heads} heads, and their size, {self.sliding_rope.head_size}, must be even"
            )
        kinds = [layer in self.sliding_layers for layer in range(self.stored_layers)]
        if set(kinds[: max(self.first_sharing, 0)]) != set(kinds):
            raise InputError(
                f"the model's last {self.stored_layers - self.first_sharing} layers share keys and "
                "values, but no earlier layer of the same kind makes them"
            )

    def kind_of(self, layer: int) -> Hashable:
        return super().kind_of(layer), layer >= self.first_sharing

    def unused_tensors(self) -> set[str]:
        return {
            f"model.layers.{layer}.self_attn.{name}.weight"
            for layer in range(self.first_sharing, self.stored_layers)
            for name in ("k_proj", "v_proj", "k_norm")
        }

    def build(self, net: Blocks) -> SSAValue:
        ropes, made = self.ropes(net), _KeysAndValues()
        x = embedded = self.embedding(net)
        for number, rope in enumerate(ropes):
            path = f"model.layers.{number}"
            mix = partial(self._attention, net, f"{path}.self_attn", number, rope, made)
            width = self.mlp_width if number < self.first_sharing else self.sharing_mlp_width
            x = self.blocks(net, path, x, mix, width)
            if self.layer_input_width:
                own = self._layer_input(net, path, number, embedded)
                gate = net.linear(f"{path}.per_layer_input_gate", x, self.layer_input_width)
                gated = self.gated(net, f"{path}.per_layer_input", gate, own)
                y = net.linear(f"{path}.per_layer_projection", gated, self.width)
                x = net.add(path, x, self.norm(net, f"{path}.post_per_layer_input_norm", y))
            scalar = net.constant(path, net.weight(f"{path}.layer_scalar", 1).reshape([]))
            x = net.op(path, llm.MulOp, x, scalar)
        return self.logits(net, x)

    def _attention(
        self,
        net: Blocks,
        path: str,
        layer: int,
        rope: Sequence[SSAValue],
        made: _KeysAndValues,
        x: SSAValue,
    ) -> SSAValue:
        slides = layer in self.sliding_layers
        size = self.sliding_rope.head_size if slides else self.head_size
        kv_heads = self.sliding_kv_heads if slides else self.kv_heads

        def heads(letter: str, count: int) -> SSAValue:
            module = f"{path}.{letter}_proj"
            return net.heads(module, self.linear(net, module, x, count * size), count)

        query = self.positioned(net, path, "q", layer, heads("q", self.heads), rope)
        if layer < self.first_sharing:
            key = self.positioned(net, path, "k", layer, heads("k", kv_heads), rope)
            # Projected a second time, keys and values can each be smoothed and rotated their way.
            value = heads("k" if self.keys_are_values and not slides else "v", kv_heads)
            normal = net.op(f"{path}.v_norm", llm.RmsNormOp, value, epsilon=self.norm_epsilon)
            made[slides] = key, normal
        mixed = self.attend(net, path, layer, query, *made[slides])
        return self.linear(net, f"{path}.o_proj", mixed, self.width)

    def _layer_input(self, net: Blocks, path: str, layer: int, embedded: SSAValue) -> SSAValue:
        """The checkpoint holds all the layers' tables side by side, too large to read whole."""
        size, joined = self.layer_input_width, self.stored_layers * self.layer_input_width
        run = range(layer * size, (layer + 1) * size)
        lookup, projection = f"{path}.embed_tokens", f"{path}.per_layer_model_projection"
        table = net.part(lookup, f"{_TABLES}.weight", (self.vocabulary, joined), 1, run)
        by_token = net.op(lookup, llm.EmbeddingOp, table, net.tokens)
        matrix = net.part(projection, f"{_PROJECTION}.weight", (joined, self.width), 0, run)
        projected = net.op(projection, llm.LinearOp, embedded, matrix)
        # The model divides by √width first, which only the norm's epsilon notices.
        gain, norm = net.weight(f"{_PROJECTION_NORM}.weight", size), f"{projection}_norm"
        operands = projected, net.constant(norm, gain, size)
        normal = net.op(norm, llm.RmsNormOp, *operands, epsilon=self.norm_epsilon * self.width)
        net.scale_channels(normal, np.array(0.5**0.5))
        by_token = net.times(lookup, by_token, (size / 2) ** 0.5)
        return net.add(f"{path}.per_layer_input", normal, by_token)


def _of_full_layers(settings: Settings, kinds: list[str]) -> dict[str, Any]:
    """Where the full layers' heads differ. Later versions of transformers list that by layer."""
    if settings.get("per_layer_config") is None:
        size = settings.count("global_head_dim", config.WIDEST_HEAD, 512)
        count = settings.flag("attention_k_eq_v") and settings.get("num_global_key_value_heads")
        return {"head_dim": size, **({"num_key_value_heads": count} if count else {})}
    listed = settings.section("per_layer_config")
    own = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
    full = own.get(str(kinds.index(FULL)), {})
    if full.keys() - {"head_dim", "num_key_value_heads"} or any(
        own.get(str(layer), {}) != (full if kind == FULL else {})
        for layer, kind in enumerate(kinds)
    ):
        complaint = "is implemented only where it gives all the full layers the same heads"
        raise settings.wrong("per_layer_config", complaint)
    return dict(full)


def _count_or_zero(settings: Settings, key: str, limit: int) -> int:
    return settings.count(key, limit) if settings.get(key) else 0


def _read(settings: Settings) -> Gemma4Config:
    layers = settings.count("num_hidden_layers", config.MOST_LAYERS)
    usually = [SLIDING if (layer + 1) % 6 else FULL for layer in range(layers)]
    kinds = [*(settings.each_layer("layer_types", layers, (FULL, SLIDING)) or usually)[:-1], FULL]
    as_full = settings.changed(layer_types=kinds, **_of_full_layers(settings, kinds))
    if settings.get("use_bidirectional_attention") == "vision":  # among an image's tokens only
        as_full = as_full.changed(use_bidirectional_attention=None)
    full, sliding = map(settings.section("rope_parameters").section, (FULL, SLIDING))
    usual = gemma3.read_gemma(
        as_full, full, sliding, settings.count("head_dim", config.WIDEST_HEAD)
    )
    input_width = _count_or_zero(settings, "hidden_size_per_layer_input", config.WIDEST_MODEL)
    if input_width and settings.get(key := "vocab_size_per_layer_input") != usual.vocabulary:
        raise settings.wrong(key, f"differs from vocab_size = {usual.vocabulary}")
    return usual.extended(
        Gemma4Config,
        score_scale=1.0,
        sliding_kv_heads=settings.count("num_key_value_heads", config.MOST_HEADS),
        stored_layers=layers,
        first_sharing=layers - _count_or_zero(settings, "num_kv_shared_layers", config.MOST_LAYERS),
        sharing_mlp_width=usual.mlp_width * (1 + settings.flag("use_double_wide_mlp")),
        keys_are_values=settings.flag("attention_k_eq_v"),
        layer_input_width=input_width,
    )


def _read_gguf(contents: gguf.Contents) -> Gemma4Config:
    """Where a size differs by layer, the file lists it. The tensors' shapes check the others."""
    settings, key = contents.settings, contents.key
    layers = settings.count(key("block_count"), config.MOST_LAYERS)

    def at(layer: int, name: str, limit: int) -> int:
        values = settings.get(key(name))
        is_listed = isinstance(values, list) and len(values) == layers
        own = settings.changed(**{key(name): values[layer]}) if is_listed else settings
        return own.count(key(name), limit)

    sizes = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
    size = settings.count(key(sizes[0]), config.WIDEST_HEAD)
    if odd := next((name for name in sizes if settings.get(key(name), size) != size), None):
        raise settings.wrong(key(odd), f"differs from the head size, {size}")
    kv_heads, widths = "attention.head_count_kv", "feed_forward_length"
    shared, inputs = "attention.shared_kv_layers", "embedding_length_per_layer_input"
    single = {
        key(kv_heads): at(-1, kv_heads, config.MOST_HEADS),
        key(widths): at(0, widths, config.WIDEST_MLP),
    }
    plain = gguf.decoder_config(
        attrs.evolve(contents, settings=settings.changed(**single)),
        qk_norm=True,
        reads=(*gemma3.GGUF_SETTINGS, *sizes, shared, inputs),
    )
    usual = gemma3.read_gemma_gguf(contents, plain, size)
    first_full = min(set(range(layers)) - usual.sliding_layers, default=0)
    return usual.extended(
        Gemma4Config,
        score_scale=1.0,
        sliding_kv_heads=at(min(usual.sliding_layers, default=0), kv_heads, config.MOST_HEADS),
        stored_layers=layers,
        first_sharing=layers - _count_or_zero(settings, key(shared), config.MOST_LAYERS),
        sharing_mlp_width=at(-1, widths, config.WIDEST_MLP),
        keys_are_values=f"blk.{first_full}.attn_v.weight" not in contents.tensors,
        layer_input_width=_count_or_zero(settings, key(inputs), config.WIDEST_MODEL),
    )


GEMMA4_TEXT = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _read,
    defaults={
        **gemma3.GEMMA3_TEXT.defaults,
        "hidden_size_per_layer_input": 256,
        "num_hidden_layers": 30,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            SLIDING: {"rope_theta": 10_000},
        },
        "sliding_window": 512,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
    },
    gguf=InGguf(
        "gemma4",
        _read_gguf,
        gemma3.GGUF_MODULES
        | {
            _TABLES: "per_layer_token_embd",
            _PROJECTION: "per_layer_model_proj",
            _PROJECTION_NORM: "per_layer_proj_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "layer_scalar": "layer_output_scale.weight",
        },
    ),
)
GEMMA4 = Multimodal("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text")
