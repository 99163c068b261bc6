"""Scales that let every HTP version multiply exactly.

A product's sums are scaled by its gain: the operands' scales over the result's. HTP v68 and v69
keep 11 bits of it and apply it to the result's zero point too, which shifts a 16-bit result by up
to 32 codes. Moving a scale by one part in 2,000, so that the gain needs only 11 bits, avoids that.
"""

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.qdq import QuantizedType
from npuc.dialects.qnn.semantics.rounding import coarse_gain
from npuc.ir.tensors import element_of
from npuc.ir.weights import from_array
from npuc.passes.quant.constants import set_constant


def make_gains_exact(op: llm.LinearOp) -> None:
    """Adjust the scales of the projection's weight."""
    x, weight, result = map(qdq.encoding_of, (op.input, op.weight, op.result))
    element, codes = element_of(op.weight), llm.weight_of(op.weight)
    if not (isinstance(x, PerTensor) and isinstance(result, PerTensor) and codes is not None):
        return
    if isinstance(weight, PerAxis | Blockwise) and weight.scales and weight.axis == 0:
        assert isinstance(element, QuantizedType)
        ratio = x.scale / result.scale
        scales = coarse_gain(weight.scales.read().astype(np.float64) * ratio) / ratio
        exact = attrs.evolve(weight, scales=from_array(scales.astype(np.float32)))
        set_constant(op, 1, codes, QuantizedType.of(element.storage_name, exact))


def with_exact_gain(result: QuantizedType, values: SSAValue) -> QuantizedType:
    """Adjust the scale of attention's result. The other operand's, 2⁻¹⁶, adds no bits."""
    value, encoding = qdq.encoding_of(values), result.encoding
    if not (isinstance(value, PerTensor) and isinstance(encoding, PerTensor)):
        return result
    scale = value.scale / float(coarse_gain(np.array(value.scale / encoding.scale)))
    return qdq.per_tensor(result.storage_name, scale, encoding.offset)
