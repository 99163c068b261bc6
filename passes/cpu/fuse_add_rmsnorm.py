"""`fuse-add-rmsnorm`: a residual sum and the norm after it become one CPU kernel call."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects import cpu, llm
from npuc.ir.remarks import remark
from npuc.ir.rewriting import Build, replace
from npuc.ir.tensors import shape_of
from npuc.passes.cpu.fusing import candidates, is_plain
from npuc.passes.steps.marks import marks_of


@dataclass(frozen=True)
class FuseAddRmsNormPass(ModulePass):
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

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for norm in candidates(op, llm.RmsNormOp):
            if not isinstance(add := norm.input.owner, llm.AddOp) or not is_plain(add):
                continue
            if shape_of(add.left) != shape_of(add.right) or len(shape_of(add.left)) != 2:
                remark(norm, "not fused: the sum is not of two matrices of one shape")
            elif norm.weight is not None and llm.weight_of(norm.weight) is None:
                remark(norm, "not fused: its weight is not a constant")
            else:
                _fuse(add, norm)


def _fuse(add: llm.AddOp, norm: llm.RmsNormOp) -> None:
    # It stands where the sum did, since other ops may read that before the norm.
    build, weight = Build(InsertPoint.before(add), norm.location), []
    if norm.weight is not None and isinstance(constant := norm.weight.owner, llm.WeightOp):
        weight.append(build.insert(constant.clone()).result)
        if norm.weight.has_one_use():
            replace(constant, weight[0])
    fused = cpu.AddRmsNormOp.create(
        operands=[*add.operands, *weight],
        result_types=[add.result.type, norm.result.type],
        attributes={"epsilon": norm.epsilon, **marks_of(norm)},
    )
    build.insert(fused)
    replace(norm, fused.normal)
    replace(add, fused.sum)
