"""`split-bias`: the Q, K and V biases leave their projections, to be added on the CPU."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.step.variants import target_of
from npuc.ir.remarks import remark
from npuc.ir.rewriting import Build, set_name
from npuc.ir.tensors import is_quantized
from npuc.passes.steps.layer_parts import before_attention
from npuc.passes.steps.marks import place


@dataclass(frozen=True)
class SplitBiasPass(ModulePass):
    """Makes the bias of each projection that feeds attention an op of its own, on the CPU.

    Run it before calibration. Qwen's key biases dwarf the products that they join, so the NPU's
    output gets a much finer scale without them. It is exact in float.

    ```mlir
    %q = llm.linear %x, %w, %bias : tensor<?x8xf32>
    // becomes
    %q.unbiased = llm.linear %x, %w : tensor<?x8xf32>
    %q = llm.add %q.unbiased, %bias {target = "cpu", why = "…"} : tensor<?x8xf32>
    ```
    """

    name = "split-bias"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for attention in [each for each in op.walk() if isinstance(each, llm.AttendingOp)]:
            for projection in before_attention(attention)[1]:
                if target_of(projection) == "npu" and projection.bias is not None:
                    _split(projection, projection.bias)


def _split(projection: llm.LinearOp, bias: SSAValue) -> None:
    if is_quantized(projection.result):
        remark(projection, "the bias stays: the output's scale was chosen with it")
        return
    product = projection.result
    total = Build.after(projection).insert(llm.AddOp.make(product, bias))
    place(total, "cpu", "a bias is added in float where its projection leaves the NPU")
    product.replace_uses_with_if(total.result, lambda use: use.operation is not total)
    projection.operands = projection.operands[:2]
    total.result.name_hint = product.name_hint
    set_name(product, product.name_hint and f"{product.name_hint}.unbiased")
