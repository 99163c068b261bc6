"""llama.cpp's own quantizer and kernels, through llama-cpp-python, on our windows."""

import ctypes
import json
import re
from pathlib import Path

import gguf
import numpy as np

from benchmarks.cpu.engines import LlamaCpp
from npuc.importers.stored import places_in
from npuc.ir.arrays import Array

FORMATS = ("Q8_0", "Q4_K_M", "Q4_0")
_FAMILIES = {"llama": gguf.MODEL_ARCH.LLAMA, "olmo2": gguf.MODEL_ARCH.OLMO2}


def quantized(checkpoint: Path, name: str, work: Path) -> Path:
    """The model as `llama-quantize` writes it."""
    whole, rounded = work / "F16.gguf", work / f"{name}.gguf"
    if not rounded.exists():
        if not whole.exists():
            _convert(checkpoint, whole)
        rewrite(whole, name, rounded)
    return rounded


def rewrite(model: Path, name: str, output: Path) -> None:
    import llama_cpp as api

    settings = api.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(api, f"LLAMA_FTYPE_MOSTLY_{name}"), 1
    settings.allow_requantize = True
    if api.llama_model_quantize(bytes(model), bytes(output), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not make {output}")


def logits(model: Path, texts: dict[str, list[list[int]]]) -> dict[str, list[Array]]:
    """For the second half of each window."""
    engine = LlamaCpp(str(model), threads=1, flash_attention=False)

    def of_window(tokens: list[int]) -> Array:
        engine.rewind(0)
        return np.array(engine.prefill(tokens[:-1], len(tokens) // 2))

    return {name: [*map(of_window, windows)] for name, windows in texts.items()}


def _convert(checkpoint: Path, path: Path) -> None:
    """It needs no tokenizer."""
    config = json.loads((checkpoint / "config.json").read_text("utf-8"))
    family, layers = config["model_type"], config["num_hidden_layers"]
    if family not in _FAMILIES or config.get("rope_scaling"):
        raise SystemExit(f"only {' and '.join(_FAMILIES)}, with plain RoPE, go to llama.cpp here")
    writer = gguf.GGUFWriter(path, family, use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(_FAMILIES[family], layers)
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for place in (each for file in checkpoint.glob("*.safetensors") for each in places_in(file)):
        values = place.floats.read()
        if family == "llama" and re.search(r"\.[qk]_proj\.", place.name):
            # Its RoPE turns neighbouring channels together.
            values = (
                values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        name = names.get_name(place.name, (".weight",))
        writer.add_tensor(str(name), values.astype(np.float16) if values.ndim == 2 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
