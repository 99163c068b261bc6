"""Elementwise, reducing and shape ops, and changes of type, as QNN nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from npuc.dialects import llm, qdq
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.state import Lowering, element

Rule: TypeAlias = Callable[[Lowering, Any, str], Tensor]
"""From an op and its result's name to that result's tensor, perhaps still of another type."""


def _binary(kind: str) -> Rule:
    def lower(to: Lowering, op: TensorOp, name: str) -> Tensor:
        shape = shape_of(op.result)
        is_by_row = all(shape_of(x) in (shape, shape[-1:], ()) for x in op.operands)
        operands = [to.rows(x) if is_by_row else to.shaped(x, len(shape)) for x in op.operands]
        result, (left, right) = to.unified(element(op.result), *operands)
        return to.binary(kind, left, right, name, result)

    return lower


def _unary(op_type: str) -> Rule:
    def lower(to: Lowering, op: llm.UnaryOp, name: str) -> Tensor:
        result, operands = to.unified(element(op.result), to.rows(op.input))
        result = result.probabilities() if op_type == "Sigmoid" else result
        return to.compute(op_type, operands, name, element=result)

    return lower


def _reduction(op_type: str) -> Rule:
    def lower(to: Lowering, op: llm.ReductionOp, name: str) -> Tensor:
        result, (x,) = to.unified(element(op.result), to.shaped(op.input))
        result = Element.of(x) if op_type == "ReduceMax" else result
        return to.compute(op_type, [x], name, result, axes=[op.along], keep_dims=True)

    return lower


def _softmax(to: Lowering, op: llm.SoftmaxOp, name: str) -> Tensor:
    """Along the last axis, which is the only one that every HTP version takes."""
    result, (x,) = to.unified(element(op.result), to.shaped(op.input))
    last = len(x.dims) - 1
    order = list(range(last + 1))
    order[op.along], order[last] = last, op.along
    x = to.transpose(x, order, f"{name}.moved")
    y = to.compute("Softmax", [x], name, element=result.probabilities(), axis=last)
    return to.transpose(y, order, f"{name}.restored")


def _matmul(to: Lowering, op: llm.MatMulOp, name: str) -> Tensor:
    dims = shape_of(op.result)
    operands = [to.shaped(x, len(dims)) for x in op.operands]
    if operands[1].dtype is DataType.QU8:
        result, (left,) = to.unified(element(op.result), operands[0])
        if result.dtype.is_quantized:
            return to.compute("MatMul", [left, operands[1]], name, result)
    result, operands = to.unified(element(op.result), *operands)
    return to.compute("MatMul", operands, name, result)


def _same_values(to: Lowering, op: TensorOp, name: str) -> Tensor:
    """A reshape costs nothing until a reader needs a shape, and the driver changes the type."""
    return to.whole(op.operands[0])


def _plain(to: Lowering, op: TensorOp) -> Tensor:
    """The first operand, without scales that lie along an axis."""
    x = to.shaped(op.operands[0])
    return to.cast(x, element(op.result)) if x.data is not None else x


def _transpose(to: Lowering, op: llm.TransposeOp, name: str) -> Tensor:
    return to.transpose(_plain(to, op), op.option("order") or [0], name)


def _slice(to: Lowering, op: llm.SliceOp, name: str) -> Tensor:
    return to.slice(_plain(to, op), op.along, op.option("start"), op.option("stop"), name)


def _concat(to: Lowering, op: llm.ConcatOp, name: str) -> Tensor:
    return to.concat([to.cast(to.shaped(x), element(op.result)) for x in op.inputs], op.along, name)


RULES: dict[type[TensorOp], Rule] = {
    llm.AddOp: _binary("Add"),
    llm.SubOp: _binary("Subtract"),
    llm.MulOp: _binary("Multiply"),
    llm.DivOp: _binary("Divide"),
    llm.PowOp: _binary("Power"),
    llm.NegOp: _unary("ElementWiseNeg"),
    llm.SqrtOp: _unary("ElementWiseSquareRoot"),
    llm.RsqrtOp: _unary("ElementWiseRsqrt"),
    llm.ExpOp: _unary("ElementWiseExp"),
    llm.SigmoidOp: _unary("Sigmoid"),
    llm.MeanOp: _reduction("ReduceMean"),
    llm.SumOp: _reduction("ReduceSum"),
    llm.MaxOp: _reduction("ReduceMax"),
    llm.SoftmaxOp: _softmax,
    llm.MatMulOp: _matmul,
    llm.TransposeOp: _transpose,
    llm.SliceOp: _slice,
    llm.ConcatOp: _concat,
    llm.ReshapeOp: _same_values,
    llm.CastOp: _same_values,
    qdq.QuantizeOp: _same_values,
    qdq.DequantizeOp: _same_values,
    qdq.DequantizeAddOp: _binary("Add"),
    qdq.ConvertOp: _same_values,
}
