"""Constants: weights held by reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from xdsl.dialects.builtin import f32
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import attr_def, irdl_attr_definition, irdl_op_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from npuc.ir import tensors
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context
from npuc.ir.ops import TensorOp, require
from npuc.ir.rewriting import Build
from npuc.ir.syntax import parse_weight, print_weight
from npuc.ir.tensors import Shape, describe, element_of, shape_of
from npuc.ir.weights import MOST_MADE_ELEMENTS, Weight


@irdl_attr_definition
class WeightAttr(Data[Weight]):
    """An array given by an expression, which is computed only when its values are needed.

    ```mlir
    #llm.data<mul(stored("model.safetensors", "model.norm.weight"), 2.0)>
    ```
    """

    name = "llm.data"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Weight:
        with parser.in_angle_brackets():
            return parse_weight(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_weight(printer, self.data)


@irdl_op_definition
class WeightOp(TensorOp):
    """A constant: a number, a list, or an expression over a checkpoint's tensors and blobs.

    A single number fills the whole shape. For a quantized type, integers are its codes, and floats
    are real values that get rounded to codes.

    ```mlir
    %two = llm.weight 2.0 : tensor<f32>
    %w = llm.weight random(1, [16, 8], 0.25) : tensor<16x8xf32>
    ```
    """

    name = "llm.weight"
    value = attr_def(WeightAttr)

    @property
    def weight(self) -> Weight:
        return self.value.data

    def result_shape(self) -> Shape:
        require(tensors.is_static(self.result), "a weight's shape cannot have an open size")
        return shape_of(self.result)

    def stored(self) -> Array:
        """The values as the result's type holds them: codes, if it is quantized."""
        values, shape = self.weight.read(), shape_of(self.result)
        if values.ndim == 0 and math.prod(shape) <= MOST_MADE_ELEMENTS:
            values = np.broadcast_to(values, shape)
        if values.shape != shape:
            raise ValueError(
                f"its values have shape {describe(values.shape)}, not {describe(shape)}"
            )
        if values.dtype.kind in "iu":
            return np.asarray(values, tensors.dtype_of(element_of(self.result)))
        return tensors.from_real(values, self.result)

    def read(self) -> Array:
        """The real values."""
        return tensors.to_real(self.stored(), self.result)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        return [self.stored()]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes = {
            "value": WeightAttr(parse_weight(parser)),
            **parser.parse_optional_attr_dict(),
        }
        return cls.create(result_types=cls.parse_results(parser), attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_weight(printer, self.weight)
        self.print_tail(printer, "value")


def constant(
    build: Build,
    weight: Weight,
    shape: Sequence[int],
    element: Attribute = f32,
    name: str | None = None,
) -> SSAValue:
    """Add an `llm.weight`."""
    return build(WeightOp, name=name, shape=shape, element=element, value=WeightAttr(weight))


def weight_of(value: SSAValue) -> Weight | None:
    """The expression behind `value`, if it is a constant."""
    return value.owner.weight if isinstance(value.owner, WeightOp) else None
