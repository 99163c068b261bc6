"""What all kernel calls share, and views of their buffers."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, StringAttr, f16, f32
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_attr_def

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qdq import QuantizedType
from npuc.ir.arrays import Array
from npuc.ir.ops import PlainOp, TensorOp, require
from npuc.ir.tensors import OPEN, Shape, describe, element_of, shape_of

LIVE = ("rows", "wanted")
"""What `live` may say: that only the step's rows are computed, or only its wanted rows."""


class KernelOp(PlainOp):
    """One call of a kernel."""

    STRIDED: ClassVar[tuple[int, ...]] = ()
    """The operands whose rows need not be adjacent in memory."""

    MATRICES: ClassVar[tuple[int, ...]] = ()
    """The constant operands that it reads as one packed matrix."""

    PACKED_FIRST: ClassVar[tuple[int, ...]] = ()
    """The operands that come before its others in the file of weights, if they are constants."""

    NAMED_BY: ClassVar[str | None] = None
    """An attribute that chooses among kernels, and so is part of the kernel's name."""

    STORED: ClassVar[tuple[int, ...] | None] = None
    """If `bind-cpu-steps` writes it among ops that may be quantized: the operands that it reads
    as they are stored. `dequantize-cpu` makes the others float32."""

    at = opt_attr_def()

    @property
    def kernel(self) -> str:
        name, choice = self.name.partition(".")[2], self.NAMED_BY and self.option(self.NAMED_BY)
        return f"{name}.{self.NAMED_BY if choice is True else choice}" if choice else name

    @property
    def kernel_options(self) -> dict[str, Any]:
        declared = self.get_irdl_definition().attributes.keys() - {"at", "live", self.NAMED_BY}
        return {name: self.option(name) for name in self.attributes if name in declared}


class RowOp(KernelOp):
    """A kernel whose rows are independent: row i of each result needs row i of some operands.

    One that carries state needs the earlier rows too, and its second result has no rows.
    """

    BY_ROW: ClassVar[tuple[int, ...]] = (0,)
    """Those operands."""

    live = opt_attr_def(StringAttr)


def row_width(value: SSAValue) -> int:
    return math.prod(shape_of(value)[1:])


def expect_floats(*values: SSAValue | None) -> None:
    for value in filter(None, values):
        require(element_of(value) == f32, f"it works on f32, not on {element_of(value)}")


def has_one_encoding(value: SSAValue) -> bool:
    """Whether kernels can convert its elements to and from float32."""
    element = element_of(value)
    if isinstance(element, QuantizedType):
        is_narrow = element.storage_name in ("u8", "u16", "s8", "s16")
        return is_narrow and isinstance(element.encoding, PerTensor)
    return element in (f16, f32)


def expect_one_encoding(*values: SSAValue) -> None:
    for value in values:
        require(
            has_one_encoding(value),
            f"it takes f32, f16, or 8 or 16 bits with one scale, not {element_of(value)}",
        )


@irdl_op_definition
class ViewOp(TensorOp):
    """Another shape for the same memory. No kernel is called.

    With `start`, each row of the result is a run of the operand's row, from that element on.

    ```mlir
    %heads = cpu.view %x {start = 4} : tensor<4x2x2xf32>
    ```
    """

    name = "cpu.view"
    input = operand_def()
    start = opt_attr_def(IntegerAttr)

    @property
    def keeps_rows(self) -> bool:
        return shape_of(self.input)[:1] == shape_of(self.result)[:1]

    def result_shape(self) -> Shape:
        before, after = shape_of(self.input), shape_of(self.result)
        require(OPEN not in (*before, *after), "its sizes cannot be open")
        require(element_of(self.input) == element_of(self.result), "it cannot change the elements")
        fits = math.prod(before) == math.prod(after)
        if (start := self.option("start")) is not None:
            room = row_width(self.input) - row_width(self.result)
            fits = bool(before) and self.keeps_rows and 0 <= start <= room
        require(fits, f"{describe(after)} is not a view of {describe(before)}")
        return after

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        if (start := self.option("start")) is not None:
            x = x.reshape(len(x), -1)[:, start : start + row_width(self.result)]
        return np.reshape(x, shape_of(self.result))


def storage_of(value: SSAValue) -> tuple[SSAValue, int]:
    """The value whose memory this one views, and the element at which it starts."""
    first = 0
    while isinstance(view := value.owner, ViewOp):
        value, first = view.input, first + view.option("start", 0)
    return value, first


def row_stride(value: SSAValue) -> int:
    """How many elements apart its rows are in memory."""
    view = value.owner
    if isinstance(view, ViewOp) and view.start is not None:
        return row_stride(view.input)
    return row_width(value)


def is_dense(value: SSAValue) -> bool:
    return row_stride(value) == row_width(value) or shape_of(value)[0] == 1
