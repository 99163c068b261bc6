"""Qualcomm's HTP as a target: the encodings that it wants, and the ops that it refuses."""

import math
from collections.abc import Hashable

from xdsl.ir import Operation

from npuc.dialects.qdq import QuantizedType, per_tensor
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType
from npuc.ir.diagnostics import Diagnostic
from npuc.targets.htp.socs import find_soc
from npuc.targets.target import Accelerator


class Htp(Accelerator):
    name = "npu"
    bytes_a_nanosecond = 40

    def __init__(self, soc: str | None) -> None:
        self.soc = find_soc(soc) if soc else None
        self._refusals: dict[Hashable, Diagnostic | None] = {}

    def __str__(self) -> str:
        return str(self.soc or "the NPU")

    def refusal(self, op: Operation) -> Diagnostic | None:
        """Even after repair. With no SoC, only a missing lowering is a refusal."""
        from npuc.passes.htp.refusals import likeness, refusal  # the rules are slow to load

        if (key := likeness(op)) not in self._refusals:
            self._refusals[key] = refusal(op, self.soc)
        return self._refusals[key]

    def activation_type(
        self, low: float, high: float, bits: int, centred: bool = False
    ) -> QuantizedType:
        peak = max(-low, high)
        if centred or peak < 1e-30:
            peak = peak if peak >= 1e-30 else 0
            return _type_of(_unsigned(bits).spanning(-peak, peak, centred=True))
        # The HTP's products work a byte at a time, so a 16-bit offset is kept to a whole high byte.
        # That many codes are spare, so that rounding the offset cuts off neither end.
        unit, top = 2 ** (bits - 8), 2**bits - 1
        scale = (high - low) / (top - (unit if low < 0 else 0))
        return per_tensor(f"u{bits}", scale, math.floor(low / scale / unit) * unit)

    def probability_type(self, bits: int) -> QuantizedType:
        return _type_of(_unsigned(bits).probabilities())


def _unsigned(bits: int) -> Element:
    return Element(DataType[f"QU{bits}"])


def _type_of(element: Element) -> QuantizedType:
    return QuantizedType.of(f"u{element.dtype.bits}", element.affine)
