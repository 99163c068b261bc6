"""Scales that let the NPU multiply exactly. A gain is its operands' scales over its result's."""

import attrs
import numpy as np

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.interfaces.quantization import Multiplies
from npuc.dialects.qdq import QuantizedType
from npuc.ir.tensors import element_of
from npuc.ir.weights import from_array
from npuc.passes.quant.constants import set_constant
from npuc.targets.target import npu


def make_gains_exact(op: Multiplies) -> None:
    """Adjust the scales of the projection's weight.

    A channel whose gain is too small gets a coarser scale, and loses far less than a code by it.
    """
    x, weight, result = map(qdq.encoding_of, (op.input, op.weight, op.result))
    element, codes = element_of(op.weight), llm.weight_of(op.weight)
    if not (isinstance(x, PerTensor) and isinstance(result, PerTensor) and codes is not None):
        return
    if isinstance(weight, PerAxis | Blockwise) and weight.scales and weight.axis == 0:
        assert isinstance(element, QuantizedType)
        ratio = x.scale / result.scale
        gains = weight.scales.read().astype(np.float64) * ratio
        if (shares := np.minimum(gains / npu().least_gain, 1)).min() < 1:
            assert isinstance(op.weight.owner, llm.WeightOp)
            stored = op.weight.owner.stored()
            codes = from_array(np.rint(stored * shares.reshape(-1, 1)).astype(stored.dtype))
        scales = npu().exact_gains(np.maximum(gains, npu().least_gain)) / ratio
        exact = attrs.evolve(weight, scales=from_array(scales.astype(np.float32)))
        set_constant(op, 1, codes, QuantizedType.of(element.storage_name, exact))
