"""Small models of the families that differ most from Llama, with no setting at its default.

Their windows and trained contexts are far shorter than `cases.TOKENS`.
"""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints import write_checkpoint, write_json

FULL, SLIDING = "full_attention", "sliding_attention"


def _family(name, architecture, **settings):
    return {"model_type": name, "architectures": [architecture], "pad_token_id": 0, **settings}


def _longrope(pairs, **others):
    short, long = (np.linspace(1, last, pairs).tolist() for last in (1.7, 9.0))
    return {"type": "longrope", "short_factor": short, "long_factor": long, **others}


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_GEMMA3 = _family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    num_hidden_layers=3,
    head_dim=32,
    sliding_window=12,
    sliding_window_pattern=2,
    query_pre_attn_scalar=24,
    rope_theta=50000.0,
    rope_local_base_freq=300.0,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
)
_GEMMA4 = _family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    num_hidden_layers=4,
    layer_types=[SLIDING, FULL, SLIDING, FULL],
    head_dim=16,
    global_head_dim=32,
    sliding_window=12,
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=32,
    vocab_size_per_layer_input=288,
    final_logit_softcapping=6.0,
    rope_parameters={
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 5000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    },
)
_PHI3 = _family(
    "phi3",
    "Phi3ForCausalLM",
    partial_rotary_factor=0.75,
    original_max_position_embeddings=40,
    rope_scaling=_longrope(6),
)
_MINISTRAL3 = _family(
    "ministral3",
    "Ministral3ForCausalLM",
    head_dim=32,
    rope_parameters=_YARN
    | {"rope_theta": 700.0, "original_max_position_embeddings": 24, "llama_4_scaling_beta": 0.4}
    | {"mscale": 1.0, "mscale_all_dim": 0.6, "beta_fast": 2.0, "beta_slow": 0.25},
)
_LFM2 = _family(
    "lfm2",
    "Lfm2ForCausalLM",
    num_hidden_layers=3,
    layer_types=["conv", FULL, "conv"],
    conv_L_cache=4,
    norm_eps=1e-4,
    intermediate_size=150,
    block_multiple_of=32,
    block_ffn_dim_multiplier=1.2,
)
_QWEN3_5 = _family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    num_hidden_layers=3,
    layer_types=["linear_attention", FULL, "linear_attention"],
    head_dim=32,
    linear_conv_kernel_dim=3,
    linear_key_head_dim=16,
    linear_value_head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    rope_parameters={"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.5}
    | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
)
_GRANITE = _family(
    "granite",
    "GraniteForCausalLM",
    embedding_multiplier=3.0,
    attention_multiplier=0.11,
    residual_multiplier=0.6,
    logits_scaling=1.4,
    rms_norm_eps=1e-2,
)
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32}
MIXTURES = {
    "granitemoe": _GRANITE | _family("granitemoe", "GraniteMoeForCausalLM", **_LOCAL_EXPERTS),
    "mixtral": _family("mixtral", "MixtralForCausalLM", **_LOCAL_EXPERTS),
    "olmoe": _family("olmoe", "OlmoeForCausalLM", intermediate_size=32, num_experts=6)
    | {"num_experts_per_tok": 2},
    "qwen3_moe": _family("qwen3_moe", "Qwen3MoeForCausalLM", norm_topk_prob=True, **_EXPERTS),
    "qwen3_5_moe": _QWEN3_5
    | _family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", **_EXPERTS)
    | {"shared_expert_intermediate_size": 64},
    "lfm2_moe": _LFM2 | _family("lfm2_moe", "Lfm2MoeForCausalLM", num_dense_layers=1, **_EXPERTS),
}
# One of each family, which the tests also compile.
TYPICAL = {
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "phi3": _PHI3,
    "lfm2": _LFM2,
    "qwen3_5": _QWEN3_5,
    "ministral3": _MINISTRAL3,
    "mistral-window": _family("mistral", "MistralForCausalLM", sliding_window=12),
    "smollm3": _family("smollm3", "SmolLM3ForCausalLM", num_hidden_layers=4),
    "granite": _GRANITE,
    "qwen3-yarn": {"family": "qwen3", "rope_scaling": _YARN},
}
CASES = TYPICAL | {
    **MIXTURES,
    "qwen3_moe-sparse": MIXTURES["qwen3_moe"]
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "head_dim": 32}
    | {"norm_topk_prob": False, "num_experts_per_tok": 1, "moe_intermediate_size": 24}
    | {"use_sliding_window": True, "sliding_window": 9},
    "lfm2_moe-unbiased": MIXTURES["lfm2_moe"]
    | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
    "gemma3-capped": _GEMMA3
    | {"final_logit_softcapping": 4.0, "hidden_activation": "gelu", "attention_bias": True}
    | {"layer_types": [FULL, SLIDING, SLIDING], "tie_word_embeddings": False},
    "gemma4-keys-as-values": _GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
    | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    "lfm2-biased": _LFM2
    | {"conv_bias": True, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": False}
    | {"layer_types": None, "full_attn_idxs": [0], "conv_L_cache": 2},
    "qwen3_5-biased": _QWEN3_5
    | {"attention_bias": True, "linear_num_key_heads": 4, "tie_word_embeddings": True}
    | {"layer_types": None, "full_attention_interval": 3},
    "phi3-short-text": _PHI3 | {"original_max_position_embeddings": 80},
    "phi3-whole-heads": _PHI3
    | {"partial_rotary_factor": 1.0, "rope_scaling": _longrope(8, attention_factor=1.3)}
    | {"sliding_window": 20, "tie_word_embeddings": False},
    "smollm3-window": _family("smollm3", "SmolLM3ForCausalLM", no_rope_layers=[0, 1])
    | {"use_sliding_window": True, "sliding_window": 9, "attention_bias": True, "mlp_bias": True},
    "qwen2-yarn-window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 9}
    | {"max_window_layers": 1, "rope_theta": 500.0}
    | {"rope_scaling": _YARN | {"truncate": False, "beta_fast": 3.0, "attention_factor": 0.8}},
}


def write_case(folder, name, **changes):
    return write_checkpoint(folder, **CASES[name] | changes)


def wrap(folder, model_type, architecture, prefix="model.language_model.", **outer):
    """Turn a checkpoint into a multimodal one, with a token of a vision tower."""
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    outer |= {"model_type": model_type, "architectures": [architecture], "vision_config": {}}
    write_json(folder / "config.json", outer | {"text_config": text})
    head = "lm_head." if prefix.startswith("model.") else "language_model.lm_head."
    tensors = {
        name.replace("model.", prefix, 1).replace("lm_head.", head): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    tensors["vision_tower.patch_embedding.weight"] = np.ones((4, 4), np.int8)
    save_file(tensors, folder / "model.safetensors")
    return folder
