"""The ops that the general kernels run, and those that are only views."""

import functools
import math

import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import cpu, llm
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import shape_of
from npuc.ir.weights import from_array
from npuc.passes.cpu.lowering.rewriter import CpuRewriter, strides_of
from npuc.targets.lowering import lowering

_BINARY = (llm.AddOp, llm.SubOp, llm.MulOp, llm.DivOp, llm.PowOp, llm.MaximumOp)
_UNARY = (llm.NegOp, llm.SqrtOp, llm.RsqrtOp, llm.ExpOp)


@lowering("cpu", *_BINARY, *_UNARY)
def lower_elementwise(to: CpuRewriter, op: TensorOp) -> SSAValue:
    if isinstance(op, llm.AddOp | llm.MulOp):
        kind = cpu.AddOp if isinstance(op, llm.AddOp) else cpu.MulOp
        if shape_of(op.left) == shape_of(op.right):
            return to(kind, *map(to.as_rows, op.operands))
        for x, other in ((op.left, op.right), (op.right, op.left)):
            if shape_of(x) == shape_of(op.result) and (row := _for_each_row(to, other, x)):
                return to(kind, x, row)
    return to.elementwise(op.name.partition(".")[2], shape_of(op.result), *op.operands)


def _for_each_row(to: CpuRewriter, value: SSAValue, x: SSAValue) -> SSAValue | None:
    """The value in the shape of one of x's rows, if it is a constant that all of them share."""
    shape, row = shape_of(value), shape_of(x)[1:]
    if not isinstance(value.owner, llm.WeightOp) or not row or math.prod(shape[: -len(row)]) > 1:
        return None
    if shape == row:
        return value
    values = np.broadcast_to(value.owner.read(), (1, *row))[0]
    return llm.constant(to.build, from_array(values), row, name=value.name_hint)


@lowering("cpu", llm.SigmoidOp)
def lower_sigmoid(to: CpuRewriter, op: llm.SigmoidOp) -> SSAValue:
    return to(cpu.ActivationOp, to.as_rows(op.input), function="sigmoid")


@lowering("cpu", llm.SoftCapOp)
def lower_soft_cap(to: CpuRewriter, op: llm.SoftCapOp) -> SSAValue:
    limit = op.option("limit")
    x = to(llm.MulOp, to.as_rows(op.input), to.number(1 / limit))
    return to(llm.MulOp, to(cpu.ActivationOp, x, function="tanh"), to.number(limit))


@lowering("cpu", llm.ReductionOp)
def lower_reduction(to: CpuRewriter, op: llm.ReductionOp) -> SSAValue:
    return to.reduce(op.METHOD, op.input, op.along)


@lowering("cpu", llm.SoftmaxOp)
def lower_softmax(to: CpuRewriter, op: llm.SoftmaxOp) -> SSAValue:
    shape = shape_of(op.result)
    shifted = to.elementwise("sub", shape, op.input, to.reduce("max", op.input, op.along))
    powers = to.elementwise("exp", shape, shifted)
    return to.elementwise("div", shape, powers, to.reduce("sum", powers, op.along))


@lowering("cpu", llm.MatMulOp)
def lower_matmul(to: CpuRewriter, op: llm.MatMulOp) -> SSAValue:
    return to.product(op.left, op.right, shape_of(op.result), transposed=False)


@lowering("cpu", llm.ReshapeOp)
def lower_reshape(to: CpuRewriter, op: llm.ReshapeOp) -> SSAValue:
    return op.input


@lowering("cpu", llm.SliceOp)
def lower_slice(to: CpuRewriter, op: llm.SliceOp) -> SSAValue:
    x, shape = op.input, shape_of(op.result)
    if op.along == 1:
        return to.view(x, shape, op.option("start") * math.prod(shape[2:]))
    start = op.option("start") * strides_of(x)[op.along]
    return to.strided("copy", shape, (x, [*strides_of(x), 0]), start=start or None)


@lowering("cpu", llm.TransposeOp)
def lower_transpose(to: CpuRewriter, op: llm.TransposeOp) -> SSAValue:
    strides = [strides_of(op.input)[axis] for axis in op.option("order")]
    return to.strided("copy", shape_of(op.result), (op.input, [*strides, 0]))


@lowering("cpu", llm.ConcatOp)
def lower_concat(to: CpuRewriter, op: llm.ConcatOp) -> SSAValue:
    return functools.reduce(lambda a, b: to(cpu.ConcatOp, a, b, axis=op.along), op.inputs)
