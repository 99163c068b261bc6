"""Rotate each value head, so that the cache's one scale suits all its channels."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.dialects.interfaces.quantization import Attends
from npuc.ir.remarks import remark
from npuc.ir.tensors import shape_of
from npuc.passes.quant import channels
from npuc.passes.quant.scope import cache_is_fixed

_SEED = 1


@dataclass(frozen=True)
class RotateValues(ModulePass):
    """Multiplies attention's values by a Hadamard matrix, within the weights. Exact in float.

    Attention mixes values across tokens and never across channels, so the rotation goes into the
    value projection, and its transpose into the output projection.

    ```mlir
    %wv = llm.weight random(1, [8, 16]) : tensor<8x16xf32>
    // becomes, for heads of size 4
    %wv = llm.weight rotate(random(1, [8, 16]), 0, 4, 1) : tensor<8x16xf32>
    ```
    """

    name = "rotate-values"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if cache_is_fixed(op):
            return
        for attention in [each for each in op.walk() if isinstance(each, Attends)]:
            writer = channels.sole_writer(attention.operands[2])
            readers = channels.readers_of_heads(attention.result)
            if writer is None:
                remark(attention, "values not rotated: no projection makes only them")
            elif not readers:
                remark(attention, "values not rotated: no projection takes the result")
            else:
                size = shape_of(attention.result)[-1]
                channels.rotate_outputs(writer, size, _SEED)
                for reader in readers:
                    channels.rotate_inputs(reader, size, _SEED)
