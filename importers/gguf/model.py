"""A GGUF file, as llama.cpp's converter and quantizer write it."""

from pathlib import Path

import attrs
import numpy as np

from npuc.dialects import blocks
from npuc.importers import config
from npuc.importers.config import EMBEDDING, LM_HEAD, DecoderConfig
from npuc.importers.contents import Checkpoint, check_tensors
from npuc.importers.hf.hub import gguf_parts
from npuc.importers.settings import Settings
from npuc.importers.stored import StoredTensor, open_stored, read_stored, require_dequantizable
from npuc.importers.tokenizers import gguf as gguf_tokenizer
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.weights import Weight, stored

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_ROPE_DIVISORS = "rope_freqs.weight"
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# Every setting of the architecture must be one that is read, or hold a value that changes nothing.
_READ = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.head_count", "attention.head_count_kv", "attention.sliding_window"),
    *("attention.key_length", "attention.value_length", "attention.layer_norm_rms_epsilon"),
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear", "rope.scaling.type"),
    *("rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.finetuned"),
    "tensor_data_layout",
}
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
}


@attrs.frozen
class _Contents:
    """The header of the first file, and the tensors of them all."""

    settings: Settings
    files: list[Path]
    tensors: dict[str, tuple[Path, StoredTensor]]

    @staticmethod
    def read(path: Path) -> "_Contents":
        files = gguf_parts(path)
        settings = Settings(open_stored(files[0]).settings or {}, files[0])
        if settings.get("split.count", 0) not in (0, len(files)):
            remedy = "keep its parts together, named NAME-00001-of-0000N.gguf"
            raise settings.wrong("split.count", "says that this is one part of a model", remedy)
        tensors = {n: (file, t) for file in files for n, t in open_stored(file).tensors.items()}
        return _Contents(settings, files, tensors)


def read_config(path: Path) -> DecoderConfig:
    return _config(_Contents.read(path))


def open_file(path: Path) -> Checkpoint:
    contents = _Contents.read(path)
    model = _config(contents)
    shapes = model.tensor_shapes()
    found = {name: t.shape for name, (_, t) in contents.tensors.items() if name != _ROPE_DIVISORS}
    check_tensors({_gguf_name(name): shapes[name] for name in shapes}, found, model.layers, path)
    weights = {name: _weight(contents, name, model) for name in shapes}
    weights.setdefault(LM_HEAD, weights[EMBEDDING])
    tokenizer = gguf_tokenizer.read_tokenizer(contents.settings)
    return Checkpoint(model, weights, tokenizer, tuple(contents.files), path)


def _gguf_name(name: str) -> str:
    module, _, role = name.rpartition(".")
    if module in _MODULES:
        return f"{_MODULES[module]}.{role}"
    _, _, layer, inner = module.split(".", 3)
    return f"blk.{layer}.{_MODULES[inner]}.{role}"


