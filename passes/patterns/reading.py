"""What an op means to a pattern, in any dialect."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm, qdq
from npuc.dialects.encodings import PerTensor
from npuc.ir.interpreter import Context
from npuc.ir.tensors import dtype_of, element_of, is_integer, is_quantized, shape_of, to_real


class Reading:
    """For `llm`, and for plugins' dialects. An op's kind is its name without its dialect."""

    def kind(self, op: Operation) -> str:
        """Arithmetic and casts have their kinds only between real numbers."""
        if isinstance(op, llm.CastOp | llm.BinaryOp | llm.ReductionOp) and is_integer(op.result):
            return ""
        if isinstance(op, llm.CastOp) and is_integer(op.input):
            return ""
        return op.name.partition(".")[2]

    def axes(self, reduction: Operation) -> Sequence[int]:
        return [reduction.along] if isinstance(reduction, llm.ReductionOp) else []

    def number(self, value: SSAValue) -> float | None:
        """A constant's one number, which is NaN if the graph leaves it out."""
        if not isinstance(op := value.owner, llm.WeightOp):
            return None
        # Only what is written in the text is read to find out.
        is_small = set(shape_of(value)) <= {1} or op.weight.function in ("values", "full")
        if not is_small or np.ptp(op.weight.read()) != 0:
            return None
        if is_quantized(value) or element_of(value) not in (f32, f64):
            return float(op.read().flat[0])
        # The shortest decimal, so that an epsilon of 1e-05 stays that.
        return float(str(op.weight.read().flat[0]))

    def keeps_values(self, cast: Operation) -> bool:
        """Whether the cast loses nothing that matters, so that its operand may stand for it."""
        before, after = element_of(cast.operands[0]), element_of(cast.results[0])
        return after in (before, f64) or (after == f32 and before != f64)


class QnnReading(Reading):
    """Its imports are inside, since that dialect is slow to import and most modules lack it."""

    _NARROWEST_RANGE = 1e-4  # ONNX Runtime widens every range to this
    _KINDS = {
        "ElementWiseAdd": "add",
        "ElementWiseSubtract": "sub",
        "ElementWiseMultiply": "mul",
        "ElementWiseDivide": "div",
        "ElementWisePower": "pow",
        "ElementWiseNeg": "neg",
        "ElementWiseSquareRoot": "sqrt",
        "ElementWiseRsqrt": "rsqrt",
        "ElementWiseReciprocal": "reciprocal",
        "ReduceMean": "mean",
        "ReduceSum": "sum",
        **dict.fromkeys(("Cast", "Convert", "Quantize", "Dequantize"), "cast"),
    }

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Operation, str] = weakref.WeakKeyDictionary()

    def kind(self, op: Operation) -> str:
        if op not in self._known:
            self._known[op] = self._find_kind(op)
        return self._known[op]

    def _find_kind(self, op: Operation) -> str:
        from npuc.dialects.qnn.op_table import operation_of
        from npuc.dialects.qnn.ops import NodeOp

        if not isinstance(op, NodeOp) or op.SPEC is None:
            return ""
        if (kind := self._KINDS.get(operation_of(op.alone()))) is None:
            return super().kind(op)
        values = (*op.operands, *op.results)
        # Cast takes a quantized tensor's codes, not the numbers that they stand for.
        casts_codes = op.op_type == "Cast" and any(map(is_quantized, values))
        return "" if casts_codes or is_integer(values[0]) or is_integer(values[-1]) else kind

    def axes(self, reduction: Operation) -> Sequence[int]:
        from npuc.dialects.qnn.ops import NodeOp

        assert isinstance(reduction, NodeOp)
        return [int(axis) for axis in np.ravel(reduction.alone().param("axes"))]

    def number(self, value: SSAValue) -> float | None:
        from npuc.dialects.qnn.ops import ConstantOp

        op, encoding = value.owner, qdq.encoding_of(value)
        if not isinstance(op, ConstantOp) or math.prod(shape_of(value)) != 1:
            return None
        step = encoding.scale if isinstance(encoding, PerTensor) else 0.0
        if op.value is not None:
            number = float(str(to_real(op.run([], Context())[0], value).flat[0]))
        elif not step:
            return math.nan
        else:
            # A lone number is quantized to an end of its range, unless it is very small.
            codes = np.iinfo(dtype_of(element_of(value)))
            ends = to_real(np.array([codes.min, codes.max], codes.dtype), value).tolist()
            if abs(number := float(f"{max(ends, key=abs):.4g}")) <= self._NARROWEST_RANGE:
                return math.nan
        # A quantized 2 is seldom exactly 2.
        whole = round(2 * number) / 2
        return whole if whole and abs(number - whole) <= step / 2 else number

    def keeps_values(self, cast: Operation) -> bool:
        before, after = cast.operands[0], cast.results[0]
        widening = dtype_of(element_of(after)).itemsize - dtype_of(element_of(before)).itemsize
        if is_quantized(after):
            return is_quantized(before) and widening > 0
        return is_quantized(before) or widening >= 0


_PLAIN, _QNN = Reading(), QnnReading()


def reading_of(op: Operation) -> Reading:
    return _QNN if op.name.startswith("qnn.") else _PLAIN


def producer(value: SSAValue, *kinds: str) -> Operation | None:
    """The op that gives the value, if it is of one of these kinds."""
    op = value.owner
    return op if isinstance(op, Operation) and reading_of(op).kind(op) in kinds else None


def lineage(value: SSAValue) -> list[SSAValue]:
    """The value, and then what it was cast from without loss."""
    values = [value]
    while (cast := producer(values[-1], "cast")) and reading_of(cast).keeps_values(cast):
        values.append(cast.operands[0])
    return values


def number_of(value: SSAValue) -> float | None:
    source = lineage(value)[-1]
    return reading_of(op).number(source) if isinstance(op := source.owner, Operation) else None
