"""Elementwise, reducing and shape ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, var_operand_def

from npuc.dialects.interfaces.gradients import Differentiable, Elementwise
from npuc.dialects.interfaces.linearity import PassesRotation, PassesScale
from npuc.dialects.interfaces.quantization import (
    GivesProbabilities,
    HasEncodings,
    MovesCodes,
    OperandRole,
)
from npuc.dialects.interfaces.structure import Conversion, HeadWise, RowWise
from npuc.dialects.llm.weight import weight_of
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import OPEN, Shape, describe, is_quantized, shape_of


def broadcast(left: Shape, right: Shape) -> Shape:
    """NumPy's rule. An open size matches only another open size, or 1."""
    pairs = list(zip_longest(reversed(left), reversed(right), fillvalue=1))
    require(
        all(a == b or 1 in (a, b) for a, b in pairs),
        f"shapes {describe(left)} and {describe(right)} do not broadcast",
    )
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def through_softmax(gradient: Array, weights: Array, axis: int = -1) -> Array:
    """The gradient of a softmax's operand, given its result and that one's gradient."""
    return np.asarray(weights * (gradient - (weights * gradient).sum(axis, keepdims=True)))


class BinaryOp(Elementwise):
    """Elementwise on two operands, which broadcast as in NumPy."""

    FUNCTION: ClassVar[np.ufunc]
    left = operand_def()
    right = operand_def()

    def result_shape(self) -> Shape:
        return broadcast(shape_of(self.left), shape_of(self.right))

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(self.FUNCTION(*inputs))

    def _with_every_channel(self) -> list[int]:
        """The operands that are broadcast along nothing but rows."""
        channels = shape_of(self.result)[1:]
        shapes = map(shape_of, self.operands)
        return [at for at, shape in enumerate(shapes) if channels in (shape, shape[1:])]


class _SumOp(BinaryOp, PassesScale, PassesRotation):
    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [(0, 1)] if len(self._with_every_channel()) == 2 else []

    def rotated_operands(self) -> Sequence[int]:
        return (0, 1) if shape_of(self.left)[-1:] == shape_of(self.right)[-1:] else ()

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [gradient, self.FUNCTION(0, gradient)]


class UnaryOp(Elementwise, RowWise, HeadWise):
    """Elementwise on one operand."""

    input = operand_def()


class AxisOp(TensorOp):
    """Works along one axis of its first operand. A negative `axis` counts from the end."""

    axis = attr_def(IntegerAttr)

    @property
    def along(self) -> int:
        """The axis, counted from the front."""
        axis, shape = self.axis.value.data, shape_of(self.operands[0])
        require(-len(shape) <= axis < len(shape), f"shape {describe(shape)} has no axis {axis}")
        return axis % len(shape)

    def _with_size(self, size: int) -> Shape:
        shape = shape_of(self.operands[0])
        return (*shape[: self.along], size, *shape[self.along + 1 :])


class ReductionOp(AxisOp, Differentiable):
    """Reduces one axis to size 1."""

    METHOD: ClassVar[str]
    input = operand_def()

    def result_shape(self) -> Shape:
        return self._with_size(1)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(getattr(inputs[0], self.METHOD)(self.along, keepdims=True))


@irdl_op_definition
class AddOp(_SumOp):
    """The sum, element by element, with NumPy's broadcasting.

    ```mlir
    %z = llm.add %x, %y : tensor<4x8xf32>
    ```
    """

    name = "llm.add"
    FUNCTION: ClassVar = np.add


@irdl_op_definition
class SubOp(_SumOp, HeadWise):
    """The difference, element by element, with NumPy's broadcasting.

    ```mlir
    %z = llm.sub %x, %y : tensor<4x8xf32>
    ```
    """

    name = "llm.sub"
    FUNCTION: ClassVar = np.subtract

    def works_by_head(self) -> bool:
        """As when keys are centred: each head has its own row of a constant."""
        return bool(weight_of(self.right)) and shape_of(self.right) == shape_of(self.left)[1:]


@irdl_op_definition
class MulOp(BinaryOp, PassesScale, PassesRotation):
    """The product, element by element, with NumPy's broadcasting.

    ```mlir
    %z = llm.mul %x, %y : tensor<4x8xf32>
    ```
    """

    name = "llm.mul"
    FUNCTION: ClassVar = np.multiply

    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [(index,) for index in reversed(self._with_every_channel())]

    def rotated_operands(self) -> Sequence[int]:
        is_wide = [shape_of(x)[-1:] not in ((), (1,)) for x in self.operands]
        return (is_wide.index(True),) if sum(is_wide) == 1 else ()


