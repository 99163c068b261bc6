"""Fold each norm's weight into the projections that follow it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.linearity import EndsInGain
from npuc.dialects.interfaces.quantization import Projection
from npuc.ir.remarks import remark
from npuc.ir.rewriting import Build, erase_unused
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight
from npuc.passes.quant.channels import change, readers_of
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.scope import rewritable_functions


@dataclass(frozen=True)
class FoldNorms(ModulePass):
    """Moves a norm's weight and bias into the projections that read it. Exact in float.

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
                if isinstance(norm, EndsInGain) and len(norm.operands) > 1:
                    _fold(norm)
            erase_unused(function)


def _fold(norm: EndsInGain) -> None:
    constants = [weight for x in norm.operands[1:] if (weight := float_weight(x))]
    if len(constants) < len(norm.operands) - 1:
        remark(norm, "not folded: the norm's weight is not a float constant")
    elif not (readers := readers_of(norm.result)):
        remark(norm, "not folded: the norm is read by more than projections with float weights")
    else:
        for reader in readers:
            for shift in constants[1:]:
                _add_to_bias(reader, shift)
            change(reader, reader.MATRIX, lambda weight: weight * constants[0])
        norm.operands = norm.operands[:1]


def _add_to_bias(op: Projection, shift: Weight) -> None:
    """Have the projection add what it would make of `shift`."""
    matrix = float_weight(op.weight)
    assert matrix is not None
    if op.bias is None:
        name = op.result.name_hint and f"{op.result.name_hint}.bias"
        bias = llm.constant(Build.before(op), matrix @ shift, shape_of(op.weight)[:1], name=name)
        op.operands = [*op.operands, bias]
    else:
        change(op, 2, lambda bias: bias + matrix @ shift)
