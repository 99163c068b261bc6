"""Quantized element types, and the ops that move between them and floats."""

from __future__ import annotations

import math
from typing import Any

import attrs
import numpy as np
from xdsl.ir import Data, Dialect, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, operand_def
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from npuc.dialects import encodings
from npuc.dialects.encodings import Blockwise, Encoding, PerAxis, PerTensor
from npuc.dialects.interfaces.gradients import Elementwise
from npuc.dialects.interfaces.structure import Conversion
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.syntax import float_text, parse_weight, print_weight
from npuc.ir.tensors import QuantizedElement, Shape, describe, element_of, is_quantized, shape_of
from npuc.ir.weights import Weight

# 4-bit codes take a byte each.
STORAGE: dict[str, np.dtype[Any]] = {
    f"{sign}{bits}": np.dtype(f"{kind}{max(1, bits // 8)}")
    for sign, kind in (("u", "u"), ("s", "i"))
    for bits in (4, 8, 16, 32)
}
_FIELDS = ("scale", "offset", "axis", "bits", "blocks", "scales", "multipliers")


@irdl_attr_definition
class QuantizedType(Data[tuple[str, Encoding]], TypeAttribute, QuantizedElement):
    """An element stored as an integer code: `u8`, `u16`, `s8`, `s16`, `s32` and so on.

    With one scale, real = scale × (code + offset). With an axis, each index along it has its own
    scale, and `bits` may narrow the codes. With blocks too it is LPBQ: each channel's inputs are
    cut into that many runs, and each run's scale is the channel's times an integer from 1 to 16.

    ```mlir
    !qdq.q<u16, scale 0.0002, offset -32768>
    !qdq.q<s8, axis 0, scales [0.5, 0.25]>
    !qdq.q<s8, axis 0, blocks 2, scales [0.5], multipliers values("uint8", [[3, 16]])>
    ```
    """

    name = "qdq.q"

    @staticmethod
    def of(storage: str, encoding: Encoding) -> QuantizedType:
        return QuantizedType((storage, encoding))

    @property
    def storage_name(self) -> str:
        return self.data[0]

    @property
    def encoding(self) -> Encoding:
        return self.data[1]

    @property
    def storage(self) -> np.dtype[Any]:
        return STORAGE[self.storage_name]

    def to_real(self, codes: Array) -> Array:
        return encodings.dequantize(codes, self.encoding)

    def from_real(self, real: Array) -> Array:
        return encodings.quantize(real, self.encoding, self.storage)

    def check_shape(self, shape: Shape) -> None:
        encoding = self.encoding
        if isinstance(encoding, PerTensor):
            return
        require(
            0 <= encoding.axis < len(shape),
            f"the scales lie along axis {encoding.axis}, which shape {describe(shape)} lacks",
        )
        if isinstance(encoding, Blockwise):
            inputs = math.prod(shape) // shape[encoding.axis]
            require(
                encoding.blocks > 0 and inputs % encoding.blocks == 0,
                f"{inputs} inputs do not divide into {encoding.blocks} blocks",
            )

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[str, Encoding]:
        start = parser.pos
        fields: dict[str, Any] = {}
        with parser.in_angle_brackets():
            storage = parser.parse_keyword_in(tuple(STORAGE))
            while parser.parse_optional_punctuation(","):
                key = parser.parse_keyword_in([name for name in _FIELDS if name not in fields])
                if key in ("scales", "multipliers"):
                    fields[key] = parse_weight(parser)
                else:
                    fields[key] = (
                        parser.parse_number() if key == "scale" else parser.parse_integer()
                    )
        kind = Blockwise if "blocks" in fields else PerAxis if "axis" in fields else PerTensor
        if not 0 <= fields.get("scale", 0) <= np.finfo(np.float32).max.item():
            parser.raise_error("a scale must be a positive float32", start)
        try:
            return storage, kind(**fields)
        except TypeError:
            parser.raise_error(
                "expected `scale S, offset N`, or `axis N` with `scales`, `bits`, or `blocks` and "
                "`multipliers`",
                start,
            )

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string(self.storage_name)
            for key, value in attrs.asdict(self.encoding, recurse=False).items():
                if isinstance(value, Weight):
                    printer.print_string(f", {key} ")
                    print_weight(printer, value)
                elif isinstance(value, float):
                    printer.print_string(f", {key} {float_text(np.float32(value))}")
                elif value is not None:
                    printer.print_string(f", {key} {value}")


def per_tensor(storage: str, scale: float, offset: int = 0) -> QuantizedType:
    return QuantizedType.of(storage, PerTensor(scale, int(offset)))


def encoding_of(value: SSAValue) -> Encoding | None:
    element = element_of(value)
    return element.encoding if isinstance(element, QuantizedType) else None


class _Conversion(Elementwise, Conversion):
    input = operand_def()

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]

    def _shape_if(self, quantized_input: bool, quantized_result: bool) -> Shape:
        for role, value, wanted in (
            ("operand", self.input, quantized_input),
            ("result", self.result, quantized_result),
        ):
            kind = "quantized" if wanted else "float"
            require(is_quantized(value) == wanted, f"the {role} must be {kind}, not {value.type}")
        return shape_of(self.input)


@irdl_op_definition
class QuantizeOp(_Conversion):
    """Rounds floats to the nearest codes of the result's type, saturating.

    ```mlir
    %codes = qdq.quantize %x : tensor<4x8x!qdq.q<u16, scale 0.001, offset -32768>>
    ```
    """

    name = "qdq.quantize"

    def result_shape(self) -> Shape:
        return self._shape_if(quantized_input=False, quantized_result=True)


@irdl_op_definition
class DequantizeOp(_Conversion):
    """The floats that codes stand for.

    ```mlir
    %x = qdq.dequantize %codes : tensor<4x8xf32>
    ```
    """

    name = "qdq.dequantize"

    def result_shape(self) -> Shape:
        return self._shape_if(quantized_input=True, quantized_result=False)


@irdl_op_definition
class ConvertOp(_Conversion):
    """Rounds one quantized type's values to the nearest codes of another, saturating.

    ```mlir
    %narrow = qdq.convert %codes : tensor<4x8x!qdq.q<u8, scale 0.25, offset -128>>
    ```
    """

    name = "qdq.convert"

    def result_shape(self) -> Shape:
        return self._shape_if(quantized_input=True, quantized_result=True)


@irdl_op_definition
class DequantizeAddOp(TensorOp):
    """DequantizeAdd: the floats that codes stand for, plus a float bias along the last axis.

    ```mlir
    %y = qdq.dequantize_add %codes, %bias : tensor<4x8xf32>
    ```
    """

    name = "qdq.dequantize_add"
    input = operand_def()
    bias = operand_def()

    def result_shape(self) -> Shape:
        shape = shape_of(self.input)
        require(is_quantized(self.input), f"the operand must be quantized, not {self.input.type}")
        require(
            not is_quantized(self.bias) and not is_quantized(self.result),
            "the bias and the result must be float",
        )
        require(
            shape and shape_of(self.bias) == shape[-1:],
            f"the bias must have shape {describe(shape[-1:])}",
        )
        return shape

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] + inputs[1])


def conversion(from_quantized: bool, to_quantized: bool) -> type[TensorOp]:
    """The op that changes an element type, at least one side being quantized."""
    return QuantizeOp if not from_quantized else ConvertOp if to_quantized else DequantizeOp


DIALECT = Dialect("qdq", [QuantizeOp, DequantizeOp, ConvertOp, DequantizeAddOp], [QuantizedType])
