"""A GGUF file's header, and the usual decoder's settings and names in it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from npuc.importers import config
from npuc.importers.decoder import DecoderConfig
from npuc.importers.experts import MOST_EXPERTS, Experts, chosen_count
from npuc.importers.hf.hub import gguf_parts
from npuc.importers.rope import Rope, read_rope
from npuc.importers.settings import Settings
from npuc.importers.stored import StoredTensor, open_stored, read_stored
from npuc.ir.diagnostics import InputError

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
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
    *("rope.dimension_count", "rope.scaling.type", "rope.scaling.finetuned", "tensor_data_layout"),
}
# RoPE's settings, with the names that transformers has for them.
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}
EXPERT_SETTINGS = ("expert_count", "expert_used_count", "expert_feed_forward_length")
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "rope.scaling.yarn_ext_factor": 1,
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

    def key(self, name: str) -> str:
        """The whole name of one of the architecture's own settings."""
        return f"{self.settings.text('general.architecture')}.{name}"


def decoder_config(
    contents: Contents, qk_norm: bool = False, reads: Collection[str] = ()
) -> DecoderConfig:
    """`reads` names the settings that would be refused, but that the family implements."""
    settings, tensors = contents.settings, contents.tensors
    family = settings.text("general.architecture")
    _refuse_unimplemented(settings, family, reads)

    def count(name: str, limit: int, default: int | None = None) -> int:
        return settings.count(f"{family}.{name}", limit, default)

    layers = count("block_count", config.MOST_LAYERS)
    width = count("embedding_length", config.WIDEST_MODEL)
    heads = count("attention.head_count", config.MOST_HEADS)
    head_size = count("attention.key_length", config.WIDEST_HEAD, width // heads)
    for name in ("attention.value_length", "rope.dimension_count"):
        if name not in reads and count(name, config.WIDEST_HEAD, head_size) != head_size:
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
    longest_context = count("context_length", config.LONGEST_CONTEXT)
    expert_width = settings.get(f"{family}.expert_feed_forward_length")
    rope = _rope(contents, head_size, longest_context)
    return DecoderConfig(
        family=family,
        layers=layers,
        width=width,
        mlp_width=count("feed_forward_length", config.WIDEST_MLP, expert_width),
        heads=heads,
        kv_heads=count("attention.head_count_kv", config.MOST_HEADS, heads),
        head_size=head_size,
        vocabulary=rows,
        norm_epsilon=float(str(np.float32(epsilon))),
        rope_frequencies=rope.frequencies,
        rope_gain=rope.gain,
        long_rope=rope.long,
        longest_context=longest_context,
        tied="output.weight" not in tensors,
        biased=frozenset(name.partition(".")[2] for name in biased),
        qk_norm=qk_norm,
        sliding_window=window,
        sliding_layers=frozenset(range(layers) if window else ()),
    )


def experts(contents: Contents, **others: Any) -> Experts:
    """Those of a family that reads the `EXPERT_SETTINGS`."""
    settings, key = contents.settings, contents.key
    count, width = settings.count(key("expert_count"), MOST_EXPERTS), "feed_forward_length"
    width = f"expert_{width}" if settings.get(key(f"expert_{width}")) else width
    is_joined = any(".ffn_gate_up_exps." in name for name in contents.tensors)
    gates = (x.shape for name, (_, x) in contents.tensors.items() if "_inp_shexp." in name)
    return Experts(
        count=count,
        chosen=chosen_count(settings, key("expert_used_count"), count),
        width=settings.count(key(width), config.WIDEST_MLP),
        stored="joined" if is_joined else "stacked",
        shared_gate_rows=(1,) * (len(next(gates, ())) == 2),
        **others,
    )


def expert_modules(block: str = "mlp", router: str = "gate") -> dict[str, str]:
    """To add to `MODULES`, for `Experts` with these names."""
    roles = ("gate", "up", "down")
    return {
        f"{block}.{router}": "ffn_gate_inp",
        f"{block}.expert_bias": "exp_probs_b.bias",
        f"{block}.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"{block}.experts.{x}_proj": f"ffn_{x}_exps.weight" for x in (*roles, "gate_up")},
        **{f"{block}.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in roles},
    }


def _refuse_unimplemented(settings: Settings, family: str, reads: Collection[str]) -> None:
    for key, value in settings.values.items():
        owner, _, name = key.partition(".")
        if owner == family and name not in {*_READ, *_ROPE, *reads} and value != _NEUTRAL.get(name):
            is_experts = name.startswith("expert_")
            what = "makes it a mixture of experts" if is_experts else "may change its mathematics"
            raise settings.wrong(key, f"{what}, which is not implemented for this model")


def _rope(contents: Contents, head_size: int, longest_context: int) -> Rope:
    settings, key = contents.settings, contents.key
    given = (name for name in _ROPE if settings.get(key(name)))
    found: dict[str, Any] = {_ROPE[name]: settings.positive(key(name)) for name in given}
    turned = settings.count(key("rope.dimension_count"), head_size, head_size)
    divisors, short, long = (_divisors(contents, name, turned // 2) for name in ROPE_TENSORS)
    kind = "longrope" if short or long else settings.text(key("rope.scaling.type"), "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        remedy = "use a file made without this scaling"
        raise settings.wrong(key("rope.scaling.type"), "is not implemented", remedy)
    if kind == "none" or (kind == "linear" and "factor" not in found):
        kind = "default"
    # A quarter more, so that the share's rounding cannot cost an element.
    share = 1 if turned == head_size else (turned + 0.25) / head_size
    found |= {"short_factor": short, "long_factor": long, "partial_rotary_factor": share}
    parameters = Settings(found | {"rope_type": kind, "mscale": 1}, settings.source)
    rope = read_rope(parameters, head_size, longest_context)
    # Llama 3's scaling and Gemma 4's are stored ready made.
    frequencies = config.as_float32_tuple(np.divide(rope.frequencies, divisors or 1))
    return attrs.evolve(
        rope, frequencies=frequencies, gain=found.get("attention_factor", rope.gain)
    )


def _divisors(contents: Contents, name: str, count: int) -> list[float] | None:
    if name not in contents.tensors:
        return None
    file, tensor = contents.tensors[name]
    divisors = read_stored(file, name) if tensor.shape == (count,) else None
    if divisors is None or not (np.isfinite(divisors) & (divisors > 0)).all():
        raise InputError(f"{name} in {file} must be {count} positive numbers")
    return [*map(float, divisors)]
