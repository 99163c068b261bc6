"""Element types of QNN tensors, and the encodings that lowering and repair derive from them."""

from __future__ import annotations

import attrs
import numpy as np

from npuc.dialects.encodings import Encoding, PerTensor, dequantize, quantize
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.arrays import Array


class CannotLowerError(Exception):
    """Says why an op has no lowering, and then perhaps what to do about it."""


@attrs.frozen
class Element:
    """What a tensor holds. Asked for another range, a float or an integer stays as it is."""

    dtype: DataType
    encoding: Encoding | None = None

    @staticmethod
    def of(tensor: Tensor) -> Element:
        return Element(tensor.dtype, tensor.encoding)

    @property
    def affine(self) -> PerTensor:
        if not isinstance(self.encoding, PerTensor):
            raise CannotLowerError(
                "only a constant can have a scale for each channel",
                "give activations one scale and offset",
            )
        return self.encoding

    @property
    def codes(self) -> tuple[int, int]:
        """The lowest code and the highest."""
        count = 1 << self.dtype.bits
        lowest = -count // 2 if self.dtype.numpy.kind == "i" else 0
        return lowest, lowest + count - 1

    @property
    def range(self) -> tuple[float, float]:
        if not self.dtype.is_quantized:
            return -np.inf, np.inf
        low, high = (self.affine.scale * (code + self.affine.offset) for code in self.codes)
        return low, high

    @property
    def is_symmetric(self) -> bool:
        """Whether the negatives of its values are among its values, but for the lowest."""
        return self.encoding is None or sum(self.codes) + 2 * self.affine.offset == -1

    def spanning(self, low: float, high: float, centred: bool = False) -> Element:
        """The finest encoding that holds this range, and zero exactly.

        With `centred`, zero is the middle code. Signed codes are always centred.
        """
        if not self.dtype.is_quantized:
            return self
        low, high, (first, last) = min(low, 0.0), max(high, 0.0), self.codes
        half = 1 << self.dtype.bits - 1
        if centred or first < 0 or low == high:
            scale = max(-low / half, high / (half - 1)) or 1 / half
            return Element(self.dtype, PerTensor(scale, -half - first))
        scale = (high - low) / last
        return Element(self.dtype, PerTensor(scale, round(low / scale)))

    def symmetric(self) -> Element:
        """An encoding that holds these values with either sign."""
        if self.is_symmetric:
            return self
        peak = max(map(abs, self.range))
        return self.spanning(-peak, peak, centred=True)

    def covering(self, other: Element) -> Element:
        if self == other:
            return self
        return self.spanning(min(self.range[0], other.range[0]), max(self.range[1], other.range[1]))

    def probabilities(self) -> Element:
        """The encoding that the backend's Sigmoid and Softmax produce."""
        if not self.dtype.is_quantized:
            return self
        return Element(self.dtype, PerTensor(2.0**-self.dtype.bits, -self.codes[0]))

    def scaled(self, factor: float) -> Element:
        """The encoding under which the same codes stand for `factor` times as much."""
        if not self.dtype.is_quantized:
            return self
        return Element(self.dtype, PerTensor(self.affine.scale * factor, self.affine.offset))

    def stored_as(self, dtype: DataType) -> Element:
        """The same range in another type. Widened codes keep their values exactly."""
        if dtype == self.dtype:
            return self
        if not dtype.is_quantized:
            return Element(dtype)
        gain = 2.0 ** (dtype.bits - self.dtype.bits)
        lowest = round((self.codes[0] + self.affine.offset) * gain)
        return Element(dtype, PerTensor(self.affine.scale / gain, lowest - Element(dtype).codes[0]))

    def encode(self, real: Array) -> Array:
        if self.encoding is None:
            return np.asarray(real, self.dtype.numpy)
        return quantize(real, self.encoding, self.dtype.numpy)

    def decode(self, codes: Array) -> Array:
        return codes if self.encoding is None else dequantize(codes, self.encoding)


BOOLEAN = Element(DataType.BOOL)


def working_type(*dtypes: DataType) -> DataType:
    """The one type in which to compute an op whose operands and result have these."""
    if len(set(dtypes)) == 1 and dtypes[0] not in (DataType.QS8, DataType.QS16):
        return dtypes[0]
    if all(dtype.is_quantized for dtype in dtypes):
        return DataType.QU16
    halves = all(dtype is DataType.F16 or dtype.is_quantized for dtype in dtypes)
    return DataType.F16 if halves else DataType.F32
