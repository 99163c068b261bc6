"""Scales that let the NPU multiply exactly. A gain is its operands' scales over its result's."""

import attrs
import numpy as np

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.interfaces.quantization import Projection
from npuc.dialects.qdq import QuantizedType
from npuc.ir.tensors import element_of
from npuc.ir.weights import from_array
from npuc.passes.quant.constants import set_constant
from npuc.targets.target import npu


def make_gains_exact(op: Projection) -> None:
    """Adjust the scales of the projection's weight."""
    x, weight, result = map(qdq.encoding_of, (op.input, op.weight, op.result))
    element, codes = element_of(op.weight), llm.weight_of(op.weight)
    if not (isinstance(x, PerTensor) and isinstance(result, PerTensor) and codes is not None):
        return
    if isinstance(weight, PerAxis | Blockwise) and weight.scales and weight.axis == 0:
        assert isinstance(element, QuantizedType)
        ratio = x.scale / result.scale
        scales = npu().exact_gains(weight.scales.read().astype(np.float64) * ratio) / ratio
        exact = attrs.evolve(weight, scales=from_array(scales.astype(np.float32)))
        set_constant(op, 1, codes, QuantizedType.of(element.storage_name, exact))
