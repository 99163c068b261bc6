"""Elementwise, reducing and shape ops, and changes of type, as QNN nodes."""

from __future__ import annotations

from npuc.dialects import llm, qdq
from npuc.dialects.interfaces.structure import Conversion
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import shape_of
from npuc.passes.htp.lowering.rewriter import QnnRewriter, element
from npuc.targets.lowering import lowering

_BINARY: dict[type[TensorOp], str] = {
    llm.AddOp: "Add",
    llm.SubOp: "Subtract",
    llm.MulOp: "Multiply",
    llm.DivOp: "Divide",
    llm.PowOp: "Power",
    llm.MaximumOp: "Maximum",
    qdq.DequantizeAddOp: "Add",
}
_UNARY: dict[type[TensorOp], str] = {
    llm.NegOp: "ElementWiseNeg",
    llm.SqrtOp: "ElementWiseSquareRoot",
    llm.RsqrtOp: "ElementWiseRsqrt",
    llm.ExpOp: "ElementWiseExp",
    llm.SigmoidOp: "Sigmoid",
    llm.TanhOp: "Tanh",
    llm.GeluOp: "Gelu",  # QNN has only the exact one, which the other approximates
}
_REDUCTIONS: dict[type[TensorOp], str] = {
    llm.MeanOp: "ReduceMean",
    llm.SumOp: "ReduceSum",
    llm.MaxOp: "ReduceMax",
}


@lowering("npu", *_BINARY)
def lower_binary(to: QnnRewriter, op: TensorOp) -> Tensor:
    shape = shape_of(op.result)
    is_by_row = all(shape_of(x) in (shape, shape[-1:], ()) for x in op.operands)
    operands = [to.rows(x) if is_by_row else to.shaped(x, len(shape)) for x in op.operands]
    result, (left, right) = to.unified(element(op.result), *operands)
    return to.binary(_BINARY[type(op)], left, right, to.name, result)


@lowering("npu", *_UNARY)
def lower_unary(to: QnnRewriter, op: llm.UnaryOp) -> Tensor:
    result, operands = to.unified(element(op.result), to.rows(op.input))
    result = result.probabilities() if isinstance(op, llm.SigmoidOp) else result
    return to.compute(_UNARY[type(op)], operands, to.name, result)


@lowering("npu", llm.SoftCapOp)
def lower_soft_cap(to: QnnRewriter, op: llm.SoftCapOp) -> Tensor:
    """Both products only change a scale."""
    result, (x,) = to.unified(element(op.result), to.rows(op.input))
    name, limit = to.name, op.option("limit")
    x = to.times(x, 1 / limit, f"{name}.divided")
    return to.times(to.compute("Tanh", [x], f"{name}.tanh", result.scaled(1 / limit)), limit, name)


@lowering("npu", *_REDUCTIONS)
def lower_reduction(to: QnnRewriter, op: llm.ReductionOp) -> Tensor:
    result, (x,) = to.unified(element(op.result), to.shaped(op.input))
    result = Element.of(x) if isinstance(op, llm.MaxOp) else result
    return to.compute(_REDUCTIONS[type(op)], [x], to.name, result, axes=[op.along], keep_dims=True)


@lowering("npu", llm.SoftmaxOp)
def lower_softmax(to: QnnRewriter, op: llm.SoftmaxOp) -> Tensor:
    """Along the last axis, which is the only one that every HTP version takes."""
    result, (x,) = to.unified(element(op.result), to.shaped(op.input))
    last = len(x.dims) - 1
    order = list(range(last + 1))
    order[op.along], order[last] = last, op.along
    x = to.transpose(x, order, f"{to.name}.moved")
    y = to.compute("Softmax", [x], to.name, result.probabilities(), axis=last)
    return to.transpose(y, order, f"{to.name}.restored")


@lowering("npu", llm.MatMulOp)
def lower_matmul(to: QnnRewriter, op: llm.MatMulOp) -> Tensor:
    operands = [to.shaped(x, len(shape_of(op.result))) for x in op.operands]
    if operands[1].dtype is DataType.QU8:
        result, (left,) = to.unified(element(op.result), operands[0])
        if result.dtype.is_quantized:
            return to.compute("MatMul", [left, operands[1]], to.name, result)
    result, operands = to.unified(element(op.result), *operands)
    return to.compute("MatMul", operands, to.name, result)


@lowering("npu", llm.ReshapeOp, Conversion)
def lower_to_same_values(to: QnnRewriter, op: TensorOp) -> Tensor:
    """A reshape costs nothing until a reader needs a shape, and the rewriter changes the type."""
    return to.whole(op.operands[0])


def _plain(to: QnnRewriter, op: TensorOp) -> Tensor:
    """The first operand, without scales that lie along an axis."""
    x = to.shaped(op.operands[0])
    return to.cast(x, element(op.result)) if x.data is not None else x


@lowering("npu", llm.TransposeOp)
def lower_transpose(to: QnnRewriter, op: llm.TransposeOp) -> Tensor:
    return to.transpose(_plain(to, op), op.option("order") or [0], to.name)


@lowering("npu", llm.SliceOp)
def lower_slice(to: QnnRewriter, op: llm.SliceOp) -> Tensor:
    return to.slice(_plain(to, op), op.along, op.option("start"), op.option("stop"), to.name)


@lowering("npu", llm.ConcatOp)
def lower_concat(to: QnnRewriter, op: llm.ConcatOp) -> Tensor:
    parts = [to.cast(to.shaped(x), element(op.result)) for x in op.inputs]
    return to.concat(parts, op.along, to.name)
