"""SmolLM3: Llama, but every few layers one has no RoPE."""

from collections.abc import Sequence

import attrs

from npuc.importers.config import MOST_LAYERS
from npuc.importers.decoder import ATTENTION, MLP, DecoderConfig
from npuc.importers.families.llama import with_halves_apart
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import biases, decoder_config
from npuc.importers.rope import Rope
from npuc.importers.settings import Settings

_USUAL_INTERVAL = 4


@attrs.frozen(kw_only=True)
class SmolLM3Config(DecoderConfig):
    without_rope: frozenset[int]

    def rope_of(self, layer: int) -> Rope | None:
        return None if layer in self.without_rope else super().rope_of(layer)


def _every(interval: int, layers: int) -> frozenset[int]:
    return frozenset(range(interval - 1, layers, interval))


def _lacking(has_rope: Sequence[object]) -> frozenset[int]:
    return frozenset(number for number, has in enumerate(has_rope) if not has)


def _read(settings: Settings) -> SmolLM3Config:
    layers = settings.count("num_hidden_layers", MOST_LAYERS)
    # Despite its name, it has a 1 for each layer that has RoPE.
    if has_rope := settings.each_layer("no_rope_layers", layers, (0, 1)):
        without = _lacking(has_rope)
    else:
        interval = settings.count("no_rope_layer_interval", MOST_LAYERS, _USUAL_INTERVAL)
        without = _every(interval, layers)
    biased = biases(settings, attention_bias=ATTENTION, mlp_bias=MLP)
    usual = decoder_config(settings, biased, reads=["no_rope_layers"], slides=without.__contains__)
    return usual.extended(SmolLM3Config, without_rope=without)


def _read_gguf(contents: gguf.Contents) -> SmolLM3Config:
    """Older files don't say which layers, and llama.cpp then assumes the published model's."""
    usual = gguf.decoder_config(contents, reads=[key := "attention.rope_pattern"])
    has_rope = contents.settings.each_layer(contents.key(key), usual.layers, (False, True))
    without = _lacking(has_rope) if has_rope else _every(_USUAL_INTERVAL, usual.layers)
    return usual.extended(SmolLM3Config, without_rope=without)


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    _read,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    },
    gguf=InGguf("smollm3", _read_gguf, restore=with_halves_apart),
)
