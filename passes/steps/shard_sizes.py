"""How large weights are, and how large a shard may be."""

from __future__ import annotations

import math

import attrs

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import Blockwise, PerAxis
from npuc.dialects.interfaces.quantization import IndexedProjection
from npuc.ir.graphs import users
from npuc.ir.sizes import parse_size
from npuc.ir.tensors import shape_of, size_in_bytes
from npuc.targets.target import npu

GRAPH_LIMIT = 2 << 30
"""Qualcomm's compiler is reported to fail on a graph with more constants than this."""
USUAL_GIGABYTES = 6
"""The memory that an ordinary laptop can give that compiler."""


@attrs.frozen
class Size:
    """Bytes as the phone holds them, and as the vendor's compiler is handed them: a byte a code."""

    packed: int = 0
    handed: int = 0
    chosen: int = 0
    """Those of the handed bytes that are experts'."""

    def __add__(self, other: Size) -> Size:
        handed, chosen = self.handed + other.handed, self.chosen + other.chosen
        return Size(self.packed + other.packed, handed, chosen)

    @property
    def burden(self) -> int:
        return npu().burden(self.handed, self.chosen)

    def share_of(self, limit: Size) -> float:
        return max(self.packed / limit.packed, self.burden / limit.handed)


def shard_limit(max_size: str | None, graphs: int, gigabytes: int = USUAL_GIGABYTES) -> Size:
    """The user's limit, up to the NPU's own, or else what can be compiled in so much memory."""
    if max_size is None:
        most = min(npu().most_weights(gigabytes * 10**9, max(1, graphs)), GRAPH_LIMIT)
        return Size(most, most)
    return Size(min(parse_size(max_size, "the shard size"), GRAPH_LIMIT), GRAPH_LIMIT)


def size_by_type(weight: llm.WeightOp) -> Size:
    encoding, shape = qdq.encoding_of(weight.result), shape_of(weight.result)
    handed = packed = size_in_bytes(weight.result)
    if isinstance(encoding, PerAxis | Blockwise):
        channels = shape[encoding.axis]
        bits, blocks = (
            (4, encoding.blocks) if isinstance(encoding, Blockwise) else (encoding.bits, 0)
        )
        packed = (math.prod(shape) * bits // 8 if bits else handed) + channels * (4 + blocks)
    is_chosen = any(isinstance(user, IndexedProjection) for user in users(weight.result))
    return Size(packed, handed, handed * is_chosen)
