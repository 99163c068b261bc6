"""`fuse-swiglu`: the gate and up projections, and their SwiGLU, become one CPU kernel call."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from npuc.dialects import cpu, llm
from npuc.dialects.cpu.products import format_of
from npuc.ir.remarks import remark
from npuc.ir.rewriting import replace
from npuc.ir.tensors import shape_of
from npuc.passes.cpu.fusing import candidates, is_plain
from npuc.passes.cpu.lowering.rewriter import CpuRewriter


@dataclass(frozen=True)
class FuseSwiGluPass(ModulePass):
    """In CPU functions, joins SwiGLU with the two projections that feed it.

    Neither product is then stored, and the threads meet once instead of three times. The result
    has the same bits as that of the separate kernels.

    ```mlir
    %gate = llm.linear %x, %w_gate : tensor<4x16xf32>
    %up = llm.linear %x, %w_up : tensor<4x16xf32>
    %y = llm.swiglu %gate, %up : tensor<4x16xf32>
    // becomes
    %y = cpu.matmul_swiglu %x, %w_gate, %w_up : tensor<4x16xf32>
    ```
    """

    name = "fuse-swiglu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for swiglu in candidates(op, llm.SwiGluOp):
            gate, up = swiglu.gate.owner, swiglu.up.owner
            if not isinstance(gate, llm.LinearOp) or not isinstance(up, llm.LinearOp):
                remark(swiglu, "not fused: its operands do not both come from projections")
            elif obstacle := _obstacle(gate, up):
                remark(swiglu, f"not fused: {obstacle}")
            else:
                calls = CpuRewriter(swiglu)
                x = calls.operand_for(gate.input, gate.weight)
                fused = calls(cpu.MatMulSwiGluOp, x, gate.weight, up.weight)
                replace(swiglu, calls.view(fused, shape_of(swiglu.result)))
                Rewriter.erase_op(gate)
                Rewriter.erase_op(up)


def _obstacle(gate: llm.LinearOp, up: llm.LinearOp) -> str | None:
    if gate.input is not up.input:
        return "the projections have different inputs"
    if gate.bias is not None or up.bias is not None:
        return "a projection has a bias"
    if not all(llm.weight_of(each.weight) and is_plain(each) for each in (gate, up)):
        return "a projection's weight is not a float constant"
    if format_of(gate.weight) != format_of(up.weight):
        return "the weights have different formats"
    if not (gate.result.has_one_use() and up.result.has_one_use()):
        return "a projection's result is needed elsewhere too"
    return None
