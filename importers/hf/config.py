"""The usual decoder's settings in a Hugging Face `config.json`, of transformers 4 or 5."""

import re
from collections.abc import Callable, Collection
from typing import Any

from npuc.importers import config
from npuc.importers.decoder import DecoderConfig
from npuc.importers.rope import read_rope
from npuc.importers.settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "enable_moe_block")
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
    **dict.fromkeys(EXPERTS, (0,)),
}
# The newest transformers whose settings the families have been compared with.
_COMPARED_WITH = [5, 27]
_HARMLESS = (
    *("model_type", "architectures", "auto_map", "quantization_config", "*_version", "_*"),
    *("*dtype", "*_token_id", "*_token_index", "*dropout*", "*_pdrop", "*initializer_range"),
    *("use_cache", "cache_implementation", "pretraining_tp", "gradient_checkpointing", "unsloth_*"),
    *("id2label", "label2id", "problem_type", "return_dict", "tokenizer_class", "*.js_config"),
    *("do_sample", "temperature", "top_[kp]", "max_length", "max_window_layers", "sliding_window"),
    *("use_sliding_window", "no_rope_layer_interval", "is_llama_config", "mtp_*", "mrope_*"),
    *("num_labels", "sbert_ce_*", "sentence_transformers", "tie_word_embeddings", "output_past"),
    # Phi-4-mini's and LFM2's, which their own code doesn't read either.
    *("full_attn_mod", "interpolate_factor", "block_*", "conv_dim*", "conv_use_xavier_init"),
    *("num_heads", "use_pos_enc", "theta", "max_position_embeddings"),
)


def decoder_config(
    settings: Settings,
    biased: frozenset[str] = frozenset(),
    qk_norm: bool = False,
    *,
    reads: Collection[str] = (),
    slides: Callable[[int], bool] | None = None,
) -> DecoderConfig:
    """`reads` names the settings that would be refused, but that the family implements.

    `slides` says which layers have the sliding window, where `layer_types` does not.
    """
    parameters = rope_parameters(settings)
    refuse_unimplemented(settings, reads)
    refuse_unimplemented(parameters, reads)
    layers = settings.count("num_hidden_layers", config.MOST_LAYERS)
    width = settings.count("hidden_size", config.WIDEST_MODEL)
    heads = settings.count("num_attention_heads", config.MOST_HEADS)
    if settings.get("head_dim") is None and width % heads:
        raise settings.wrong("num_attention_heads", f"doesn't divide hidden_size = {width}")
    head_size = settings.count("head_dim", config.WIDEST_HEAD, width // heads)
    longest_context = settings.count("max_position_embeddings", config.LONGEST_CONTEXT)
    rope = read_rope(parameters, head_size, longest_context)
    sliding = frozenset() if "layer_types" in reads else _sliding_layers(settings, layers, slides)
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
        rope_frequencies=rope.frequencies,
        rope_gain=rope.gain,
        long_rope=rope.long,
        longest_context=longest_context,
        tied=settings.flag("tie_word_embeddings"),
        biased=biased,
        qk_norm=qk_norm,
        sliding_window=settings.count("sliding_window", config.LONGEST_CONTEXT)
        if sliding
        else None,
        sliding_layers=sliding,
    )


def biases(settings: Settings, **switches: frozenset[str]) -> frozenset[str]:
    """The projections of those switches, such as `mlp_bias`, that are on."""
    return frozenset().union(*(names for key, names in switches.items() if settings.flag(key)))


def refuse_unimplemented(settings: Settings, reads: Collection[str] = ()) -> None:
    for key, neutral in _NEUTRAL.items():
        if key not in reads and settings.get(key) not in (None, *neutral):
            what = "makes it a mixture of experts" if key in EXPERTS else "changes its mathematics"
            raise settings.wrong(key, f"{what}, which is not implemented for this model")


def refuse_unread(saved: Settings, read: Collection[str]) -> None:
    """Refuse the settings that a family has not read, wherever they could mean something.

    The families read all that transformers does, and it ignores the rest. So another setting
    matters only to a checkpoint's own code, or to a later transformers.
    """
    version = str(saved.get("transformers_version", ""))
    if any(key.startswith("AutoModel") for key in saved.section("auto_map").values):
        reader = "the checkpoint's own code, which auto_map names,"
    elif [*map(int, re.findall(r"\d{1,9}", version)[:2])] > _COMPARED_WITH:
        reader = f"transformers {version}"
    else:
        return
    remedy = f"{reader} may use it. If it does not, remove it from config.json"
    for settings in (saved, saved.section("rope_scaling"), saved.section("rope_parameters")):
        settings.only((*read, *_HARMLESS), remedy)


def rope_parameters(settings: Settings) -> Settings:
    """transformers 5 keeps them together, and 4 has most of them beside `rope_scaling`."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.section(key)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise settings.wrong(key, "differs by layer, which is not implemented")
    theta = settings.section("rope_parameters").get("rope_theta", settings.get("rope_theta"))
    share, trained = "partial_rotary_factor", "original_max_position_embeddings"
    return rope.changed(
        rope_theta=rope.get("rope_theta", theta),
        partial_rotary_factor=rope.get(share, settings.get(share)),
        original_max_position_embeddings=settings.get(trained, rope.get(trained)),
    )


def _sliding_layers(
    settings: Settings, layers: int, slides: Callable[[int], bool] | None
) -> frozenset[int]:
    kinds = settings.each_layer("layer_types", layers, (FULL, SLIDING))
    if settings.get("sliding_window") is None or not settings.flag("use_sliding_window", True):
        return frozenset()
    if kinds:
        return frozenset(number for number, kind in enumerate(kinds) if kind == SLIDING)
    if slides:
        return frozenset(filter(slides, range(layers)))
    key = "max_window_layers"
    return frozenset(
        range(settings.count(key, config.MOST_LAYERS) if settings.get(key) else 0, layers)
    )
