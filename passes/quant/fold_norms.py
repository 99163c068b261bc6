"""Fold each norm's weight into the projections that follow it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.ir.remarks import remark
from npuc.ir.rewriting import erase_unused
from npuc.passes.quant.channels import change, readers_of
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.scope import rewritable_functions


@dataclass(frozen=True)
class FoldNorms(ModulePass):
    """Moves an RMSNorm's weight into the projections that read it. Exact in float.

    A norm with no weight is cheaper on the NPU, and commutes with a rotation.

    ```mlir
    %n = llm.rms_norm %x, %gamma {epsilon = 1.0e-05} : tensor<?x8xf32>
    %y = llm.linear %n, %w : tensor<?x16xf32>
    // becomes, with %folded = %w × %gamma
    %n = llm.rms_norm %x {epsilon = 1.0e-05} : tensor<?x8xf32>
    %y = llm.linear %n, %folded : tensor<?x16xf32>
    ```
    """

    name = "fold-norms"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in rewritable_functions(op):
            for norm in list(function.body.block.ops):
                if isinstance(norm, llm.RmsNormOp) and norm.weight is not None:
                    _fold(norm)
            erase_unused(function)


def _fold(norm: llm.RmsNormOp) -> None:
    gamma, readers = float_weight(norm.weight), readers_of(norm.result)
    if gamma is None:
        remark(norm, "not folded: the norm's weight is not a float constant")
    elif not readers:
        remark(norm, "not folded: the norm is read by more than projections with float weights")
    else:
        for reader in readers:
            change(reader, 1, lambda weight: weight * gamma)
        norm.operands = [norm.input]
