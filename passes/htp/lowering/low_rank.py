"""An adapter's two thin products, whose factors are inputs of the graph."""

from __future__ import annotations

import numpy as np

from npuc.dialects import llm
from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.elements import CannotLowerError, Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.dialects.qnn.semantics.rounding import coarse_gain
from npuc.passes.htp.lowering.rewriter import QnnRewriter, element
from npuc.targets.lowering import lowering


def _product(to: QnnRewriter, x: Tensor, factor: Tensor, name: str, result: Element) -> Tensor:
    if not (x.dtype.is_quantized and factor.dtype is DataType.QU8):
        factor = to.stored_as(factor, x.dtype)
    if x.dtype.is_quantized:
        # A gain that v68 and v69 had to round would shift the result, even with no adapter.
        sums = Element.of(x).affine.scale * Element.of(factor).affine.scale
        scale = sums / float(coarse_gain(np.array(sums / result.affine.scale)))
        result = Element(result.dtype, PerTensor(scale, result.affine.offset))
    return to.compute("MatMul", [x, factor], name, result)


@lowering("npu", llm.LowRankOp)
def lower_low_rank(to: QnnRewriter, op: llm.LowRankOp) -> Tensor:
    operands = (to.rows(op.base), to.rows(op.input), *map(to.shaped, op.operands[4:]))
    result, (base, x, *shift) = to.unified(element(op.result), *operands)
    middle, name, (low, high) = result, to.name, result.range
    if result.dtype.is_quantized:
        if op.middle is None:
            raise CannotLowerError("it is quantized, but has no `middle` type", "run `quantize`")
        limits = np.iinfo(op.middle.storage)
        least, most = op.middle.to_real(np.array([limits.min, limits.max])).tolist()
        middle = result.spanning(least, most, centred=True)
    # It takes one value of the result's range to another.
    changes = result.spanning(low - high, high - low, centred=True)
    thin = _product(to, x, to.shaped(op.down, 4), f"{name}.middle", middle)
    change = _product(to, thin, to.shaped(op.up, 4), f"{name}.change", changes)
    if shift:
        change = to.binary("Add", change, shift[0], f"{name}.shifted", changes)
    return to.binary("Add", base, change, name, result)
