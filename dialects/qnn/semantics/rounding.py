"""Where the HTP departs from rounding to the nearest code, as measured on the vendor's emulator."""

from __future__ import annotations

import attrs
import numpy as np

from npuc.dialects.qnn.graph import DataType
from npuc.ir.arrays import Array

_GAIN_BITS = 11
_FIRST_WITH_FINE_GAIN = 73

POWER_STEPS = 2**15
"""Softmax rounds each exponential down to a whole number of these parts of the largest."""
ROUNDS_DOWN = -0.5
"""In codes: RmsNorm and Softmax round their 16-bit results down."""
SIGMOID_SHORTFALL = -1.0
"""In codes, on average."""


def coarse_gain(gain: Array) -> Array:
    """The nearest gain that v68 and v69 can apply."""
    fraction, exponent = np.frexp(gain)
    return np.asarray(np.ldexp(np.rint(fraction * 2**_GAIN_BITS), exponent - _GAIN_BITS))


@attrs.frozen
class SumScaler:
    """From a product's sums to the result's steps.

    With 16-bit activations the HTP drops the last byte of the sums. Before v73 it also counts the
    result's zero point into the constant, drops that one's last byte, and has a coarse gain.
    """

    gain: Array
    drops_a_byte: bool
    zero_point: int
    zero: Array | None
    """Where the gain is coarse, the zero point in units of the sums."""

    @staticmethod
    def of(htp_version: int | None, activations: DataType, gain: Array, zero: int) -> SumScaler:
        drops_a_byte = htp_version is not None and activations.bits == 16
        if htp_version is not None and htp_version < _FIRST_WITH_FINE_GAIN:
            return SumScaler(coarse_gain(gain), drops_a_byte, zero, zero / gain)
        return SumScaler(gain, drops_a_byte, zero, None)

    def __call__(self, sums: Array, constant: Array | float) -> Array:
        if self.zero is None:
            return np.asarray((self._shortened(sums) + constant) * self.gain)
        constant = self._shortened(self.zero + constant)
        return np.asarray((self._shortened(sums) + constant) * self.gain - self.zero_point)

    def _shortened(self, values: Array) -> Array:
        return np.floor(values / 256) * 256 if self.drops_a_byte else values