@irdl_op_definition
class DivOp(BinaryOp):
    """The quotient, element by element, with NumPy's broadcasting.

    ```mlir
    %z = llm.div %x, %y : tensor<4x8xf32>
    ```
    """

    name = "llm.div"
    FUNCTION: ClassVar = np.divide


@irdl_op_definition
class PowOp(BinaryOp):
    """The first operand to the power of the second, element by element, with NumPy's broadcasting.

    ```mlir
    %z = llm.pow %x, %y : tensor<4x8xf32>
    ```
    """

    name = "llm.pow"
    FUNCTION: ClassVar = np.power


@irdl_op_definition
class MaximumOp(BinaryOp):
    """The larger of the two, element by element, with NumPy's broadcasting. With zero, it is ReLU.

    ```mlir
    %z = llm.maximum %x, %y : tensor<4x8xf32>
    ```
    """

    name = "llm.maximum"
    FUNCTION: ClassVar = np.maximum


@irdl_op_definition
class NegOp(UnaryOp):
    """−x, element by element.

    ```mlir
    %y = llm.neg %x : tensor<4x8xf32>
    ```
    """

    name = "llm.neg"

    def evaluate(self, *inputs: Array) -> Array:
        return -inputs[0]


@irdl_op_definition
class SqrtOp(UnaryOp):
    """The square root, element by element.

    ```mlir
    %y = llm.sqrt %x : tensor<4x8xf32>
    ```
    """

    name = "llm.sqrt"

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(np.sqrt(inputs[0]))


@irdl_op_definition
class RsqrtOp(UnaryOp):
    """The reciprocal of the square root, element by element.

    ```mlir
    %y = llm.rsqrt %x : tensor<4x8xf32>
    ```
    """

    name = "llm.rsqrt"

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(1 / np.sqrt(inputs[0]))


@irdl_op_definition
class ExpOp(UnaryOp):
    """e to the power of x, element by element.

    ```mlir
    %y = llm.exp %x : tensor<4x8xf32>
    ```
    """

    name = "llm.exp"

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(np.exp(inputs[0]))


@irdl_op_definition
class SigmoidOp(UnaryOp, GivesProbabilities):
    """1 / (1 + exp(−x)), element by element.

    ```mlir
    %y = llm.sigmoid %x : tensor<4x8xf32>
    ```
    """

    name = "llm.sigmoid"

    def evaluate(self, *inputs: Array) -> Array:
        return sigmoid(inputs[0])


@irdl_op_definition
class MeanOp(ReductionOp):
    """The mean along an axis, which stays with size 1.

    ```mlir
    %y = llm.mean %x {axis = -1} : tensor<4x1xf32>
    ```
    """

    name = "llm.mean"
    METHOD: ClassVar = "mean"

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [np.broadcast_to(gradient / inputs[0].shape[self.along], inputs[0].shape)]


@irdl_op_definition
class SumOp(ReductionOp):
    """The sum along an axis, which stays with size 1.

    ```mlir
    %y = llm.sum %x {axis = -1} : tensor<4x1xf32>
    ```
    """

    name = "llm.sum"
    METHOD: ClassVar = "sum"

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [np.broadcast_to(gradient, inputs[0].shape)]


@irdl_op_definition
class MaxOp(ReductionOp):
    """The largest value along an axis, which stays with size 1.

    ```mlir
    %y = llm.max %x {axis = -1} : tensor<4x1xf32>
    ```
    """

    name = "llm.max"
    METHOD: ClassVar = "max"

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [gradient * (inputs[0] == self.evaluate(*inputs))]


@irdl_op_definition
class CastOp(UnaryOp, Conversion):
    """The same values in another float or integer type. Floats are truncated to integers.

    ```mlir
    %y = llm.cast %x : tensor<4x8xf16>
    ```
    """

    name = "llm.cast"

    def result_shape(self) -> Shape:
        require(
            not is_quantized(self.input) and not is_quantized(self.result),
            "quantized types change with qdq.quantize, qdq.dequantize and qdq.convert",
        )
        return shape_of(self.input)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]


@irdl_op_definition
class SoftmaxOp(AxisOp, Differentiable, GivesProbabilities):
    """exp(x) divided by its sum along an axis.

    ```mlir
    %y = llm.softmax %x {axis = -1} : tensor<4x8xf32>
    ```
    """

    name = "llm.softmax"
    input = operand_def()

    def result_shape(self) -> Shape:
        return self._with_size(shape_of(self.input)[self.along])

    def evaluate(self, *inputs: Array) -> Array:
        return softmax(inputs[0], self.along)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [through_softmax(gradient, self.evaluate(*inputs), self.along)]


