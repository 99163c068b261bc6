"""`fuse-dequantize-add`: a projection's codes become biased floats in one pass over them."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from npuc.dialects import llm, qdq
from npuc.dialects.step.variants import target_of
from npuc.ir.remarks import remark
from npuc.ir.rewriting import Build, replace
from npuc.ir.tensors import element_of, shape_of
from npuc.passes.steps.marks import marks_of


@dataclass(frozen=True)
class FuseDequantizeAddPass(ModulePass):
    """Joins a dequantization with the addition of a float bias, as DequantizeAdd. It is exact.

    On the CPU that is one kernel call. On the NPU it lowers to the stock Dequantize and
    ElementWiseAdd, so no custom op package is needed.

    ```mlir
    %real = qdq.dequantize %codes : tensor<4x8xf32>
    %y = llm.add %real, %bias : tensor<4x8xf32>
    // becomes
    %y = qdq.dequantize_add %codes, %bias : tensor<4x8xf32>
    ```
    """

    name = "fuse-dequantize-add"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for add in [each for each in op.walk() if isinstance(each, llm.AddOp)]:
            for real, bias in (add.operands, add.operands[::-1]):
                if isinstance(source := real.owner, qdq.DequantizeOp):
                    if (obstacle := _obstacle(source, add, bias)) is None:
                        _fuse(source, add, bias)
                        break
                    remark(add, f"not fused: {obstacle}")


def _obstacle(source: qdq.DequantizeOp, add: llm.AddOp, bias: SSAValue) -> str | None:
    shape = shape_of(source.result)
    if not shape or shape_of(bias) != shape[-1:]:
        return "the other operand is not a bias along the last axis"
    if any(element_of(value) != f32 for value in (*add.operands, add.result)):
        return "the sum is not made in f32"
    if not source.result.has_one_use():
        return "the values without the bias are needed too"
    if target_of(source) != target_of(add):
        return "the two ops run on different targets"
    return None


def _fuse(source: qdq.DequantizeOp, add: llm.AddOp, bias: SSAValue) -> None:
    build = Build.before(add)
    replace(add, build(qdq.DequantizeAddOp, source.input, bias, element=f32, **marks_of(add)))
    Rewriter.erase_op(source)
