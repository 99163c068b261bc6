"""The general kernels, which run any primitive as plain loops."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, opt_attr_def, var_operand_def

from npuc.dialects import llm
from npuc.dialects.cpu.base import RowOp, expect_floats, row_width
from npuc.dialects.cpu.derived import Derived, derived_from
from npuc.dialects.llm.primitives import AxisOp, sigmoid
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import Shape, shape_of

MOST_AXES = 8
_UNARY: dict[str, Callable[..., Array]] = {
    "copy": np.positive,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "exp": np.exp,
    "sigmoid": sigmoid,
    "sum": lambda a: a.sum(-1),
    "mean": lambda a: a.mean(-1),
    "max": lambda a: a.max(-1),
}
_BINARY: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "maximum": np.maximum,
    "dot": lambda a, b: np.einsum("...k,...k", a, b),
}
_REDUCING = ("sum", "mean", "max", "dot")


@irdl_op_definition
class StridedOp(RowOp, TensorOp):
    """A `function` of one or two operands that are read at any `strides`.

    Each operand has a stride, in elements, for each axis of the result, and one more along `depth`,
    which `sum`, `mean`, `max` and `dot` reduce. The first operand is read from element `start`. The
    others are copy, neg, sqrt, rsqrt, exp, sigmoid, add, sub, mul, div, pow and maximum.

    ```mlir
    %transposed = cpu.strided %x {function = "copy", strides = [[1, 8, 0]]} : tensor<8x4xf32>
    ```
    """

    name = "cpu.strided"
    inputs = var_operand_def()
    function = attr_def(StringAttr)
    strides = attr_def(ArrayAttr[ArrayAttr[IntegerAttr]])
    depth = opt_attr_def(IntegerAttr)
    start = opt_attr_def(IntegerAttr)

    @property
    def sizes(self) -> Shape:
        return (*shape_of(self.result), self.option("depth", 1))

    @property
    def keeps_rows(self) -> bool:
        """Whether each row of the result reads only that row of the operands, or a constant."""
        rows, *others = self.sizes

        def stays(value: SSAValue, start: int, strides: list[int]) -> bool:
            last = start + sum((n - 1) * step for n, step in zip(others, strides[1:], strict=True))
            has_rows = shape_of(value)[:1] == (rows,) and last < row_width(value)
            return has_rows and (strides[0] == row_width(value) or rows == 1)

        pairs = zip(self.inputs, self._reads(), strict=True)
        return bool(others) and all(llm.weight_of(x) or stays(x, *read) for x, read in pairs)

    @property
    def BY_ROW(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(at for at, x in enumerate(self.inputs) if not llm.weight_of(x)) or (0,)

    def _reads(self) -> list[tuple[int, list[int]]]:
        return list(zip((self.option("start", 0), 0), self.option("strides"), strict=False))

    def result_shape(self) -> Shape:
        function, sizes = self.function.data, self.sizes
        require(function in _UNARY | _BINARY, f"there is no function '{function}'")
        count = 1 if function in _UNARY else 2
        require(len(self.inputs) == len(self.strides) == count, f"it takes {count} with strides")
        require(function in _REDUCING or sizes[-1] == 1, f"{function} has no depth")
        require(len(sizes) <= MOST_AXES + 1, f"it has at most {MOST_AXES} axes")
        require(min(sizes) > 0, "its sizes must be fixed and positive")
        expect_floats(*self.inputs, self.result)
        for value, (start, strides) in zip(self.inputs, self._reads(), strict=True):
            require(len(strides) == len(sizes), f"each operand needs {len(sizes)} strides")
            last = start + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))
            require(
                min(start, *strides) >= 0 and last < math.prod(shape_of(value)),
                "the strides lead outside an operand",
            )
        return sizes[:-1]

    def evaluate(self, *inputs: Array) -> Array:
        views = [
            as_strided(x.flatten()[start:], self.sizes, [step * x.itemsize for step in strides])
            for x, (start, strides) in zip(inputs, self._reads(), strict=True)
        ]
        return np.reshape((_UNARY | _BINARY)[self.function.data](*views), self.sizes[:-1])


@derived_from(llm.ConcatOp)
class ConcatOp(Derived, AxisOp):
    """`llm.concat` of two tensors.

    ```mlir
    %z = cpu.concat %x, %y {axis = 1} : tensor<4x16xf32>
    ```
    """

    name = "cpu.concat"

    def check(self) -> None:
        expect_floats(*self.operands, self.result)
        require(len(self.operands) == 2, "it joins two tensors")
