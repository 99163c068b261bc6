"""A Hugging Face `config.json`, as transformers 4 or 5 saves it."""

import math
from typing import Any

import attrs
import numpy as np

from npuc.importers import config
from npuc.importers.config import DecoderConfig
from npuc.importers.settings import Settings
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import nearest

_QKV = frozenset({"q_proj", "k_proj", "v_proj"})
_ATTENTION = _QKV | {"o_proj"}
_MLP = frozenset({"gate_proj", "up_proj", "down_proj"})


@attrs.frozen
class _Family:
    """What a `model_type` fixes, and what transformers assumes for keys that are left out."""

    architecture: str
    defaults: dict[str, Any]
    always_biased: frozenset[str] = frozenset()
    bias_switches: dict[str, frozenset[str]] = attrs.Factory(dict)
    qk_norm: bool = False


_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_FAMILIES = {
    "llama": _Family(
        "LlamaForCausalLM",
        {"max_position_embeddings": 2048},
        bias_switches={"attention_bias": _ATTENTION, "mlp_bias": _MLP},
    ),
    "mistral": _Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN_DEFAULTS, always_biased=_QKV),
    "qwen3": _Family(
        "Qwen3ForCausalLM",
        _QWEN_DEFAULTS | {"head_dim": 128},
        bias_switches={"attention_bias": _ATTENTION},
        qk_norm=True,
    ),
}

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


def decoder_config(saved: Settings) -> DecoderConfig:
    name, family = _family(saved)
    settings = Settings({**family.defaults, **saved.values}, saved.source)
    _refuse_unimplemented(settings)
    layers = settings.count("num_hidden_layers", config.MOST_LAYERS)
    width = settings.count("hidden_size", config.WIDEST_MODEL)
    heads = settings.count("num_attention_heads", config.MOST_HEADS)
    if settings.get("head_dim") is None and width % heads:
        raise settings.wrong("num_attention_heads", f"doesn't divide hidden_size = {width}")
    head_size = settings.count("head_dim", config.WIDEST_HEAD, width // heads)
    longest_context = settings.count("max_position_embeddings", config.LONGEST_CONTEXT)
    switched_on = [names for key, names in family.bias_switches.items() if settings.flag(key)]
    return DecoderConfig(
        family=name,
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
        biased=family.always_biased.union(*switched_on),
        qk_norm=family.qk_norm,
        sliding_window=_sliding_window(settings, layers),
    )


def _family(settings: Settings) -> tuple[str, _Family]:
    name = settings.text("model_type")
    architectures = settings.get("architectures", [])
    if name not in _FAMILIES:
        match = nearest(name, _FAMILIES)
        remedy = f"npuc imports {', '.join(_FAMILIES)}; a plugin can add an importer"
        classes = f" ({architectures[0]})" if architectures and type(architectures) is list else ""
        raise settings.error(
            f"unknown architecture: model_type '{name}'{classes}",
            f"the nearest is '{match}'. {remedy}" if match else remedy,
        )
    family = _FAMILIES[name]
    # The first Llama conversions spelled their class LLaMAForCausalLM.
    if architectures and family.architecture.lower() not in str(architectures).lower().split("'"):
        remedy = f"npuc imports {family.architecture}"
        raise settings.wrong("architectures", "is an unknown architecture", remedy)
    return name, family


def _refuse_unimplemented(settings: Settings) -> None:
    if settings.get("quantization_config"):
        remedy = "start from the unquantized checkpoint or a GGUF file: npuc quantizes it"
        raise settings.wrong("quantization_config", "is not implemented", remedy)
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
