"""`fuse-add-rmsnorm`: a residual sum and the norm after it become one CPU kernel call."""

from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects import cpu, llm
from npuc.ir.rewriting import Build
from npuc.ir.tensors import shape_of
from npuc.passes.cpu.fusing import CpuFusion, is_plain
from npuc.passes.patterns.rewrite import Match
from npuc.passes.patterns.terms import Ops, Term
from npuc.passes.steps.marks import marks_of


@dataclass(frozen=True)
class FuseAddRmsNormPass(CpuFusion, ModulePass):
    """In CPU functions, joins RMSNorm with the sum that feeds it. It is exact.

    ```mlir
    %sum = llm.add %x, %y : tensor<4x8xf32>
    %normal = llm.rms_norm %sum, %w {epsilon = 1.0e-05} : tensor<4x8xf32>
    // becomes
    %sum, %normal = cpu.add_rms_norm %x, %y, %w {epsilon = 1.0e-05}
        : tensor<4x8xf32>, tensor<4x8xf32>
    ```
    """

    name = "fuse-add-rmsnorm"
    allows_other_users = True

    def pattern(self, op: Ops, x: Any, y: Any, weight: Any) -> Term:
        total = op(llm.AddOp, x, y)
        return op(llm.RmsNormOp, total, weight) | op(llm.RmsNormOp, total)

    def check(self, match: Match) -> str | None:
        is_of_matrices = shape_of(match.x) == shape_of(match.y) and len(shape_of(match.x)) == 2
        if len(match.ops) > 2 or not is_plain(match.ops[1]) or not is_of_matrices:
            return "the sum is not of two matrices of one shape"
        if match.weight is not None and llm.weight_of(match.weight) is None:
            return "its weight is not a constant"
        return None

    def replacement(self, build: Build, match: Match) -> SSAValue:
        norm, add = match.ops
        # It stands where the sum did, since other ops may read that before the norm.
        build = Build(InsertPoint.before(add), norm.location)
        weight = [build.insert(match.weight.owner.clone()).result] if match.weight else []
        fused = cpu.AddRmsNormOp.create(
            operands=[*add.operands, *weight],
            result_types=[*add.result_types, *norm.result_types],
            attributes={"epsilon": norm.attributes["epsilon"], **marks_of(norm)},
        )
        build.insert(fused).sum.name_hint = add.results[0].name_hint
        add.results[0].replace_all_uses_with(fused.sum)
        return fused.normal
