"""A checkpoint's `quantization_config`, read by lists of what we implement or know is harmless.

Bits and group sizes are taken from the tensors, so most settings only say how the codes were found,
or which kernel should run them. npuc calibrates activations and the cache itself.
"""

from collections.abc import Callable

from npuc.importers.config import WIDEST_MLP
from npuc.importers.settings import Settings

# Where the first tools kept their settings, and the method that each file stands for.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
REMEDY = "start from the unquantized checkpoint or a GGUF file: npuc quantizes it"
_BITS = range(1, 9)
_GPTQ_FORMAT = ("checkpoint_format", "format")
_COMPRESSED = ("dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_OF_ANY = ("quant_method", "modules_to_not_convert", "dequantize", "provider", "autoround_version")
_OF_A_MODULE = (
    "group_size",
    "sym",
    "desc_act",
    "mse",
    "damp_*",
    "static_groups",
    "act_group_aware",
)
_OF_GPTQ_AND_AWQ = (
    *_OF_ANY,
    *_OF_A_MODULE,
    *("lm_head", "dynamic", "meta", "true_sequential", "hyb_act", "dataset", "tokenizer"),
    *("batch_size", "pad_token_id", "model_seqlen", "max_input_length", "cache_block_outputs"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "model_name_or_path"),
    *("modules_in_block_to_quantize", "model_file_base_name", "*exllama*", "use_cuda_fp16"),
    # AutoRound's
    *("iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp"),
    *("enable_quanted_input", "enable_minmax_tuning", "enable_norm_bias_tuning", "scale_dtype"),
    *("gradient_accumulate_steps", "low_gpu_mem_usage", "quant_block_list", "to_quant_block_names"),
)


def quantization_of(saved: Settings) -> Settings | None:
    """The checkpoint's quantization settings, which are refused if they can't be read."""
    given = [saved.section("quantization_config")]
    # Some tools go by their own file even where config.json has settings too.
    for name, method in SETTINGS_FILES.items():
        if (own := Settings.read_if_present(saved.source.with_name(name))).values:
            given.append(own.changed(quant_method=own.get("quant_method", method)))
    if not (checked := [_checked(each) for each in given if each.values]):
        return None
    first, formats = checked[0], {f for each in checked for f in _gptq_formats(each)}
    if len(formats) > 1:
        raise first.error("its settings give both gptq and gptq_v2 as its format", REMEDY)
    return first.changed(format=formats.pop()) if formats else first


def stated_sizes(settings: Settings) -> list[int]:
    """The sizes of groups and blocks that the settings mention."""
    stated = []
    for each in (settings, *(group.section("weights") for group in _groups(settings))):
        for key in ("group_size", "q_group_size", "block_structure", "weight_block_size"):
            stated += sizes if isinstance(sizes := each.get(key), list) else [sizes]
    return [size for size in stated if type(size) is int and 0 < size <= WIDEST_MLP]


def _checked(settings: Settings) -> Settings:
    is_old_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = settings.get("quant_method", "bitsandbytes" if is_old_bitsandbytes else None)
    if (method := str(method).lower()) not in _CHECKS:
        complaint = f"in quantization_config is not one of {', '.join(_CHECKS)}"
        raise settings.wrong("quant_method", complaint, REMEDY)
    _CHECKS[method](settings)
    return settings.changed(quant_method=method)


def _gptq_formats(settings: Settings) -> list[str]:
    keys = _GPTQ_FORMAT if settings.get("quant_method") == "gptq" else ()
    return [settings.text(key).lower() for key in keys if settings.get(key)]


def _groups(settings: Settings, key: str = "config_groups") -> list[Settings]:
    groups = settings.section(key)
    return [groups.section(name) for name in groups.values]


def _gptq(settings: Settings) -> None:
    values = {"method": ["gptq"], "bits": _BITS, "pack_dtype": ["int32"], "data_type": ["int"]}
    values |= dict.fromkeys(_GPTQ_FORMAT, ("gptq", "gptq_v2"))
    settings.only((*_OF_GPTQ_AND_AWQ, "backend"), REMEDY, values)
    for module in _groups(settings, "dynamic"):
        module.only(_OF_A_MODULE, REMEDY, {"bits": _BITS})


def _awq(settings: Settings) -> None:
    values = {"method": ["awq"], "pack_dtype": ["int32"], "data_type": ["int"]}
    values |= {key: ["gemm"] for key in ("version", *_GPTQ_FORMAT)}
    values |= {"bits": ["4"], "w_bit": ["4"], "backend": ["auto", "autoawq", "auto_trainable"]}
    harmless = ("q_group_size", "zero_point", "do_fuse", "fuse_max_seq_len", "modules_to_fuse")
    settings.only((*_OF_GPTQ_AND_AWQ, *harmless), REMEDY, values)
    for module in _groups(settings, "dynamic"):
        module.only(_OF_A_MODULE, REMEDY, {"bits": [4]})


def _compressed_tensors(settings: Settings) -> None:
    harmless = (
        *("config_groups", "sparsity_config", "kv_cache_scheme", "ignore", "version"),
        *("quantization_status", "global_compression_ratio", "run_compressed"),
    )
    settings.only((*_OF_ANY, *harmless), REMEDY, {"format": (*_COMPRESSED, "mixed-precision")})
    of_sparsity = ("targets", "ignore", "global_sparsity", "sparsity_structure")
    settings.section("sparsity_config").only(of_sparsity, REMEDY, {"format": ["dense"]})
    for group in _groups(settings):
        group.only(("targets", "weights", "*_activations"), REMEDY, {"format": _COMPRESSED})
        weights = group.section("weights")
        weights.only(
            ("symmetric", "group_size", "block_structure", "observer*", "scale_dtype", "zp_dtype"),
            REMEDY,
            {
                "type": ("int", "float"),
                "num_bits": [8] if weights.get("type") == "float" else _BITS,
                "strategy": ("tensor", "channel", "group", "block"),
                "actorder": (False, True, "weight", "static", "group", "dynamic"),
            },
        )


def _fp8(settings: Settings) -> None:
    harmless = (
        *("activation_scheme", "weight_block_size", "modules_to_convert", "ignored_layers"),
        *("kv_cache_scheme", "weight_per_tensor", "act_per_tensor"),
    )
    values = {"fmt": ["e4m3", "e5m2"], "scale_fmt": ["float", "ue8m0"], "expert_dtype": ["fp8"]}
    settings.only((*_OF_ANY, *harmless), REMEDY, values)


def _bitsandbytes(settings: Settings) -> None:
    harmless = (
        *("*load_in_[48]bit", "llm_int8_threshold", "llm_int8_skip_modules"),
        *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
        *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_use_double_quant"),
    )
    settings.only((*_OF_ANY, *harmless), REMEDY, {"bnb_4bit_quant_type": ("nf4", "fp4")})


_CHECKS: dict[str, Callable[[Settings], None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "bitsandbytes": _bitsandbytes,
}
