"""`raise-norms`: RMSNorm and LayerNorm that are written out in primitives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.ir.rewriting import Build
from npuc.ir.tensors import shape_of
from npuc.ir.weights import from_array
from npuc.passes.model.fuse_rmsnorm import FuseRmsNorm
from npuc.passes.patterns.rewrite import Match, apply_rewrites
from npuc.passes.patterns.terms import Ops, Term
from npuc.passes.raising.raising import Raising


@dataclass(frozen=True)
class RaiseNormsPass(ModulePass):
    """Turns norms that are written out in primitives into `llm.rms_norm` and `llm.layer_norm`.

    It finds RMSNorm as `fuse-rmsnorm` does, and any multiple of it. The RMSNorm of a row
    less its mean is LayerNorm.

    ```mlir
    %mean = llm.mean %x {axis = 1} : tensor<?x1xf32>
    %centred = llm.sub %x, %mean : tensor<?x8xf32>
    %y = llm.rms_norm %centred, %weight {epsilon = 1.0e-05} : tensor<?x8xf32>
    // becomes
    %y = llm.layer_norm %x, %weight {epsilon = 1.0e-05} : tensor<?x8xf32>
    ```
    """

    name = "raise-norms"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(isinstance(each, llm.ReductionOp) for each in op.walk()):
            apply_rewrites(op, [RaiseRmsNorm(), RaiseScaledNorm(), RaiseLayerNorm()])


class RaiseRmsNorm(Raising, FuseRmsNorm):
    roots = (llm.MulOp, llm.DivOp)


class RaiseScaledNorm(Raising):
    """Such as a row over its length."""

    roots = (llm.MulOp, llm.DivOp)

    def pattern(self, op: Ops, x: Term, epsilon: Any, factor: Any) -> Term:
        return op.number(factor) * x / op.sqrt(op.mean(x**2) + op.number(epsilon))

    def check(self, match: Match) -> str | None:
        is_plain = match.epsilon >= 0 and shape_of(match.x) == shape_of(match.result)
        return None if is_plain else "epsilon is negative, or the result is broadcast"

    def replacement(self, build: Build, match: Match) -> SSAValue:
        factor = llm.constant(build, from_array(np.array(match.factor, np.float32)), ())
        return build(llm.MulOp, build(llm.RmsNormOp, match.x, epsilon=match.epsilon), factor)


class RaiseLayerNorm(Raising):
    roots = (llm.RmsNormOp,)

    def considers(self, root: Operation) -> bool:
        return super().considers(root) and isinstance(root.operands[0].owner, llm.SubOp)

    def pattern(self, op: Ops, x: Any, epsilon: Any) -> Term:
        return op(llm.RmsNormOp, x - op.mean(x), ..., epsilon=epsilon)

    def replacement(self, build: Build, match: Match) -> SSAValue:
        return build(llm.LayerNormOp, match.x, *match.root.operands[1:], epsilon=match.epsilon)
