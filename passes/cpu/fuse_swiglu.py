"""`fuse-swiglu`: the gate and up projections, and their SwiGLU, become one CPU kernel call."""

from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import cpu, llm
from npuc.dialects.cpu.products import format_of
from npuc.ir.rewriting import Build
from npuc.ir.tensors import shape_of
from npuc.passes.cpu.fusing import CpuFusion, is_plain
from npuc.passes.cpu.lowering.experts import indexed_matmul
from npuc.passes.cpu.lowering.rewriter import CpuRewriter
from npuc.passes.patterns.rewrite import Match
from npuc.passes.patterns.terms import Ops, Term


@dataclass(frozen=True)
class FuseSwiGluPass(CpuFusion, ModulePass):
    """In CPU functions, joins SwiGLU with the two projections that feed it.

    Neither product is then stored, and the threads meet once instead of three times. The result
    has the same bits as that of the separate kernels. Experts' indexed projections are joined too.

    ```mlir
    %gate = llm.linear %x, %w_gate : tensor<4x16xf32>
    %up = llm.linear %x, %w_up : tensor<4x16xf32>
    %y = llm.swiglu %gate, %up : tensor<4x16xf32>
    // becomes
    %y = cpu.matmul_swiglu %x, %w_gate, %w_up : tensor<4x16xf32>
    ```
    """

    name = "fuse-swiglu"

    def pattern(self, op: Ops, x: Any, gate: Any, up: Any) -> Term:
        plain, indexed = (
            op(llm.SwiGluOp, op(kind, x, gate, ...), op(kind, x, up, ...))
            for kind in (llm.LinearOp, llm.IndexedLinearOp)
        )
        return plain | indexed

    def check(self, match: Match) -> str | None:
        if any(isinstance(op, llm.LinearOp) and op.bias is not None for op in match.ops):
            return "a projection has a bias"
        if not all(map(is_plain, match.ops)) or not all(map(llm.weight_of, (match.gate, match.up))):
            return "a projection's weight is not a float constant"
        if len({(op.indices, op.count) for op in _indexed(match)}) > 1:
            return "the projections choose different experts"
        if format_of(match.gate) != format_of(match.up):
            return "the weights have different formats"
        return None

    def replacement(self, build: Build, match: Match) -> SSAValue:
        calls = CpuRewriter(match.root)
        if layers := _indexed(match):
            return indexed_matmul(calls, *layers)
        x = calls.operand_for(match.x, match.gate)
        fused = calls(cpu.MatMulSwiGluOp, x, match.gate, match.up)
        return calls.view(fused, shape_of(match.result))


def _indexed(match: Match) -> list[llm.IndexedLinearOp]:
    return [x.owner for x in match.root.operands if isinstance(x.owner, llm.IndexedLinearOp)]
