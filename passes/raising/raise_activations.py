"""`raise-activations`: gated MLPs, GELU and soft caps that are written out in primitives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.ir.rewriting import Build
from npuc.ir.tensors import shape_of
from npuc.passes.patterns.rewrite import Match, apply_rewrites
from npuc.passes.patterns.terms import Ops, Term
from npuc.passes.raising.raising import Raising


@dataclass(frozen=True)
class RaiseActivationsPass(ModulePass):
    """Turns primitives into `llm.swiglu`, `llm.gelu` in its tanh form, and `llm.soft_cap`.

    Factors and terms may come in any order. Results change only by the rounding that is removed.

    ```mlir
    %opening = llm.sigmoid %gate : tensor<?x16xf32>
    %silu = llm.mul %gate, %opening : tensor<?x16xf32>
    %y = llm.mul %silu, %up : tensor<?x16xf32>
    // becomes
    %y = llm.swiglu %gate, %up : tensor<?x16xf32>
    ```
    """

    name = "raise-activations"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(isinstance(each, llm.SigmoidOp | llm.TanhOp) for each in op.walk()):
            apply_rewrites(op, [RaiseSwiGlu(), RaiseGelu(), RaiseSoftCap()])


class RaiseSwiGlu(Raising):
    roots = (llm.MulOp,)

    def pattern(self, op: Ops, gate: Term, up: Term) -> Term:
        return op.sigmoid(gate) * gate * up

    def check(self, match: Match) -> str | None:
        return None if shape_of(match.gate) == shape_of(match.up) else "the gate is broadcast"

    def replacement(self, build: Build, match: Match) -> SSAValue:
        return build(llm.SwiGluOp, match.gate, match.up)


class RaiseGelu(Raising):
    roots = (llm.MulOp, llm.DivOp)

    def pattern(self, op: Ops, x: Term) -> Term:
        def gelu(cubic: Term) -> Term:
            return x / 2 * (1 + op.tanh(math.sqrt(2 / math.pi) * cubic))

        return gelu(x + 0.044715 * x**3) | gelu(x * (1 + 0.044715 * x**2))

    def replacement(self, build: Build, match: Match) -> SSAValue:
        return build(llm.GeluOp, match.x, approximate="tanh")


class RaiseSoftCap(Raising):
    roots = (llm.MulOp, llm.DivOp)

    def pattern(self, op: Ops, x: Term, inverse: Any, limit: Any) -> Term:
        return op.number(limit) * op.tanh(x * op.number(inverse))

    def check(self, match: Match) -> str | None:
        is_cap = match.limit > 0 and math.isclose(match.limit * match.inverse, 1, rel_tol=1e-6)
        return None if is_cap else "it does not multiply by what it divided by"

    def replacement(self, build: Build, match: Match) -> SSAValue:
        return build(llm.SoftCapOp, match.x, limit=match.limit)
