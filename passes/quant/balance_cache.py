"""Keep keys and values within float16's range."""

import math
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from npuc.dialects.interfaces.quantization import Attends
from npuc.ir.tensors import shape_of
from npuc.passes.quant import channels
from npuc.passes.quant.channels import ScaleRoute
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.repairs import Repair
from npuc.passes.quant.scope import cache_is_fixed

_WIDEST_GAP = 12  # bits; trained weights are within 5 or so of each other


@dataclass(frozen=True)
class BalanceCache(ModulePass):
    """Moves a power of two between the weights that write the KV cache and those that read it.

    It is exact, and needs no calibration. It acts only where one side's weights are thousands of
    times the other's, and the CPU's float16 cache and block scales would overflow or vanish.

    ```mlir
    %wv = llm.weight random(1, [8, 16], 1.0e+05) : tensor<8x16xf32>
    %wo = llm.weight random(2, [16, 8], 1.0e-05) : tensor<16x8xf32>
    // becomes
    %wv = llm.weight mul(random(1, [8, 16], 1.0e+05), [[7.6294e-06], …]) : tensor<8x16xf32>
    %wo = llm.weight mul(random(2, [16, 8], 1.0e-05), [131072.0, …]) : tensor<16x8xf32>
    ```
    """

    name = "balance-cache"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        attentions = [each for each in op.walk() if isinstance(each, Attends)]
        for attention in [] if cache_is_fixed(op) else attentions:
            query, key, value = map(ScaleRoute.to_private, attention.operands[:3])
            if query and key and (bits := _gap(key.first_constant, query.first_constant)):
                _scale(key, -bits)
                _scale(query, bits)
                Repair("balance").record(attention, f"keys scaled by 2^{-bits}")
            readers = channels.readers_of_heads(attention.result, past_gate=True)
            if value and readers and (bits := _gap(value.first_constant, readers[0].weight)):
                _scale(value, -bits)
                for reader in readers:
                    channels.scale_inputs(reader, np.full(shape_of(reader.weight)[1], 2.0**bits))
                Repair("balance").record(attention, f"values scaled by 2^{-bits}")


def _gap(writer: SSAValue, reader: SSAValue) -> int:
    """The bits to move from the first constant to the second, or 0 if they are near enough."""
    weights = filter(None, map(float_weight, (writer, reader)))
    first, second = (float(np.abs(weight.read()).max()) for weight in weights)
    gap = math.log2(first / second) if 0 < first * second < math.inf else 0
    return round(gap / 2) if abs(gap) > _WIDEST_GAP else 0


def _scale(route: ScaleRoute, bits: int) -> None:
    route.scale(np.full(shape_of(route.op.result)[1:], 2.0**bits))
