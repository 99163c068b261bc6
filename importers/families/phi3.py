"""Phi-3, 3.5, 4 and 4-mini, which have joined projections, and may turn only part of a head."""

import attrs
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers.blocks import Blocks
from npuc.importers.decoder import DecoderConfig
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import decoder_config, rope_parameters
from npuc.importers.settings import Settings


@attrs.frozen(kw_only=True)
class Phi3Config(DecoderConfig):
    def linear(self, net: Blocks, path: str, x: SSAValue, outputs: int) -> SSAValue:
        """Each part of a joined projection becomes a module of its own, with its own ranges."""
        block, _, name = path.rpartition(".")
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        joined = {
            "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
            "gate_up_proj": {"gate_proj": self.mlp_width, "up_proj": self.mlp_width},
        }
        for whole, parts in joined.items():
            if name in parts:
                sizes = list(parts.values())
                start, shape = sum(sizes[: list(parts).index(name)]), (sum(sizes), self.width)
                rows = range(start, start + outputs)
                weight = net.part(path, f"{block}.{whole}.weight", shape, 0, rows)
                return net.op(path, llm.LinearOp, x, weight)
        return super().linear(net, path, x, outputs)


def _read(settings: Settings) -> Phi3Config:
    rope = rope_parameters(settings)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
        settings = settings.changed(rope_scaling=rope.changed(rope_type="longrope").values)
    return decoder_config(settings, reads=["partial_rotary_factor"]).extended(Phi3Config)


def _read_gguf(contents: gguf.Contents) -> Phi3Config:
    return gguf.decoder_config(contents, reads=["rope.dimension_count"]).extended(Phi3Config)


PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    _read,
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    gguf=InGguf(
        "phi3",
        _read_gguf,
        gguf.MODULES | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    ),
)
