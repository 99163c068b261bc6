"""The ops that have kernels of their own."""

import math

from xdsl.dialects.builtin import f32, i32
from xdsl.ir import SSAValue

from npuc.dialects import cpu, llm, qdq
from npuc.dialects.interfaces.structure import Conversion
from npuc.dialects.step.ops import MaskOp
from npuc.ir.rewriting import Build
from npuc.ir.tensors import element_of, shape_of
from npuc.ir.weights import from_array
from npuc.passes.cpu.lowering.rewriter import CpuRewriter
from npuc.targets.lowering import lowering

_CACHE_AXES = (2, 1)  # the token axes of keys and of values that the attention kernel reads


def _odd_lookup(op: llm.EmbeddingOp) -> str | None:
    is_usual = llm.weight_of(op.table) and element_of(op.tokens) == i32
    return None if is_usual else "the CPU looks up only i32 tokens, in a constant table"


@lowering("cpu", llm.EmbeddingOp, unless=_odd_lookup)
def lower_embedding(to: CpuRewriter, op: llm.EmbeddingOp) -> SSAValue:
    return to(cpu.EmbeddingOp, op.table, to.view(op.tokens, (math.prod(shape_of(op.tokens)),)))


@lowering("cpu", llm.LinearOp)
def lower_linear(to: CpuRewriter, op: llm.LinearOp) -> SSAValue:
    if llm.weight_of(op.weight):
        return to(cpu.MatMulOp, to.operand_for(op.input, op.weight), *op.operands[1:])
    *outer, outputs = shape_of(op.result)
    flat = (math.prod(outer), outputs)
    y = to.product(to.as_matrix(op.input), op.weight, flat, transposed=True)
    return y if op.bias is None else to.elementwise("add", flat, y, op.bias)


@lowering("cpu", llm.LowRankOp)
def lower_low_rank(to: CpuRewriter, op: llm.LowRankOp) -> SSAValue:
    return to(cpu.LowRankOp, *op.operands)


@lowering("cpu", llm.RmsNormOp)
def lower_rms_norm(to: CpuRewriter, op: llm.RmsNormOp) -> SSAValue:
    return to(cpu.RmsNormOp, to.as_rows(op.input), *op.operands[1:], epsilon=op.epsilon)


@lowering("cpu", llm.LayerNormOp)
def lower_layer_norm(to: CpuRewriter, op: llm.LayerNormOp) -> SSAValue:
    return to(cpu.LayerNormOp, to.as_rows(op.input), *op.affine, epsilon=op.epsilon)


@lowering("cpu", llm.GeluOp, llm.TanhOp)
def lower_activation(to: CpuRewriter, op: llm.UnaryOp) -> SSAValue:
    function = "tanh" if not isinstance(op, llm.GeluOp) else "gelu_tanh" if op.uses_tanh else "gelu"
    return to(cpu.ActivationOp, to.as_rows(op.input), function=function)


@lowering("cpu", llm.RopeOp)
def lower_rope(to: CpuRewriter, op: llm.RopeOp) -> SSAValue:
    return to(cpu.RopeOp, *op.operands)


@lowering("cpu", llm.SwiGluOp)
def lower_swiglu(to: CpuRewriter, op: llm.SwiGluOp) -> SSAValue:
    return to(cpu.SwiGluOp, *map(to.as_rows, op.operands))


@lowering("cpu", llm.AttentionOp)
def lower_attention(to: CpuRewriter, op: llm.AttentionOp) -> SSAValue:
    rows = shape_of(op.query)[0]
    keys = to(cpu.CacheEntriesOp, op.key, holds="key")
    values = to(cpu.CacheEntriesOp, op.value, holds="value")
    chain = to.integers([*range(-1, rows - 1)]), to.integers([rows, 0, 0])
    options = {"scale": op.score_scale, "window": op.window, "soft_cap": op.soft_cap}
    operands = (op.query, keys, values, *chain, *distance_bias(to.build, op))
    return to(cpu.AttentionOp, *operands, bidirectional=op.bidirectional, **options)


def distance_bias(build: Build, op: llm.AttentionOp | llm.CachedAttentionOp) -> list[SSAValue]:
    """It as the kernel takes it, with a row for each head, if the op has one."""
    if op.distance_bias is None:
        return []
    shape = (shape_of(op.query)[1], 2 * op.option("reach") + 1)
    table = op.distance_bias.data.read().reshape(shape[::-1]).T
    return [llm.constant(build, from_array(table), shape)]


def _odd_cache(op: llm.CachedAttentionOp) -> str | None:
    if not isinstance(op.mask.owner, MaskOp):
        return "the CPU's attention takes only a step's own mask, before outline"
    if op.token_axes != _CACHE_AXES:
        return "the CPU's attention needs bind-kv-cache{keys=columns values=rows}"
    return None


@lowering("cpu", llm.CachedAttentionOp, unless=_odd_cache)
def leave_cached_attention(to: CpuRewriter, op: llm.CachedAttentionOp) -> None:
    """`bind-cpu-steps` writes it, while the step's cache is still in sight."""


@lowering("cpu", qdq.DequantizeAddOp)
def lower_dequantize_add(to: CpuRewriter, op: qdq.DequantizeAddOp) -> SSAValue:
    return to(cpu.DequantizeAddOp, to.as_matrix(op.input), op.bias)


@lowering("cpu", Conversion)
def lower_conversion(to: CpuRewriter, op: Conversion) -> SSAValue:
    kind = cpu.QuantizeOp if element_of(op.operands[0]) == f32 else cpu.DequantizeOp
    return to(kind, op.operands[0], element=element_of(op.result))
