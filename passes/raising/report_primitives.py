"""`report-primitives`: says what the raising passes have left, and what that costs."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.linearity import PassesRotation, PassesScale
from npuc.ir.locations import module_path
from npuc.ir.remarks import remark
from npuc.ir.rewriting import functions
from npuc.ir.tensors import shape_of

_PRIMITIVES = (
    *(llm.SubOp, llm.DivOp, llm.PowOp, llm.MaximumOp, llm.NegOp, llm.SqrtOp, llm.RsqrtOp),
    *(llm.ExpOp, llm.SigmoidOp, llm.TanhOp, llm.ReductionOp, llm.SoftmaxOp, llm.MatMulOp),
    *(llm.SliceOp, llm.TakeOp, llm.ConcatOp, llm.TransposeOp),
)


@dataclass(frozen=True)
class ReportPrimitivesPass(ModulePass):
    """Remarks on each module that still has primitives other than sums and products.

    They compile, but each is an op of its own on the NPU, with its own rounding to 16 bits, and
    few let through the scales and rotations that make a model easier to round. It changes nothing.

    ```mlir
    %zero = llm.weight 0.0 : tensor<f32>
    // remark: 1 op stays primitive (maximum): the NPU writes 16 more values a token, and …
    %y = llm.maximum %x, %zero : tensor<?x16xf32> loc("mlp.act")
    ```
    """

    name = "report-primitives"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            by_module: dict[str | None, list[Operation]] = defaultdict(list)
            for each in function.body.ops:
                if isinstance(each, _PRIMITIVES):
                    by_module[module_path(each)].append(each)
            for ops in by_module.values():
                remark(ops[0], _cost(ops))


def _cost(ops: list[Operation]) -> str:
    kinds = Counter(op.name.partition(".")[2] for op in ops)
    listed = ", ".join(f"{count} {kind}" if count > 1 else kind for kind, count in kinds.items())
    values = sum(math.prod(shape_of(op.results[0])[1:]) for op in ops)
    count = f"{len(ops)} ops stay" if ops[1:] else "1 op stays"
    stops = not all(isinstance(op, PassesScale | PassesRotation) for op in ops)
    return f"{count} primitive ({listed}): the NPU writes {values:,} more values a token" + (
        ", and no scale or rotation passes through" if stops else ""
    )