def _weight(contents: _Contents, name: str, model: DecoderConfig) -> Weight:
    """Q8_0 and Q4_0 matrices stay in their blocks, which the CPU target then takes as they are."""
    own_name = _gguf_name(name)
    file, tensor = contents.tensors[own_name]
    require_dequantizable(file, own_name)
    block_format = tensor.type.lower()
    in_blocks = block_format in blocks.FORMATS and len(tensor.shape) == 2
    weight = Weight("stored", (file, own_name, "blocks")) if in_blocks else stored(file, own_name)
    if model.family == "llama" and (".q_proj." in name or ".k_proj." in name):
        # For Llama, llama.cpp puts the two elements that turn together side by side.
        rows = tensor.shape[0]
        pairs = weight.reshape([rows // model.head_size, model.head_size // 2, 2, -1])
        weight = pairs.transpose([0, 2, 1, 3]).reshape([rows, -1][: len(tensor.shape)])
    return blocks.as_blocks(weight, block_format, tensor.shape[1]) if in_blocks else weight


def _config(contents: _Contents) -> DecoderConfig:
    settings, tensors = contents.settings, contents.tensors
    family = _architecture(settings)

    def count(name: str, limit: int, default: int | None = None) -> int:
        return settings.count(f"{family}.{name}", limit, default)

    layers = count("block_count", config.MOST_LAYERS)
    width = count("embedding_length", config.WIDEST_MODEL)
    heads = count("attention.head_count", config.MOST_HEADS)
    head_size = count("attention.key_length", config.WIDEST_HEAD, width // heads)
    for name in ("attention.value_length", "rope.dimension_count"):
        if count(name, config.WIDEST_HEAD, head_size) != head_size:
            complaint = f"differs from the head size, {head_size}, which is not implemented"
            raise settings.wrong(f"{family}.{name}", complaint)
    if "token_embd.weight" not in tensors:
        raise settings.error("the tensor token_embd.weight is missing")
    rows = tensors["token_embd.weight"][1].shape[0]
    if not 0 < rows <= config.LARGEST_VOCABULARY:
        limit = config.LARGEST_VOCABULARY
        raise settings.error(f"token_embd.weight has {rows} rows, and npuc's limit is {limit}")
    has_window = settings.get(f"{family}.attention.sliding_window", 0) != 0
    window = count("attention.sliding_window", config.LONGEST_CONTEXT) if has_window else None
    epsilon = settings.positive(f"{family}.attention.layer_norm_rms_epsilon")
    projections = (name for name in _MODULES if name.endswith("_proj"))
    biased = (name for name in projections if f"blk.0.{_MODULES[name]}.bias" in tensors)
    return DecoderConfig(
        family=family,
        layers=layers,
        width=width,
        mlp_width=count("feed_forward_length", config.WIDEST_MLP),
        heads=heads,
        kv_heads=count("attention.head_count_kv", config.MOST_HEADS, heads),
        head_size=head_size,
        vocabulary=rows,
        norm_epsilon=float(str(np.float32(epsilon))),
        rope_frequencies=config.as_float32_tuple(_rope_frequencies(contents, family, head_size)),
        longest_context=count("context_length", config.LONGEST_CONTEXT),
        tied="output.weight" not in tensors,
        biased=frozenset(name.partition(".")[2] for name in biased),
        qk_norm=family == "qwen3",
        sliding_window=window,
    )


def _architecture(settings: Settings) -> str:
    family = settings.text("general.architecture")
    if family not in _ARCHITECTURES:
        remedy = f"npuc imports {', '.join(_ARCHITECTURES)}; a plugin can add an importer"
        raise settings.wrong("general.architecture", "is an unknown architecture", remedy)
    if settings.text("general.type", "model") != "model":
        raise settings.wrong("general.type", "is not a whole model")
    for key, value in settings.values.items():
        owner, _, name = key.partition(".")
        if owner == family and name not in _READ and value != _NEUTRAL.get(name):
            if name.startswith("rope.scaling."):
                _scaling_factor(settings, family)
            raise settings.wrong(key, "may change the model's mathematics, and is not implemented")
    return family


def _scaling_factor(settings: Settings, family: str) -> float:
    key = f"{family}.rope.scaling.type"
    kind = settings.text(key, "linear")
    if kind not in ("none", "linear"):
        raise settings.wrong(key, "is not implemented", "use a file made without this scaling")
    names = (f"{family}.rope.scaling.factor", f"{family}.rope.scale_linear")
    given = (settings.positive(name) for name in names if settings.get(name))
    return 1.0 if kind == "none" else next(given, 1.0)


def _rope_frequencies(contents: _Contents, family: str, head_size: int) -> Array:
    theta = contents.settings.positive(f"{family}.rope.freq_base", 10_000)
    factor = _scaling_factor(contents.settings, family)
    frequencies = config.plain_frequencies(theta, head_size) / factor
    if _ROPE_DIVISORS not in contents.tensors:
        return frequencies
    # Llama 3's scaling is stored ready made.
    file, tensor = contents.tensors[_ROPE_DIVISORS]
    divisors = read_stored(file, _ROPE_DIVISORS) if tensor.shape == frequencies.shape else None
    if divisors is None or not (np.isfinite(divisors) & (divisors > 0)).all():
        raise InputError(f"{_ROPE_DIVISORS} in {file} must be {head_size // 2} positive numbers")
    return np.asarray(frequencies / divisors)
