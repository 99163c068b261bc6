"""`fuse-gelu`: the GELU between two products on the CPU joins the first of them."""

from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import cpu
from npuc.ir.rewriting import Build
from npuc.ir.tensors import element_of
from npuc.passes.patterns.rewrite import Match, Rewrite
from npuc.passes.patterns.terms import Ops, Term


@dataclass(frozen=True)
class FuseGeluPass(Rewrite, ModulePass):
    """After `lower-to-cpu`, joins a product with its GELU and the rounding of that to blocks.

    An MLP's widest tensor is then never stored as floats. The result has the same bits.

    ```mlir
    %up = cpu.matmul %x, %w, %bias : tensor<4x64xf32>
    %active = cpu.activation %up {function = "gelu"} : tensor<4x64xf32>
    %y = cpu.quantize_rows %active : tensor<4x64x!cpu.blocks>
    // becomes
    %y = cpu.matmul_activation %x, %w, %bias {function = "gelu"} : tensor<4x64x!cpu.blocks>
    ```
    """

    name = "fuse-gelu"

    def considers(self, root: Operation) -> bool:
        return isinstance(root, cpu.QuantizeRowsOp)

    def pattern(self, op: Ops, x: Any) -> Term:
        return op(cpu.QuantizeRowsOp, op(cpu.ActivationOp, op(cpu.MatMulOp, x, ...)))

    def check(self, match: Match) -> str | None:
        if _function_of(match) not in cpu.MatMulActivationOp.FUNCTIONS:
            return "the function is not a GELU"
        return None if element_of(match.x) == cpu.BlocksType() else "the matrix is not in blocks"

    def replacement(self, build: Build, match: Match) -> SSAValue:
        (product,) = (op for op in match.ops if isinstance(op, cpu.MatMulOp))
        build.location = product.location
        return build(cpu.MatMulActivationOp, *product.operands, function=_function_of(match))


def _function_of(match: Match) -> str:
    return next(op.function.data for op in match.ops if isinstance(op, cpu.ActivationOp))
