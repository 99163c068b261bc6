"""Rewrites that spell an op out in other ops."""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs
import numpy as np

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.nodes import real_values
from npuc.dialects.qnn.op_table import operation_of
from npuc.ir.arrays import Array
from npuc.targets.htp.repair.folding import axes_of
from npuc.targets.htp.repair.revision import (
    Revision,
    Rewrite,
    covering,
    has_values,
    need,
    span_of,
)
from npuc.targets.htp.rules.facts import NORMS, PRODUCTS

_LARGEST_HADAMARD = 1024
_ROUNDING = "one more rounding"


def _filled(revision: Revision, like: Tensor, dims: tuple[int, ...], value: float) -> Tensor:
    encoding = covering(like.dtype, -value, value, centred=True)
    return revision.constant(
        like, "ones", lambda: np.full(dims, value), dims=dims, encoding=encoding
    )


def _silu(revision: Revision) -> None:
    need(len(revision.node.inputs) == len(revision.node.outputs) == 1)
    x = revision.node.inputs[0]
    gate = revision.compute("Sigmoid", [x], element=Element.of(x).probabilities())
    revision.add("ElementWiseMultiply", [x, gate], revision.result)


def _reciprocal(revision: Revision) -> None:
    x = revision.node.inputs[0]
    revision.add("ElementWiseDivide", [_filled(revision, x, (1,), 1.0), x], revision.result)


def _negative(revision: Revision) -> None:
    x = revision.node.inputs[0]
    zero = revision.constant(x, "zero", lambda: np.zeros(1), dims=(1,))
    revision.add("ElementWiseSubtract", [zero, x], revision.result)


def _hadamard(revision: Revision) -> None:
    x = revision.node.inputs[0]
    size = x.dims[-1]
    need(size.bit_count() == 1 and size <= _LARGEST_HADAMARD)
    factor = revision.node.param("scale", 1.0) / math.sqrt(size)

    def matrix() -> Array:
        indices = np.arange(size)
        is_negative = np.bitwise_count(indices[:, None] & indices) & 1
        return np.asarray(np.where(is_negative, -factor, factor))

    codes = {"dtype": DataType.QS8, "encoding": PerTensor(abs(factor) / 127)}
    weight = revision.constant(
        x, "hadamard", matrix, dims=(size, size), **(codes if x.dtype.is_quantized else {})
    )
    rows = revision.reshape(x, (x.size // size, size))
    made = revision.inner(revision.result, "rows", dims=rows.dims)
    revision.add("Reshape", [revision.add("FullyConnected", [rows, weight], made)], revision.result)


def _with_gamma(revision: Revision) -> None:
    (x,) = revision.node.inputs
    dims = tuple(x.dims[axis] for axis in axes_of(revision.node))
    revision.keep([x, _filled(revision, x, dims, 1.0)])


def _bias_apart(revision: Revision) -> None:
    """The op, with room in its result for the bias to be taken off, and then an Add."""
    x, weight, bias = revision.node.inputs
    result, encoding = revision.result, None
    values = (lambda: real_values(bias)) if has_values(bias) else None
    if result.dtype.is_quantized:
        low, high = span_of(result)
        peak = float(np.abs(values()).max()) if values and not revision.dry else max(-low, high)
        if bias.role is not Role.CONSTANT:
            peak = max(map(abs, span_of(bias)))
        encoding = covering(result.dtype, low - peak, high + peak)
        stored = covering(result.dtype, -peak, peak, centred=True)
        if bias.role is Role.CONSTANT:
            bias = revision.constant(bias, "apart", values, dtype=result.dtype, encoding=stored)
    need(revision.node.type in PRODUCTS or bias.dims == x.dims[-1:])
    made = revision.inner(result, "unbiased", encoding=encoding)
    revision.keep([x, weight], [made])
    revision.add("ElementWiseAdd", [made, bias], result)


def _transposed(revision: Revision, tensor: Tensor) -> Tensor:
    rank, encoding = len(tensor.dims), tensor.encoding
    order = [*range(rank - 2), rank - 1, rank - 2]
    if tensor.role is not Role.CONSTANT:
        return revision.compute("Transpose", [tensor], perm=order)
    if encoding and not isinstance(encoding, PerTensor):
        encoding = attrs.evolve(encoding, axis=order.index(encoding.axis))
    turned = revision.inner(tensor, "turned", dims=tuple(tensor.dims[axis] for axis in order))
    data = tensor.data and tensor.data.reshape(tensor.dims).transpose(order)
    return attrs.evolve(turned, role=Role.CONSTANT, encoding=encoding, data=data)


def _transposes_apart(revision: Revision) -> None:
    inputs = list(revision.node.inputs)
    for index in (0, 1):
        if revision.node.param(f"transpose_in{index}"):
            inputs[index] = _transposed(revision, inputs[index])
    revision.keep(inputs, transpose_in0=None, transpose_in1=None)


def _as_fully_connected(revision: Revision) -> None:
    x, weight, *bias = revision.node.inputs
    need(math.prod(weight.dims[:-2]) == 1 and not revision.node.param("transpose_in0"))
    weight = revision.reshape(weight, weight.dims[-2:])
    weight = weight if revision.node.param("transpose_in1") else _transposed(revision, weight)
    rows = revision.reshape(x, (x.size // x.dims[-1], x.dims[-1]))
    made = revision.inner(revision.result, "rows", dims=(rows.dims[0], weight.dims[0]))
    revision.add(
        "Reshape", [revision.add("FullyConnected", [rows, weight, *bias], made)], revision.result
    )


def rewrites(node: Node) -> Iterator[Rewrite]:
    operation = operation_of(node)
    if operation == "SiLU":
        yield Rewrite("spell", "write it as x × Sigmoid(x)", _silu, 0.1, _ROUNDING)
    elif operation == "ElementWiseReciprocal":
        yield Rewrite("spell", "write it as 1 / x", _reciprocal)
    elif operation == "ElementWiseNeg":
        yield Rewrite("spell", "write it as 0 − x", _negative, 0.05)
    elif operation == "HadamardTransform":
        yield Rewrite("spell", "write it as a product with a matrix of ±1", _hadamard, 0.05)
    elif operation in NORMS and len(node.inputs) == 1:
        yield Rewrite("spell", "give it a gamma of ones", _with_gamma, 0.05)
    if operation in (*PRODUCTS, *NORMS) and len(node.inputs) == 3:
        cost = "the result loses up to 1 bit"
        yield Rewrite("bias", "add the bias in an op of its own", _bias_apart, 1.1, cost)
    if operation == "MatMul":
        if node.param("transpose_in0") or node.param("transpose_in1"):
            yield Rewrite("turn", "transpose in an op of its own", _transposes_apart, 0.03)
        yield Rewrite("spell", "write it as FullyConnected", _as_fully_connected, 0.04)
