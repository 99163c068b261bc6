"""The usual decoder's settings in a Hugging Face `config.json`, of transformers 4 or 5."""

import math
from typing import Any

import numpy as np

from npuc.importers import config
from npuc.importers.decoder import DecoderConfig
from npuc.importers.settings import Settings
from npuc.ir.arrays import Array

# Settings that change the mathematics, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
    "mrope_section": (),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "no_rope_layers": (),
    "num_local_experts": (0,),
    "num_experts": (0,),
}


def decoder_config(
    settings: Settings, biased: frozenset[str] = frozenset(), qk_norm: bool = False
) -> DecoderConfig:
    _refuse_unimplemented(settings)
    layers = settings.count("num_hidden_layers", config.MOST_LAYERS)
    width = settings.count("hidden_size", config.WIDEST_MODEL)
    heads = settings.count("num_attention_heads", config.MOST_HEADS)
    if settings.get("head_dim") is None and width % heads:
        raise settings.wrong("num_attention_heads", f"doesn't divide hidden_size = {width}")
    head_size = settings.count("head_dim", config.WIDEST_HEAD, width // heads)
    longest_context = settings.count("max_position_embeddings", config.LONGEST_CONTEXT)
    return DecoderConfig(
        family=settings.text("model_type"),
        layers=layers,
        width=width,
        mlp_width=settings.count("intermediate_size", config.WIDEST_MLP),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", config.MOST_HEADS, heads),
        head_size=head_size,
        vocabulary=settings.count("vocab_size", config.LARGEST_VOCABULARY),
        norm_epsilon=settings.positive("rms_norm_eps", 1e-6),
        rope_frequencies=config.as_float32_tuple(
            _rope_frequencies(settings, head_size, longest_context)
        ),
        longest_context=longest_context,
        tied=settings.flag("tie_word_embeddings"),
        biased=biased,
        qk_norm=qk_norm,
        sliding_window=_sliding_window(settings, layers),
    )


def biases(settings: Settings, **switches: frozenset[str]) -> frozenset[str]:
    """The projections of those switches, such as `mlp_bias`, that are on."""
    return frozenset().union(*(names for key, names in switches.items() if settings.flag(key)))


def _refuse_unimplemented(settings: Settings) -> None:
    for key, neutral in _NEUTRAL.items():
        if settings.get(key) not in (None, *neutral):
            raise settings.wrong(key, "changes the model's mathematics, and is not implemented")


def _rope_frequencies(settings: Settings, head_size: int, longest_context: int) -> Array:
    # transformers 5 keeps everything in rope_parameters; 4 has rope_scaling beside rope_theta.
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.section(key)
    _refuse_unimplemented(rope)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise settings.wrong(key, "differs by layer, which is not implemented")
    theta = settings.section("rope_parameters").positive(
        "rope_theta", settings.positive("rope_theta", 10_000)
    )
    frequencies = config.plain_frequencies(rope.positive("rope_theta", theta), head_size)
    match rope.text("rope_type", rope.text("type", "default")):
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope.positive("factor")
        case "llama3":
            return _llama3_scaled(frequencies, rope, longest_context)
        case other:
            raise settings.error(
                f"{key} has the rope_type '{other}', which is not implemented",
                "npuc implements default, linear and llama3. If this scaling was added to "
                "stretch the context, remove it",
            )


def _llama3_scaled(frequencies: Array, rope: Settings, longest_context: int) -> Array:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        raise rope.wrong("high_freq_factor", f"is below low_freq_factor = {low}")
    trained = rope.positive("original_max_position_embeddings", longest_context)
    turns = trained * frequencies / (2 * math.pi)
    kept = np.interp(turns, (low, high), (0, 1))
    return np.asarray(frequencies * (kept + (1 - kept) / rope.positive("factor")))


def _sliding_window(settings: Settings, layers: int) -> int | None:
    kinds = settings.get("layer_types", [])
    if not isinstance(kinds, list) or any(
        kind not in ("full_attention", "sliding_attention") for kind in kinds
    ):
        raise settings.wrong("layer_types", "has a kind of layer that is not implemented")
    if settings.get("sliding_window") is None or not settings.flag("use_sliding_window", True):
        return None
    if kinds:
        slides = "sliding_attention" in kinds
    else:
        full_layers = settings.get("max_window_layers", 0)
        slides = not isinstance(full_layers, int) or full_layers < layers
    return settings.count("sliding_window", config.LONGEST_CONTEXT) if slides else None
