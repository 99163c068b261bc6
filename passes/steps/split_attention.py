"""`split-attention`: two NPU graphs a layer, with attention on the CPU between them."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.structure import Conversion, Normalization
from npuc.dialects.step.variants import PART, TARGET, target_of
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_attribute
from npuc.passes.steps.layer_parts import before_attention
from npuc.passes.steps.marks import place


@dataclass(frozen=True)
class SplitAttentionPass(ModulePass):
    """Places attention on the CPU, with all that lies between it and the Q, K and V projections.

    The other ops get a `part` that makes two NPU graphs of each layer: its first norm with those
    projections, and its output projection with its MLP.

    ```mlir
    %q = llm.linear %normal, %w {part = 0} : tensor<4x8xf32>
    %heads = llm.reshape %q {target = "cpu", why = "…"} : tensor<4x2x4xf32>
    %y = llm.attention %heads, %k, %v {target = "cpu", why = "…"} : tensor<4x2x4xf32>
    ```
    """

    name = "split-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            if target_of(function) == "npu":
                _split(function)


def _split(function: FuncOp) -> None:
    attentions = [op for op in function.body.ops if isinstance(op, llm.AttendingOp)]
    openings: set[Operation] = set()
    for attention in attentions:
        between, projections = before_attention(attention)
        place(attention, "cpu", "attention is to run on the CPU")
        for op in between:
            if TARGET not in op.attributes:
                place(op, "cpu", "it lies between the projections and attention on the CPU")
        if attention is not attentions[0]:
            openings.update(map(_norm_before, projections))
    part = 0
    for op in function.body.ops:
        if op in attentions or (op in openings and part % 2):
            part += 1
        if attentions and isinstance(op, TensorOp) and op.operands and target_of(op) == "npu":
            op.attributes[PART] = to_attribute(part)


def _norm_before(projection: llm.LinearOp) -> Operation:
    """The norm that feeds a projection, or else the projection itself."""
    op = projection.input.owner
    while isinstance(op, Conversion):
        op = op.operands[0].owner
    return op if isinstance(op, Normalization) else projection
