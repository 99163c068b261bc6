"""`fuse-dequantize-add`: a projection's codes become biased floats in one pass over them."""

from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import f32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm, qdq
from npuc.dialects.step.variants import target_of
from npuc.ir.rewriting import Build
from npuc.ir.tensors import element_of, shape_of
from npuc.passes.patterns.rewrite import Match, Rewrite
from npuc.passes.patterns.terms import Ops, Term


@dataclass(frozen=True)
class FuseDequantizeAddPass(Rewrite, ModulePass):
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

    def considers(self, root: Operation) -> bool:
        return isinstance(root, llm.AddOp)

    def pattern(self, op: Ops, codes: Any, bias: Any) -> Term:
        return op(llm.AddOp, op(qdq.DequantizeOp, codes), bias)

    def check(self, match: Match) -> str | None:
        if not (shape := shape_of(match.codes)) or shape_of(match.bias) != shape[-1:]:
            return "the other operand is not a bias along the last axis"
        if any(element_of(v) != f32 for v in (match.bias, *(op.results[0] for op in match.ops))):
            return "the sum is not made in f32"
        if len({*map(target_of, match.ops)}) > 1:
            return "the two ops run on different targets"
        return None

    def replacement(self, build: Build, match: Match) -> SSAValue:
        return build(qdq.DequantizeAddOp, match.codes, match.bias, element=f32)
