"""Calls of the CPU's kernels. Each op but `cpu.view` is one call in a bundle's table.

Operands and results are float32 unless an op says otherwise. `plan-buffers` gives each result its
place in the function's arena, `at`. `skip-spare-rows` marks with `live` the ops that compute only
the rows that a step uses.
"""

from xdsl.ir import Dialect

from npuc.dialects.cpu.attention import AttentionOp, CacheEntriesOp, CrossAttentionOp, WantedRowsOp
from npuc.dialects.cpu.base import KernelOp, RowOp, ViewOp
from npuc.dialects.cpu.experts import IndexedMatMulOp, MixOp, PickOp, TopKOp
from npuc.dialects.cpu.products import (
    BlocksType,
    EmbeddingOp,
    LowRankOp,
    MatMulActivationOp,
    MatMulOp,
    MatMulSwiGluOp,
    QuantizeRowsOp,
)
from npuc.dialects.cpu.recurrence import ConvOp, DeltaRuleOp
from npuc.dialects.cpu.rows import (
    ActivationOp,
    AddOp,
    AddRmsNormOp,
    DequantizeAddOp,
    DequantizeOp,
    LayerNormOp,
    MulOp,
    QuantizeOp,
    RmsNormOp,
    RopeOp,
    SwiGluOp,
)
from npuc.dialects.cpu.strided import ConcatOp, StridedOp

__all__ = [
    "DIALECT",
    "ActivationOp",
    "AddOp",
    "AddRmsNormOp",
    "AttentionOp",
    "BlocksType",
    "CacheEntriesOp",
    "ConcatOp",
    "ConvOp",
    "CrossAttentionOp",
    "DeltaRuleOp",
    "DequantizeAddOp",
    "DequantizeOp",
    "EmbeddingOp",
    "IndexedMatMulOp",
    "KernelOp",
    "LayerNormOp",
    "LowRankOp",
    "MatMulActivationOp",
    "MatMulOp",
    "MatMulSwiGluOp",
    "MixOp",
    "MulOp",
    "PickOp",
    "QuantizeOp",
    "QuantizeRowsOp",
    "RmsNormOp",
    "RopeOp",
    "RowOp",
    "StridedOp",
    "SwiGluOp",
    "TopKOp",
    "ViewOp",
    "WantedRowsOp",
]

DIALECT = Dialect(
    "cpu",
    [
        ViewOp,
        EmbeddingOp,
        QuantizeRowsOp,
        MatMulOp,
        MatMulActivationOp,
        MatMulSwiGluOp,
        LowRankOp,
        TopKOp,
        PickOp,
        IndexedMatMulOp,
        MixOp,
        RmsNormOp,
        LayerNormOp,
        ActivationOp,
        AddOp,
        MulOp,
        AddRmsNormOp,
        RopeOp,
        SwiGluOp,
        QuantizeOp,
        DequantizeOp,
        DequantizeAddOp,
        CacheEntriesOp,
        AttentionOp,
        CrossAttentionOp,
        ConvOp,
        DeltaRuleOp,
        WantedRowsOp,
        StridedOp,
        ConcatOp,
    ],
    [BlocksType],
)
