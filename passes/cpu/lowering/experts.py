"""A mixture of experts as kernel calls."""

from xdsl.ir import SSAValue

from npuc.dialects import blocks, cpu, llm
from npuc.dialects.cpu.experts import PANEL
from npuc.ir.tensors import shape_of
from npuc.passes.cpu.lowering.rewriter import CpuRewriter
from npuc.passes.steps.marks import marks_of
from npuc.targets.lowering import lowering


@lowering("cpu", llm.TopKOp)
def lower_top_k(to: CpuRewriter, op: llm.TopKOp) -> list[SSAValue]:
    return [*to.build.results(cpu.TopKOp, op.scores, k=op.k, **marks_of(op))]


@lowering("cpu", llm.PickOp, llm.MixOp)
def lower_by_slot(to: CpuRewriter, op: llm.PickOp | llm.MixOp) -> SSAValue:
    return to(cpu.PickOp if isinstance(op, llm.PickOp) else cpu.MixOp, *op.operands)


def _computed_weight(op: llm.IndexedLinearOp) -> str | None:
    return None if llm.weight_of(op.weight) else "the CPU's experts must be constants"


@lowering("cpu", llm.IndexedLinearOp, unless=_computed_weight)
def lower_indexed_linear(to: CpuRewriter, op: llm.IndexedLinearOp) -> SSAValue:
    return indexed_matmul(to, op)


def indexed_matmul(to: CpuRewriter, *ops: llm.IndexedLinearOp) -> SSAValue:
    """The call for one layer, or for SwiGLU of two that have the same input and indices."""
    first, width = ops[0], shape_of(ops[0].result)[-1]
    padded = width + -width % (PANEL // len(ops))

    def in_whole_panels(matrix: SSAValue) -> SSAValue:
        if padded == width or (weight := llm.weight_of(matrix)) is None:
            return matrix
        rows = [at * width + row % width for at in range(first.count) for row in range(padded)]
        shape = (len(rows), shape_of(matrix)[1])
        return llm.constant(to.build, blocks.taken_rows(weight, rows), shape, name=matrix.name_hint)

    operands = (first.input, first.indices, *(in_whole_panels(op.weight) for op in ops))
    return to(cpu.IndexedMatMulOp, *operands, experts=first.count, width=width)