@irdl_op_definition
class MatMulOp(Differentiable, HasEncodings):
    """The matrix product over the last two axes. The axes before them broadcast.

    ```mlir
    %z = llm.matmul %x, %y : tensor<2x4x4xf32>
    ```
    """

    name = "llm.matmul"
    left = operand_def()
    right = operand_def()

    def result_shape(self) -> Shape:
        left, right = shape_of(self.left), shape_of(self.right)
        require(
            min(len(left), len(right)) >= 2 and left[-1] == right[-2],
            f"cannot multiply shapes {describe(left)} and {describe(right)}",
        )
        return (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] @ inputs[1])

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [gradient @ inputs[1].mT, inputs[0].mT @ gradient]

    def operand_role(self, index: int) -> OperandRole:
        return OperandRole.FACTOR if index else OperandRole.PLAIN


@irdl_op_definition
class ReshapeOp(MovesCodes, PassesScale, Differentiable):
    """The same elements, in row-major order, in the result's shape. One size may be open.

    ```mlir
    %heads = llm.reshape %x : tensor<?x2x4xf32>
    ```
    """

    name = "llm.reshape"
    input = operand_def()

    def result_shape(self) -> Shape:
        before, after = shape_of(self.input), shape_of(self.result)
        known, wanted = abs(math.prod(before)), abs(math.prod(after))
        if OPEN not in before and after.count(OPEN) == 1 and known % wanted == 0:
            return tuple(known // wanted if size == OPEN else size for size in after)
        require(
            after.count(OPEN) == 1 and max(known, wanted) % min(known, wanted) == 0
            if OPEN in before
            else OPEN not in after and known == wanted,
            f"cannot reshape {describe(before)} to {describe(after)}",
        )
        return after

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].reshape(shape_of(self.result))

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [gradient.reshape(inputs[0].shape)]

    def scale_routes(self) -> Sequence[Sequence[int]]:
        before, after = (math.prod(shape_of(x)[1:]) for x in (self.input, self.result))
        return [(0,)] if before == after > 0 else []

    def operand_factors(self, index: int, factors: Array) -> Array:
        return factors.reshape(shape_of(self.input)[1:])


@irdl_op_definition
class TransposeOp(MovesCodes, Differentiable):
    """Permutes axes: the result's axis i is the operand's axis `order[i]`.

    ```mlir
    %y = llm.transpose %x {order = [1, 0]} : tensor<8x4xf32>
    ```
    """

    name = "llm.transpose"
    input = operand_def()
    order = attr_def(ArrayAttr[IntegerAttr])

    def result_shape(self) -> Shape:
        shape, order = shape_of(self.input), self.option("order")
        require(
            sorted(order) == list(range(len(shape))),
            f"order {order} must name each of the {len(shape)} axes once",
        )
        return tuple(shape[axis] for axis in order)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.option("order"))

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        return [gradient.transpose(np.argsort(self.option("order")))]


@irdl_op_definition
class SliceOp(AxisOp, MovesCodes, Differentiable):
    """The indices from `start` up to, but not including, `stop` along an axis.

    ```mlir
    %y = llm.slice %x {axis = 1, start = 0, stop = 4} : tensor<4x4xf32>
    ```
    """

    name = "llm.slice"
    input = operand_def()
    start = attr_def(IntegerAttr)
    stop = attr_def(IntegerAttr)

    def result_shape(self) -> Shape:
        start, stop, size = (
            self.option("start"),
            self.option("stop"),
            shape_of(self.input)[self.along],
        )
        require(size != OPEN, "cannot slice an axis whose size is open")
        require(0 <= start < stop <= size, f"{start} to {stop} is not a range within 0 to {size}")
        return self._with_size(stop - start)

    def evaluate(self, *inputs: Array) -> Array:
        indices = slice(self.option("start"), self.option("stop"))
        return inputs[0][(*[slice(None)] * self.along, indices)]

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        whole = np.zeros_like(inputs[0])
        self.evaluate(whole)[...] = gradient
        return [whole]


@irdl_op_definition
class ConcatOp(AxisOp, Differentiable):
    """Joins its operands along an axis.

    ```mlir
    %z = llm.concat %x, %y {axis = 1} : tensor<4x16xf32>
    ```
    """

    name = "llm.concat"
    inputs = var_operand_def()

    def result_shape(self) -> Shape:
        require(self.inputs, "it needs at least one operand")
        shapes, axis = [shape_of(value) for value in self.inputs], self.along
        require(
            len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1,
            f"shapes {', '.join(map(describe, shapes))} differ outside axis {axis}",
        )
        sizes = [shape[axis] for shape in shapes]
        return self._with_size(OPEN if OPEN in sizes else sum(sizes))

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.along)

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        ends = np.cumsum([x.shape[self.along] for x in inputs[:-1]], dtype=int)
        return np.split(gradient, ends, self.along)
