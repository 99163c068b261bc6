"""Qualcomm's HTP as a target: the encodings that it wants, and the ops that it refuses."""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from xdsl.ir import Attribute, Operation

from npuc.dialects import llm
from npuc.dialects.encodings import PerTensor
from npuc.dialects.interfaces.quantization import OperandRole
from npuc.dialects.qdq import QuantizedType, per_tensor
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType
from npuc.dialects.qnn.semantics.rounding import coarse_gain
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic
from npuc.targets.htp.memory import burden, most_weights
from npuc.targets.socs import find_soc
from npuc.targets.target import Accelerator


class Htp(Accelerator):
    name = "npu"
    # A product needs it of its second operand, and a norm is quicker for it.
    centred_roles = frozenset({OperandRole.FACTOR, OperandRole.CACHED, OperandRole.SIGNED})
    largest_bias_code = 2**30
    least_gain = 2.0**-22  # below about 2⁻²⁴, the backend gives arbitrary codes and reports nothing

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

    def burden(self, weight_bytes: int, chosen: int) -> int:
        return burden(weight_bytes, chosen)

    def most_weights(self, memory: int, graphs: int) -> int:
        return most_weights(memory, graphs)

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

    def exact_gains(self, gains: Array) -> Array:
        """A gain is the operands' scales over the result's. HTP v68 and v69 keep 11 bits of it.

        They apply it to the result's zero point too, which shifts a 16-bit result by up to 32
        codes. Moving a scale by one part in 2,000 avoids that, and suits every later version.
        """
        return coarse_gain(gains)

    def weighted_sum_type(self, usual: Attribute, values: Attribute) -> Attribute:
        """The probabilities' scale is a power of two, and adds no bits to the gain."""
        if not (isinstance(usual, QuantizedType) and isinstance(values, QuantizedType)):
            return usual
        result, value = usual.encoding, values.encoding
        if not (isinstance(result, PerTensor) and isinstance(value, PerTensor)):
            return usual
        scale = value.scale / float(self.exact_gains(np.array(value.scale / result.scale)))
        return per_tensor(usual.storage_name, scale, result.offset)

    def quicker_if_alike(self, op: Operation) -> Iterable[Sequence[Operation]]:
        """One convolution can then make attention's queries and keys together."""
        makers = [x.owner for x in op.operands[:2]] if isinstance(op, llm.AttentionOp) else []
        makers = [each.left.owner if isinstance(each, llm.SubOp) else each for each in makers]
        if len(ropes := [each for each in makers if isinstance(each, llm.RopeOp)]) == 2:
            yield ropes
            splits = [rope.input.owner for rope in ropes]
            sources = [split.input.owner for split in splits if isinstance(split, llm.ReshapeOp)]
            if len(linears := [each for each in sources if isinstance(each, llm.LinearOp)]) == 2:
                yield linears


def _unsigned(bits: int) -> Element:
    return Element(DataType[f"QU{bits}"])


def _type_of(element: Element) -> QuantizedType:
    return QuantizedType.of(f"u{element.dtype.bits}", element.affine)
