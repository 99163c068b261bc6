"""Ministral 3: Mistral with YaRN, whose queries grow in steps past the trained context."""

from collections.abc import Sequence

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import llm
from npuc.importers.blocks import Blocks
from npuc.importers.config import LONGEST_CONTEXT
from npuc.importers.decoder import ROPE, DecoderConfig
from npuc.importers.families.llama import with_halves_apart
from npuc.importers.family import Family, InGguf
from npuc.importers.gguf import config as gguf
from npuc.importers.hf.config import decoder_config, rope_parameters
from npuc.importers.rope import Rope
from npuc.importers.settings import Settings
from npuc.ir.weights import Weight, from_array

_POSITIONS = 2**17  # as many as the longest KV cache has
_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


@attrs.frozen(kw_only=True)
class Ministral3Config(DecoderConfig):
    """A query is multiplied by 1 + `growth` × ln(1 + position // `trained_context`)."""

    growth: float
    trained_context: int

    def rope_tables(self, net: Blocks, rope: Rope) -> Sequence[SSAValue]:
        """The queries' tables, which have that factor in them, and then the keys'."""
        tables, path = super().rope_tables(net, rope), f"{ROPE}.queries"
        steps = np.arange(_POSITIONS)[:, None] // self.trained_context
        column = from_array((1 + self.growth * np.log1p(steps)).astype(np.float32))
        shape = (_POSITIONS, self.head_size // 2)
        by_position = net.constant(path, Weight("broadcast", (column, shape)), *shape)
        factors = net.op(path, llm.EmbeddingOp, by_position, net.positions)

        def grown(table: SSAValue) -> SSAValue:
            choices = table, net.op(path, llm.MulOp, table, factors)
            return net.op(path, llm.ByLengthOp, *choices, net.positions, limit=self.trained_context)

        return [*map(grown, tables), *tables]

    def positioned(
        self, net: Blocks, path: str, letter: str, layer: int, x: SSAValue, rope: Sequence[SSAValue]
    ) -> SSAValue:
        own = rope[:2] if letter == "q" else rope[2:]
        return super().positioned(net, path, letter, layer, x, own)


def _growing(usual: DecoderConfig, given: Settings, growth: str, trained: str) -> DecoderConfig:
    if not given.get(growth):
        return usual
    context = given.count(trained, LONGEST_CONTEXT, usual.longest_context)
    return usual.extended(Ministral3Config, growth=given.positive(growth), trained_context=context)


def _read(settings: Settings) -> DecoderConfig:
    keys = "llama_4_scaling_beta", "original_max_position_embeddings"
    return _growing(decoder_config(settings), rope_parameters(settings), *keys)


def _read_gguf(contents: gguf.Contents) -> DecoderConfig:
    names = "attention.temperature_scale", "rope.scaling.original_context_length"
    usual = gguf.decoder_config(contents, reads=names)
    return _growing(usual, contents.settings, *map(contents.key, names))


MINISTRAL3 = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    _read,
    defaults={
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _USUAL_ROPE,
    },
    gguf=InGguf("mistral3", _read_gguf, restore=with_halves_apart),
)
