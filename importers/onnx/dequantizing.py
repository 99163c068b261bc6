"""Rewrites for quantized constants that the HTP cannot read as the model has them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from npuc.importers.onnx.files import cpu_session, runtime_errors
from npuc.importers.onnx.tensors import CODE_TYPES, UnmodelledError
from npuc.importers.onnx.units import CONTRIB, DEQUANTIZE, QUANTIZE, Unit, Values
from npuc.importers.onnx.writer import Way, Writer
from npuc.ir.arrays import Array

_MOVES = (
    *("Gather", "GatherElements", "GatherND", "Slice", "Tile", "Expand"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
)
_ON_INTEGERS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_LARGER = "the constant is rounded to half precision, and takes twice the memory or more"
_UNROUNDED = f"{_LARGER}; its input is no longer rounded to 8 bits"


def _evaluated(node: NodeProto, values: Values, **operands: Array) -> Array:
    """The node's result on the CPU, from constants and from these values of its other operands."""
    types = ((name, helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in operands.items())
    inputs = [helper.make_tensor_value_info(name, element, None) for name, element in types]
    piece = values.piece([node], inputs)
    if len(piece.graph.input) > len(inputs):
        raise UnmodelledError
    try:
        return np.asarray(cpu_session(piece.SerializeToString()).run(None, operands)[0])
    except runtime_errors():
        raise UnmodelledError from None


def _only_reader(name: str, values: Values, *ops: str) -> NodeProto | None:
    readers = values.readers[name]
    is_only = len(readers) == 1 and name not in values.outputs
    return readers[0] if is_only and readers[0].op_type in ops else None


def _way_to_dequantizer(unit: Unit) -> list[NodeProto]:
    """The node, any that only move its result about, and the DQ that reads those codes."""
    values, chain = unit.values, [unit.node]
    while chain[-1].op_type in _MOVES:
        readers = values.readers[chain[-1].output[0]]
        # ONNX Runtime gives each reader of a DQ a copy of it.
        if readers and all(each.op_type == DEQUANTIZE for each in readers):
            is_one = all(each.input == readers[0].input for each in readers)
            return [*chain, readers[0]] if is_one else []
        after = _only_reader(chain[-1].output[0], values, *_MOVES)
        if after is None or not values.are_constant(after.input[1:]):
            break
        chain.append(after)
    return []


def _between_edges(chain: Sequence[NodeProto], write: Writer) -> bool:
    """A Q undoes a DQ exactly, and between the two the provider sees an op on codes."""
    *moves, edge = chain
    x, encoding = moves[0].input[0], list(edge.input[1:])
    if not "".join(encoding[1:]):
        encoding[1:] = [write.constant(0, write.dtype_of(x))]
    for move in moves:
        real = write(DEQUANTIZE, x, *encoding, domain=edge.domain)
        x = write(QUANTIZE, write.like(move, real, *move.input[1:]), *encoding, domain=edge.domain)
    write.rename(x, moves[-1].output[0])
    return True


def _table_in_floats(edge: NodeProto, write: Writer) -> bool:
    """For scales along an axis after those that the Gather picks from."""
    unit, values = write.unit, write.unit.values
    table, indices = unit.node.input
    rank, result_rank = (len(values.shape(name) or ()) for name in (table, edge.input[0]))
    axis = Unit(edge, values).setting("axis", 1) % result_rank - result_rank + rank
    if axis <= unit.setting("axis", 0) % rank:
        return False
    early = helper.make_node(DEQUANTIZE, [table, *edge.input[1:]], edge.output, axis=axis)
    real = write.constant(_evaluated(early, values))
    write.rename(write.like(unit.node, real, indices), edge.output[0])
    return True


def _constants_in_floats(write: Writer) -> bool:
    node, values = write.unit.node, write.unit.values

    def real(name: str) -> str:
        edge = values.makers.get(name)
        is_stored = edge and edge.op_type == DEQUANTIZE and values.are_constant(edge.input)
        return write.constant(_evaluated(edge, values)) if edge and is_stored else name

    if node.op_type == DEQUANTIZE:
        return write.spell(
            lambda *_: real(node.output[0]) if values.are_constant(node.input) else None
        )
    operands = [*map(real, node.input)]
    return write.spell(lambda *_: write.like(node, *operands) if write.constants else None)


def _weight(write: Writer, codes: str, scale: str, zero: str, axis: int) -> str:
    """With one scale, or one for each place along `axis`."""
    values = write.unit.values
    if not values.are_constant([codes, scale, zero]):
        raise UnmodelledError
    array = np.asarray(values.array(codes), np.float32)
    shape = [-1, *[1] * (array.ndim - 1 - axis % array.ndim)]
    zeros = np.reshape(np.asarray(values.array(zero)), shape) if zero else 0
    scales = np.reshape(np.asarray(values.array(scale)), shape)
    return write.constant((array - zeros) * scales, scales.dtype)


def _dynamic_product(unit: Unit) -> Iterator[Way]:
    """What ONNX Runtime's `quantize_dynamic` writes: Q, a product of integers, Cast and Mul."""
    node, values = unit.node, unit.values
    measure, cast = values.makers.get(node.input[0]), _only_reader(node.output[0], values, "Cast")
    rescale = cast and _only_reader(cast.output[0], values, "Mul")
    if not (cast and rescale and measure and measure.op_type == "DynamicQuantizeLinear"):
        return
    scales = values.makers.get(next(name for name in rescale.input if name != cast.output[0]))
    if not scales or scales.op_type != "Mul" or measure.output[1] not in scales.input:
        return
    if node.input[2:3] != [measure.output[2]]:
        return

    def write_product(write: Writer) -> bool:
        scale = next(name for name in scales.input if name != measure.output[1])
        axis = 0 if node.op_type == "ConvInteger" else -1
        weight = _weight(write, node.input[1], scale, "".join(node.input[3:]), axis)
        product = write.like(node, measure.input[0], weight, op=_ON_INTEGERS[node.op_type])
        write.rename(product, rescale.output[0])
        return True

    action = "dequantize the weight, and multiply in floats"
    yield Way(action, _UNROUNDED, write_product, [node, cast, rescale])


def _fused_product(
    write: Writer, x: str, codes: str, scale: str, zero: str = "", bias: str = ""
) -> str:
    product = write("MatMul", x, _weight(write, codes, scale, zero, -1))
    return write("Add", product, bias) if bias else product


def _packed_product(write: Writer, x: str, *_: str) -> str:
    """Its result on the identity matrix is its weight, and on zeros its bias."""
    node, values = write.unit.node, write.unit.values
    size = write.unit.setting("K")
    rows = _evaluated(node, values, **{x: np.eye(size + 1, size, dtype=write.dtype_of(x))})
    product = write("MatMul", x, write.constant(rows[:-1] - rows[-1]))
    return write("Add", product, write.constant(rows[-1])) if rows[-1].any() else product


def _packed_table(write: Writer, table: str, indices: str, *_: str) -> str:
    unit, axis = write.unit, write.unit.setting("gather_axis", 0)
    everything = np.arange((unit.values.shape(table) or ())[axis], dtype=write.dtype_of(indices))
    real = write.constant(_evaluated(unit.node, unit.values, **{indices: everything}))
    return write("Gather", real, indices, axis=axis)


_PACKED: dict[str, tuple[Callable[..., str], str]] = {
    "DynamicQuantizeMatMul": (_fused_product, _UNROUNDED),
    "MatMulNBits": (_packed_product, _LARGER),
    "GatherBlockQuantized": (_packed_table, _LARGER),
}


def of_moves(unit: Unit) -> Iterator[Way]:
    """For an op that moves codes about as plain integers, before a DQ says what they are."""
    values, chain = unit.values, _way_to_dequantizer(unit)
    if not chain or not values.are_constant((edge := chain[-1]).input[1:]):
        return
    source = unit.node.input[0]
    is_table = unit.node.op_type == "Gather" and source in values.constants
    is_plain = math.prod(values.shape(edge.input[1]) or ()) == 1
    if is_plain and values.element(source) in CODE_TYPES.keys() - {TensorProto.INT32}:
        what = "the table" if is_table else "its operand"
        action = f"dequantize {what} before the {unit.node.op_type}"
        yield Way(action, "exact", functools.partial(_between_edges, chain), chain[:-1])
    elif is_table and len(chain) == 2 and _only_reader(edge.input[0], values, DEQUANTIZE):
        write = functools.partial(_table_in_floats, edge)
        yield Way("store the table as floats", _LARGER, write, chain)


def to_floats(unit: Unit) -> Iterator[Way]:
    """For an op whose weights are in a form that the HTP lacks."""
    node = unit.node
    if node.op_type in _ON_INTEGERS:
        yield from _dynamic_product(unit)
    elif node.domain == CONTRIB and node.op_type in _PACKED:
        formula, cost = _PACKED[node.op_type]
        yield Way("dequantize the constant", cost, lambda w: w.spell(formula), [node])
    else:
        yield Way("dequantize the constant", _LARGER, _constants_in_floats, [node])
