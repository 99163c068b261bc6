"""A small seeded model of any causal type in transformers, with settings off their defaults.

Settings are chosen by their keys, whatever type has them.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, LAYERS, WINDOW, LONGEST = 288, 2, 12, 256
_MOST_PARAMETERS = 20 * 10**6


def _each(value: object, keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), value)


_SIZES = {
    **_each(VOCABULARY, "vocab_size vocab_size_per_layer_input output_vocab_size"),
    **_each(VOCABULARY, "decoder_vocab_size text_vocab_size pronunciation_vocab_size"),
    **_each(VOCABULARY, "shape_vocab_size unpadded_vocab_size"),
    **_each(64, "hidden_size d_model n_embd emb_dim embed_dim lru_width attention_hidden_size"),
    **_each(32, "embedding_size word_embed_proj_dim input_embedding_size output_embedding_size"),
    **_each(32, "pronunciation_embed_dim shape_embed_dim q_lora_rank kv_lora_rank o_lora_rank"),
    **_each(96, "intermediate_size ffn_dim n_inner dff d_inner d_ff ffn_hidden_size dim_ff"),
    **_each(96, "decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
    **_each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **_each(32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    **_each(LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    **_each(LAYERS, "num_decoder_layers num_encoder_layers depth"),
    **_each(4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    **_each(4, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads"),
    **_each(2, "num_key_value_heads num_kv_heads swa_num_key_value_heads"),
    **_each(16, "head_dim d_head dim_head v_head_dim global_head_dim swa_head_dim"),
    **_each(16, "hidden_size_per_layer_input qk_nope_head_dim laurel_rank"),
    **_each(8, "rotary_dim qk_rope_head_dim"),
    **_each(8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **_each(2, "num_experts_per_tok moe_k moe_topk"),
    **_each(1, "n_group topk_group first_k_dense_replace num_dense_layers max_window_layers"),
    **_each(0, "num_kv_shared_layers"),
    **_each(LONGEST, "max_position_embeddings n_positions max_seq_len max_target_positions n_ctx"),
    **_each(256, "bos_token_id"),
    **_each(258, "eos_token_id"),
}
_OFF_DEFAULT = {
    **_each(WINDOW, "sliding_window window_size attention_window_size"),
    **_each(2 * WINDOW, "local_attention"),
    **_each(2, "sliding_window_pattern no_rope_layer_interval global_attn_every_n_layers"),
    **_each(True, "is_decoder causal use_sliding_window attention_bias mlp_bias use_qkv_bias"),
    **_each(True, "use_qk_norm qk_layernorm scale_embedding scale_attn_by_inverse_layer_idx"),
    **_each(True, "use_bias qkv_bias"),
    **_each(3e-3, "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon"),
    **_each(2.0, "attn_logit_softcapping embedding_multiplier clip_qkv"),
    **_each(8.0, "final_logit_softcapping"),
    **_each(0.7, "residual_multiplier logit_scale"),
    **_each(1.3, "logits_scaling"),
    **_each(0.2, "attention_multiplier"),
    **_each(20, "query_pre_attn_scalar"),
}


_BOTH = ["linear_attention", "hybrid"]
_FULL = {"rope_type": "default", "rope_theta": 3000.0}
# What some configurations need besides, to be valid at all.
_PARTICULAR: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _FULL}},
    "dots1": {"n_shared_experts": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (16, 16)},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": [*_BOTH, "hybrid"],
        "num_hidden_layers": 3,
        "attention_hidden_size": 128,
    },
    "zamba2": {"layers_block_type": _BOTH},
    "zaya": {"num_experts_per_tok": 1},
}


def small_model(model_type: str, **settings: Any) -> Any:
    """The model, in float32. `settings` are further keys of its configuration."""
    settings = _PARTICULAR.get(model_type, {}) | settings
    config = _small(transformers.AutoConfig.for_model(model_type), settings)
    with torch.device("meta"):
        if (count := _build(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = _build(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter.is_floating_point():
                parameter.copy_(_drawn(name, parameter))
    return model


def _build(config: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _drawn(name: str, usual: torch.Tensor) -> torch.Tensor:
    """Large enough that every part of the model moves its logits."""
    values = torch.randn(usual.shape)
    if usual.dim() < 2 or "norm" in name.lower():
        return usual + 0.2 * values
    inputs = usual.shape[-1] if "c_" not in name else max(usual.shape[-1], usual.shape[0])
    return values * 0.8 / inputs**0.5


def _small(usual: Any, settings: dict[str, Any]) -> Any:
    kind = type(usual)
    keys = {field.name for field in dataclasses.fields(kind)}
    chosen = {key: value for key, value in (_SIZES | _OFF_DEFAULT).items() if key in keys}
    for key in keys:
        value = vars(usual).get(key)
        if isinstance(value, transformers.PreTrainedConfig):
            chosen[key] = _small(value, {})
        elif key.endswith("_token_id") and isinstance(value, int) and value >= VOCABULARY:
            chosen.setdefault(key, VOCABULARY - 1)
        elif key == "layer_types" and value:
            kinds = sorted(set(value), key=lambda kind: kind == "full_attention")
            chosen[key] = [kinds[0], kinds[-1]]
        elif key == "mlp_layer_types" and value:  # so that one layer has experts, if any does
            chosen[key] = [value[0], value[-1]]
        elif key == "attention_types":
            chosen[key] = [[["global", "local"], 1]]
        elif key == "rope_parameters" and value:
            chosen[key] = _rope(value)
    if "per_layer_config" in vars(usual) or "_heterogeneity_spec" in vars(usual):
        chosen["global_head_dim"] = 32
    if "qk_rope_head_dim" in keys:  # latent attention makes keys for every head
        chosen |= {"num_key_value_heads": 4}
        chosen.pop("head_dim", None)
    return kind(**chosen | settings)


def _rope(usual: dict[str, Any]) -> dict[str, Any]:
    if "rope_type" not in usual:
        return {kind: each and _rope(each) for kind, each in usual.items()}
    chosen = usual | {"rope_theta": 3000.0}
    if "original_max_position_embeddings" in usual:
        chosen["original_max_position_embeddings"] = LONGEST // 4
    return chosen
