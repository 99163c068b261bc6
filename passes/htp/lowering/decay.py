"""How fast the delta rule forgets, in 16 bits.

A row's decay is the logarithm of what it keeps, exp(log_rate) × softplus(pace). Decays of 10⁻⁵ add
up over a long text, and decays of 10 are common. No 16-bit scale holds both, so the decay is found
by way of its own logarithm, and then held twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs
import numpy as np

from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import CLAMP, Tensor
from npuc.passes.htp.lowering.rewriter import QnnRewriter

TOTAL = 13.0
"""A decay that leaves less than half a code of anything."""
_LARGEST_PACE = 64.0
_LEAST_LOG = -16.0
_SOFTPLUS = 7
# For x ≤ 0, ln(softplus(x)) is within 0.003 of x − BEND × sigmoid(x − SHIFT), and exact at 0.
_BEND, _SHIFT = 1.3727, 1.0099


def clamped(to: QnnRewriter, x: Tensor, low: float, high: float, name: str) -> Tensor:
    """Codes saturate, so a conversion does it."""
    if x.dtype.is_quantized:
        return to.cast(x, Element(x.dtype).spanning(low, high), name + CLAMP)
    x = to.binary("Maximum", x, to.number("low", low, x.dtype), f"{name}.floor", Element.of(x))
    return to.binary("Minimum", x, to.number("high", high, x.dtype), name, Element.of(x))


def retained(to: QnnRewriter, exponent: Tensor, name: str) -> Tensor:
    return to.compute("ElementWiseExp", [exponent], name, Element(exponent.dtype).spanning(0, 1))


@attrs.frozen
class Decay:
    """Both parts are negative: the decay down to −1 in fine steps, and down to −TOTAL in coarse."""

    fine: Tensor
    coarse: Tensor

    @staticmethod
    def of(to: QnnRewriter, pace: Tensor, log_rates: Tensor, name: str) -> Decay:
        spanning = Element(pace.dtype).spanning
        logs = spanning(2 * _LEAST_LOG, -_LEAST_LOG)
        log = _log_softplus(to, pace, logs, f"{name}.softplus")
        log = to.binary("Add", log, log_rates, f"{name}.log", logs)

        def down_to(limit: float, label: str) -> Tensor:
            exponent = clamped(to, log, _LEAST_LOG, math.log(limit), f"{label}.log")
            size = to.compute("ElementWiseExp", [exponent], f"{label}.size", spanning(0, limit))
            return to.compute("ElementWiseNeg", [size], label, spanning(-limit, 0))

        return Decay(down_to(1, f"{name}.fine"), down_to(TOTAL, f"{name}.coarse"))

    def each(self, change: Callable[[Tensor], Tensor]) -> Decay:
        return Decay(change(self.fine), change(self.coarse))

    def retention(self, to: QnnRewriter, name: str) -> Tensor:
        """exp of it, which has the fine part's precision wherever much is retained."""
        dtype = self.coarse.dtype
        if not dtype.is_quantized:
            return retained(to, self.coarse, name)
        one = to.array("one", np.ones(1), Element(dtype).spanning(0, 1))
        rest = to.binary("Add", self.coarse, one, f"{name}.rest{CLAMP}", Element.of(self.coarse))
        parts = [retained(to, x, f"{x.name}.retained") for x in (self.fine, rest)]
        return to.binary("Multiply", parts[0], parts[1], name, Element.of(one))


def _log_softplus(to: QnnRewriter, x: Tensor, logs: Element, name: str) -> Tensor:
    """The sum of one term for x above zero and one for x below."""
    spanning = Element(x.dtype).spanning
    above = clamped(to, x, 0, _LARGEST_PACE, f"{name}.above")
    soft = to.compute("ElementWiseNeuron", [above], name, operation=_SOFTPLUS)
    upper = to.compute("ElementWiseLog", [soft], f"{name}.upper", spanning(-1, 5))
    below = clamped(to, x, 2 * _LEAST_LOG, 0, f"{name}.below")
    shift = to.number("shift", -_SHIFT, x.dtype)
    shifted = to.binary("Add", below, shift, f"{name}.shifted{CLAMP}", spanning(_LEAST_LOG, 0))
    bend = to.compute("Sigmoid", [shifted], f"{name}.sigmoid", Element(x.dtype).probabilities())
    lower = to.binary(
        "Subtract", below, to.times(bend, _BEND, f"{name}.bend"), f"{name}.lower", logs
    )
    both = to.binary("Add", upper, lower, f"{name}.both", logs)
    at_zero = to.number("at_zero", -math.log(math.log(2)), x.dtype)
    return to.binary("Add", both, at_zero, f"{name}.log", logs)
