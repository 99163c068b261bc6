"""The short causal convolution as a depthwise one over the image of the rows."""

from __future__ import annotations

import numpy as np

from npuc.dialects import llm
from npuc.dialects.encodings import PerAxis
from npuc.dialects.qnn.elements import CannotLowerError, Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.dialects.qnn.nodes import real_values
from npuc.ir.weights import from_array
from npuc.passes.htp.lowering.rewriter import QnnRewriter, element, name_of
from npuc.targets.lowering import lowering


@lowering("npu", llm.ConvolvingOp)
def lower_convolution(to: QnnRewriter, op: llm.ConvolvingOp) -> list[Tensor]:
    name, (_, history, channels) = to.name, op.state_shape()
    result, (x,) = to.unified(element(op.result), to.rows(op.input))
    rows, dims = x.size // channels, (1, 1, history, channels)
    if isinstance(op, llm.CarriedConvOp):
        past = to.cast(to.reshape(to.whole(op.past), dims), Element.of(x))
        text = to.concat([past, to.reshape(x, (1, 1, rows, channels))], 2, f"{name}.text")
        kept = to.compute("Gather", [text, to.whole(op.kept)], name_of(op.carried), axis=2)
        carried = [to.cast(kept, element(op.carried))]
    else:
        past, carried = to.array("no_history", np.zeros(dims), Element.of(x)), []
    if x.dims[2] < history:
        x = to.reshape(x, (1, 1, rows, channels))
    _, height, width, _ = x.dims
    if height > 1:
        # Each line of the image begins with the end of the line above it.
        ends = to.slice(x, 2, width - history, width, f"{name}.ends")
        past = to.concat(
            [past, to.slice(ends, 1, 0, height - 1, f"{name}.above")], 1, f"{name}.past"
        )
    operands = [to.concat([past, x], 2, f"{name}.text"), _filter(to, to.shaped(op.taps), x.dtype)]
    y = to.tensor(name, x.dims, result)
    to.add("DepthWiseConv2d", operands, y, stride=[1, 1], pad_amount=[[0, 0], [0, 0]])
    return [y, *carried]


def _filter(to: QnnRewriter, taps: Tensor, dtype: DataType) -> Tensor:
    """In 8 bits with a scale for each channel, which every HTP version takes."""
    if taps.data is None:
        raise CannotLowerError("its taps are not a constant")
    real, stored = real_values(taps).T[None, :, None], Element(dtype)
    if dtype.is_quantized:
        peaks = np.abs(real).max(axis=(0, 1, 2))
        scales = np.maximum(peaks, 1e-4 * peaks.max() or 1) / 127
        stored = Element(DataType.QS8, PerAxis(3, from_array(scales.astype(np.float32))))
    return to.array(f"{taps.name}.filter", real, stored)
