"""The ops that the general kernels run, and those that are only views."""

import functools
import math

from xdsl.ir import SSAValue

from npuc.dialects import cpu, llm
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import shape_of
from npuc.passes.cpu.lowering.rewriter import CpuRewriter, strides_of
from npuc.targets.lowering import lowering

_BINARY = (llm.AddOp, llm.SubOp, llm.MulOp, llm.DivOp, llm.PowOp, llm.MaximumOp)
_UNARY = (llm.NegOp, llm.SqrtOp, llm.RsqrtOp, llm.ExpOp, llm.SigmoidOp)


@lowering("cpu", *_BINARY, *_UNARY)
def lower_elementwise(to: CpuRewriter, op: TensorOp) -> SSAValue:
    if isinstance(op, llm.AddOp) and shape_of(op.left) == shape_of(op.right):
        return to(cpu.AddOp, *map(to.as_rows, op.operands))
    return to.elementwise(op.name.partition(".")[2], shape_of(op.result), *op.operands)


@lowering("cpu", llm.SoftCapOp)
def lower_soft_cap(to: CpuRewriter, op: llm.SoftCapOp) -> SSAValue:
    x, limit = to.as_rows(op.input), op.option("limit")
    x = to.elementwise("mul", shape := shape_of(x), x, to.number(1 / limit))
    return to.elementwise("mul", shape, to(cpu.ActivationOp, x, function="tanh"), to.number(limit))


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
