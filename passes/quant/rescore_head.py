"""Let a 4-bit LM head choose the likely tokens, and score those again precisely."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import Projection
from npuc.dialects.interfaces.structure import RowWise
from npuc.dialects.model.entries import generates
from npuc.ir.remarks import remark
from npuc.ir.rewriting import Build, returned, set_name
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import element_of, shape_of
from npuc.ir.weights import from_array
from npuc.passes.quant.constants import finite_values, float_weight
from npuc.passes.quant.ranges import Range
from npuc.passes.quant.scope import npu_functions

_LANES, _WEIGHT = "rescore.lanes", "rescore.weight"
_FARTHEST_KEPT = 32  # of the errors' root mean square; a usual one then still has 22 dB


@dataclass(frozen=True)
class RescoreHead(ModulePass):
    """Notes the LM head's float weight, so that `quantize` follows a 4-bit head with `llm.rescore`.

    The head then streams at 4 bits, and the best token of each lane gets its exact logit from a
    table of the rounding errors. That table takes a byte for each of the head's weights. It uses
    the most lanes, from `lanes` down to half as many, that divide the vocabulary. Run it after the
    rotations.

    ```mlir
    %y = llm.linear %x, %w : tensor<?x128xf32>
    // becomes
    %y = llm.linear %x, %w {rescore.lanes = 64, rescore.weight = …} : tensor<?x128xf32>
    ```
    """

    name = "rescore-head"
    lanes: int = 64

    def __post_init__(self) -> None:
        if not 1 <= self.lanes <= 1024:
            raise ValueError("lanes must be from 1 to 1024")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for head in filter(None, map(_head_of, filter(generates, npu_functions(op)))):
            tokens, weight = shape_of(head.weight)[0], float_weight(head.weight)
            counts = range(self.lanes, (self.lanes - 1) // 2, -1)
            lanes = next((count for count in counts if tokens % count == 0), None)
            if weight is None or lanes is None:
                reason = f"no count of lanes divides {tokens}" if weight else "it is not in floats"
                remark(head, f"not scored again: {reason}")
            else:
                head.attributes |= {_LANES: to_attribute(lanes), _WEIGHT: llm.WeightAttr(weight)}


def _head_of(function: FuncOp) -> Projection | None:
    op = returned(function).operands[0].owner
    while isinstance(op, RowWise) and not isinstance(op, Projection):
        op = op.operands[0].owner
    return op if isinstance(op, Projection) and len(shape_of(op.result)) == 2 else None


def is_rescored(op: Operation) -> bool:
    return _LANES in op.attributes


def add_rescoring(head: Projection, weight_bits: int) -> None:
    """Act on what the pass noted, now that the head has its codes and its types."""
    lanes, exact = head.attributes.pop(_LANES), head.attributes.pop(_WEIGHT, None)
    rounded = head.weight.owner
    if not (
        weight_bits < 8 and isinstance(exact, llm.WeightAttr) and isinstance(rounded, llm.WeightOp)
    ):
        return
    errors = exact.data.read() - finite_values(rounded)
    spread = float(np.sqrt(np.einsum("ij,ij->", errors, errors, dtype=np.float64) / errors.size))
    reach = min(float(max(errors.max(), -errors.min())), _FARTHEST_KEPT * spread)
    codes, name = Range(-reach, reach).element(8, True), head.result.name_hint
    build = Build.after(head)
    table = llm.constant(
        build, from_array(codes.from_real(errors)), errors.shape, codes, name and f"{name}.errors"
    )
    set_name(head.result, name and f"{name}.coarse")
    operands = head.result, head.input, table
    logits = build(
        llm.RescoreOp, *operands, element=element_of(head.result), name=name, lanes=lanes
    )
    head.result.replace_uses_with_if(logits, lambda use: use.operation is not logits.owner)
