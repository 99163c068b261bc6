"""Where the HTP departs from rounding to the nearest code, as measured on the vendor's emulator."""

from collections.abc import Callable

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


def sum_scaler(
    htp_version: int | None, activations: DataType, gain: Array, zero_point: int
) -> Callable[[Array, Array | None], Array]:
    """From a product's sums, which it overwrites, and a constant to add, to the result's steps.

    With 16-bit activations the HTP drops the last byte of the sums. Before v73 it also counts the
    result's zero point into the constant, drops that one's last byte, and has a coarse gain.
    """
    drops_a_byte = htp_version is not None and activations.bits == 16
    is_coarse = htp_version is not None and htp_version < _FIRST_WITH_FINE_GAIN
    zero, applied = (zero_point / gain, coarse_gain(gain)) if is_coarse else (gain, gain)

    def shortened(values: Array) -> Array:
        if drops_a_byte:
            values *= 1 / 256
            np.floor(values, values)
            values *= 256
        return values

    def fine(sums: Array, constant: Array | None) -> Array:
        sums = shortened(sums)
        if constant is not None:
            sums += constant
        sums *= applied
        return sums

    def coarse(sums: Array, constant: Array | None) -> Array:
        sums = fine(sums, shortened(np.asarray(zero + (0 if constant is None else constant))))
        sums -= zero_point
        return sums

    return coarse if is_coarse else fine
