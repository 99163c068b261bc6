"""A GGUF file's header, and the usual decoder's settings and names in it."""

from pathlib import Path

import attrs
import numpy as np

from npuc.importers import config
from npuc.importers.decoder import DecoderConfig
from npuc.importers.hf.hub import gguf_parts
from npuc.importers.settings import Settings
from npuc.importers.stored import StoredTensor, open_stored, read_stored
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

ROPE_DIVISORS = "rope_freqs.weight"
MODULES = {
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
class Contents:
    """The header of the first file, and the tensors of them all."""

    settings: Settings
    files: list[Path]
    tensors: dict[str, tuple[Path, StoredTensor]]

    @staticmethod
    def read(path: Path) -> "Contents":
        files = gguf_parts(path)
        settings = Settings(open_stored(files[0]).settings or {}, files[0])
        if settings.get("split.count", 0) not in (0, len(files)):
            remedy = "keep its parts together, named NAME-00001-of-0000N.gguf"
            raise settings.wrong("split.count", "says that this is one part of a model", remedy)
        tensors = {n: (file, t) for file in files for n, t in open_stored(file).tensors.items()}
        return Contents(settings, files, tensors)


def decoder_config(contents: Contents, qk_norm: bool = False) -> DecoderConfig:
    settings, tensors = contents.settings, contents.tensors
    family = settings.text("general.architecture")
    _refuse_unimplemented(settings, family)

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
    projections = (name for name in MODULES if name.endswith("_proj"))
    biased = (name for name in projections if f"blk.0.{MODULES[name]}.bias" in tensors)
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
        qk_norm=qk_norm,
        sliding_window=window,
    )


def _refuse_unimplemented(settings: Settings, family: str) -> None:
    for key, value in settings.values.items():
        owner, _, name = key.partition(".")
        if owner == family and name not in _READ and value != _NEUTRAL.get(name):
            if name.startswith("rope.scaling."):
                _scaling_factor(settings, family)
            raise settings.wrong(key, "may change the model's mathematics, and is not implemented")


def _scaling_factor(settings: Settings, family: str) -> float:
    key = f"{family}.rope.scaling.type"
    kind = settings.text(key, "linear")
    if kind not in ("none", "linear"):
        raise settings.wrong(key, "is not implemented", "use a file made without this scaling")
    names = (f"{family}.rope.scaling.factor", f"{family}.rope.scale_linear")
    given = (settings.positive(name) for name in names if settings.get(name))
    return 1.0 if kind == "none" else next(given, 1.0)


def _rope_frequencies(contents: Contents, family: str, head_size: int) -> Array:
    theta = contents.settings.positive(f"{family}.rope.freq_base", 10_000)
    factor = _scaling_factor(contents.settings, family)
    frequencies = config.plain_frequencies(theta, head_size) / factor
    if ROPE_DIVISORS not in contents.tensors:
        return frequencies
    # Llama 3's scaling is stored ready made.
    file, tensor = contents.tensors[ROPE_DIVISORS]
    divisors = read_stored(file, ROPE_DIVISORS) if tensor.shape == frequencies.shape else None
    if divisors is None or not (np.isfinite(divisors) & (divisors > 0)).all():
        raise InputError(f"{ROPE_DIVISORS} in {file} must be {head_size // 2} positive numbers")
    return np.asarray(frequencies / divisors)
