"""The ranges that calibration records on ops, and the encodings that cover them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np
from xdsl.ir import Operation, OpResult, SSAValue

from npuc.dialects.qdq import QuantizedType
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.ops import TensorOp
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.tensors import is_integer, is_quantized
from npuc.targets.target import npu

FULL = "range"
NARROW = "range8"
SCORES = "scores_range"
_BINS = 2048
_MOST_WIDENED = 16


@attrs.frozen
class Range:
    """It always holds zero."""

    low: float = 0.0
    high: float = 0.0

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def including(self, values: Array) -> Range:
        # NumPy's minimum, unlike Python's, keeps a NaN.
        low, high = values.min(initial=self.low), values.max(initial=self.high)
        return Range(float(low), float(high))

    def widened(self, factor: float) -> Range:
        return Range(self.low * factor, self.high * factor)

    def element(self, bits: int, centred: bool = False) -> QuantizedType:
        """The NPU's type that covers it. `centred` puts zero at the middle code."""
        return npu().activation_type(self.low, self.high, bits, centred)

    def record(self, op: Operation, key: str) -> None:
        ends = (self.low + 0.0, self.high + 0.0)  # a zero's sign would depend on the CPU
        op.attributes[key] = to_attribute([float(f"{end:.6g}") for end in ends])

    @staticmethod
    def taken_from(op: Operation, key: str) -> Range | None:
        """The range that `record` left, which is removed."""
        found = Range.of(op, key)
        op.attributes.pop(key, None)
        return found

    @staticmethod
    def of(op: Operation, key: str) -> Range | None:
        match to_python(op.attributes.get(key)):
            case None:
                return None
            case [int() | float() as low, int() | float() as high] if -1e38 < low <= high < 1e38:
                return Range(min(low, 0.0), max(high, 0.0))
        message = f"the {key} of {op.name} must be two finite numbers, the lower one first"
        raise InputError(Diagnostic(message, place=source_of(op)))


def share(ops: Sequence[Operation]) -> None:
    """Widen each op's range to hold them all, unless that would cost one more than 4 bits."""
    found = [seen for op in ops if (seen := Range.of(op, FULL))]
    peaks = [seen.peak for seen in found]
    if len(found) == len(ops) and max(peaks) <= _MOST_WIDENED * min(peaks):
        for op in ops:
            Range(min(r.low for r in found), max(r.high for r in found)).record(op, FULL)


def inner_key(name: str) -> str:
    """The attribute that holds the range of a tensor within an op."""
    return f"{name}_{FULL}"


def result_key(result: OpResult, key: str = FULL) -> str:
    """The attribute that holds a result's range: `range`, and then `range.1` and so on.

    The tables that the host makes together share one.
    """
    return f"{key}.{result.index}" if result.index and isinstance(result.op, TensorOp) else key


def is_float(value: SSAValue) -> bool:
    return not is_quantized(value) and not is_integer(value)


def argument_key(index: int) -> str:
    """The function's attribute that holds an argument's range."""
    return f"{FULL}.{index}"


def least_error_range(arrays: Sequence[Array], whole: Range, clip_cost: float) -> Range:
    """The part of `whole` whose 8-bit codes give the least squared error.

    A clipped value's error counts `clip_cost` times: large values tend to be the ones that matter.
    """
    if whole.peak == 0:
        return whole
    counts = sum(np.histogram(x, _BINS, (whole.low, whole.high))[0] for x in arrays)
    centres = whole.low + (np.arange(_BINS) + 0.5) * (whole.high - whole.low) / _BINS
    shares = np.geomspace(1, 1 / 16, 48)
    lows, highs = whole.low * shares[:, None], whole.high * shares[:, None]
    below = np.square(np.maximum(lows - centres, 0)) @ counts
    above = np.square(np.maximum(centres - highs, 0)) @ counts
    rounding = np.sum(counts) * ((highs.T - lows) / 255) ** 2 / 12
    errors = rounding + clip_cost * (below[:, None] + above[None, :])
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return Range(lows[low].item(), highs[high].item())
