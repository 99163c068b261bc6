"""Looking tokens up in a table of any precision."""

import math

from npuc.dialects import llm
from npuc.dialects.encodings import PerAxis, PerTensor
from npuc.dialects.qnn.elements import Element, working_type
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.rewriter import QnnRewriter, element
from npuc.targets.lowering import lowering

_BYTES = Element(DataType.QS8, PerTensor(1.0))
_SIXTEENS = Element(DataType.QU8, PerTensor(16.0, -128))


def _gather(to: QnnRewriter, table: Tensor, tokens: Tensor, name: str) -> Tensor:
    return to.compute("Gather", [table, tokens], name, axis=0)


def _codes(to: QnnRewriter, table: Tensor, tokens: Tensor, name: str) -> Tensor:
    """The tokens' codes as 16-bit numbers. A table of 4-bit codes is stored two to a byte."""
    assert table.data is not None and isinstance(table.encoding, PerAxis)  # noqa: PT018
    data, (vocabulary, width) = table.data, table.dims
    is_narrow = table.encoding.bits == 4 or table.dtype is DataType.QS4
    is_packed = is_narrow and width % 2 == 0 and data.read().min() >= -7
    if is_packed:
        data = data.slice(1, 0, width // 2) * 16 + data.slice(1, width // 2, width)
    dims = (vocabulary, width // 2 if is_packed else width)
    stored = to.stored(f"{table.name}.codes", data, dims, _BYTES)
    codes = to.stored_as(_gather(to, stored, tokens, f"{name}.codes"), DataType.QU16)
    if not is_packed:
        return codes
    # The second code is at most 7 either way, so rounding to a multiple of 16 leaves the first.
    sixteens = to.cast(to.cast(codes, _SIXTEENS), Element.of(codes))
    first = to.times(sixteens, 1 / 16, f"{name}.first")
    second = to.binary("Subtract", codes, sixteens, f"{name}.second", Element.of(first))
    return to.concat([first, second], 3, f"{name}.unpacked")


@lowering("npu", llm.EmbeddingOp)
def lower_embedding(to: QnnRewriter, op: llm.EmbeddingOp) -> Tensor:
    name, table, result = to.name, to.whole(op.table), element(op.result)
    # Looked up as a taller image, the backend would first copy the whole table.
    row = (1, 1, math.prod(shape_of(op.tokens)))
    tokens = to.reshape(to.cast(to.whole(op.tokens), Element(DataType.I32)), row)
    encoding = table.encoding
    if isinstance(encoding, PerTensor | None):
        label = name if Element.of(table) == result else f"{name}.codes"
        return _gather(to, to.shaped(op.table), tokens, label)
    is_by_row = isinstance(encoding, PerAxis) and encoding.axis == 0
    if not (is_by_row and encoding.scales and table.dtype in (DataType.QS8, DataType.QS4)):
        return _gather(to, to.cast(table, result), tokens, name)
    # Gather takes one scale a tensor, so each token's codes and its scale are looked up apart.
    dtype = working_type(result.dtype, DataType.QU16)
    scales = encoding.scales.read()
    by_token = to.array(f"{table.name}.scales", scales, Element(dtype).spanning(0, scales.max()))
    codes = to.stored_as(_codes(to, table, tokens, name), dtype)
    # Not as a column: where the backend cuts the Multiply into runs of rows, it then gives every
    # run the first one's scales, and reports nothing.
    factors = to.reshape(_gather(to, by_token, tokens, f"{name}.scales"), (*row, 1))
    return to.binary("Multiply", codes, factors, name, result.stored_as(dtype))
