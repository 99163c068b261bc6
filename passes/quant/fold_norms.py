"""Fold each norm's weight into the projections that follow it."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.linearity import EndsInGain, PassesRotation
from npuc.dialects.interfaces.quantization import Projection
from npuc.dialects.step.ops import HiddenOp, PoolOp
from npuc.ir.remarks import remark
from npuc.ir.rewriting import Build, erase_unused
from npuc.ir.tensors import shape_of
from npuc.ir.weights import concat, from_array
from npuc.passes.quant.channels import add_to_bias, change, multipliers_of, readers_of
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.precision import DEFAULT
from npuc.passes.quant.repairs import mark_as_helper
from npuc.passes.quant.scope import rewritable_functions


@dataclass(frozen=True)
class FoldNorms(ModulePass):
    """Moves a norm's weight and bias into the projections that read it. Exact in float.

    A norm with no weight is cheaper on the NPU, and commutes with a rotation. So where such a
    norm is pooled, as a decoder's last one is in an embedder, or kept for a prediction head, its
    weight becomes a projection.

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
    find = readers_of if constants[1:] else multipliers_of  # experts have no bias to take a shift
    if len(constants) < len(norm.operands) - 1:
        remark(norm, "not folded: the norm's weight is not a float constant")
    elif not (readers := find(_past_joining(norm.result)) or _before_pooling(norm)):
        remark(norm, "not folded: the norm is read by more than projections with float weights")
    else:
        if (copies := shape_of(readers[0].input)[-1] // shape_of(norm.result)[-1]) > 1:
            constants = [concat([each] * copies, 0) for each in constants]
        for reader in readers:
            if constants[1:] and isinstance(reader, Projection):
                add_to_bias(reader, constants[1])
            change(reader, reader.MATRIX, lambda weight: weight * constants[0])
        norm.operands = norm.operands[:1]


def _past_joining(value: SSAValue) -> SSAValue:
    """Its rows several side by side, if that is its only use, as before a tower's projector."""
    op = value.get_user_of_unique_use()
    if isinstance(op, llm.ReshapeOp) and shape_of(op.result)[-1] > shape_of(value)[-1] > 0:
        return value if shape_of(op.result)[-1] % shape_of(value)[-1] else op.result
    return value


def _before_pooling(norm: EndsInGain) -> list[Projection]:
    """A projection that changes nothing yet, if the norm would let a rotation through to it."""
    pool = norm.result.get_user_of_unique_use()
    if not (isinstance(pool, PoolOp | HiddenOp) and isinstance(norm, PassesRotation)):
        return []
    build, width = Build.after(norm), shape_of(norm.result)[-1]
    name = f"{norm.result.name_hint or 'norm'}.gain"
    same = from_array(np.eye(width, dtype=np.float32))
    weight = llm.constant(build, same, (width, width), name=f"{name}.weight")
    pool.operands[0] = build(llm.LinearOp, norm.result, weight, name=name, precision=DEFAULT.name)
    if isinstance(pool, HiddenOp):
        mark_as_helper(pool.input)  # no logit depends on it, so a budget would give it no bits
    return readers_of(norm.result)
