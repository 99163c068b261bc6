"""A unit's operands and results as QNN tensors. A quantized one has the name of its codes."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np
from onnx import NodeProto, TensorProto

from npuc.dialects.encodings import Encoding, PerAxis, PerTensor
from npuc.dialects.qnn.graph import DataType, Role, Tensor
from npuc.importers.onnx.units import Unit, Values
from npuc.ir.weights import from_array

PLAIN_TYPES: dict[int, DataType] = {
    TensorProto.FLOAT: DataType.F32,
    TensorProto.FLOAT16: DataType.F16,
    TensorProto.DOUBLE: DataType.F64,
    TensorProto.BFLOAT16: DataType.BF16,
    TensorProto.BOOL: DataType.BOOL,
    TensorProto.INT8: DataType.I8,
    TensorProto.INT16: DataType.I16,
    TensorProto.INT32: DataType.I32,
    TensorProto.UINT8: DataType.U8,
    TensorProto.UINT16: DataType.U16,
    TensorProto.UINT32: DataType.U32,
}
CODE_TYPES: dict[int, DataType] = {
    TensorProto.UINT8: DataType.QU8,
    TensorProto.INT8: DataType.QS8,
    TensorProto.UINT16: DataType.QU16,
    TensorProto.INT16: DataType.QS16,
    TensorProto.INT32: DataType.QS32,
}
_NARROWED: dict[int, DataType] = {TensorProto.INT64: DataType.I32, TensorProto.UINT64: DataType.U32}
_NIBBLES: dict[int, DataType] = {TensorProto.INT4: DataType.QS8, TensorProto.UINT4: DataType.QU8}
_ALWAYS_READ = 4096


class UnmodelledError(Exception):
    """npuc cannot tell what the provider would make of this."""


def _plain(name: str, dtype: DataType | None, values: Values, with_data: bool) -> Tensor:
    if dtype is None or (dims := values.shape(name)) is None:
        raise UnmodelledError
    is_io = name in values.inputs or name in values.outputs
    role = Role.INNER if not is_io else Role.INPUT if name in values.inputs else Role.OUTPUT
    tensor = Tensor(name, Role.CONSTANT if name in values.constants else role, dtype, dims or (1,))
    is_wanted = with_data or (dtype.is_float and tensor.size <= _ALWAYS_READ)
    if is_wanted and (array := values.array(name)) is not None:
        if array.dtype.itemsize > dtype.numpy.itemsize:
            array = np.clip(array, np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        return attrs.evolve(tensor, data=from_array(array.astype(dtype.numpy).reshape(tensor.dims)))
    return tensor


def codes(name: str, edge: NodeProto, values: Values, with_data: bool) -> Tensor:
    """The integers `name`, which the Q or DQ node `edge` writes or reads."""
    element, setting = values.element(name), Unit(edge, values).setting
    tensor = _plain(name, (CODE_TYPES | _NIBBLES).get(element), values, with_data)
    scales = values.array(edge.input[1])
    zeros = values.array(edge.input[2]) if "".join(edge.input[2:]) else np.zeros(1)
    if scales is None or zeros is None or setting("block_size"):
        raise UnmodelledError
    encoding: Encoding = PerTensor(float(scales.flat[0]), -int(zeros.flat[0]))
    if scales.size > 1:
        axis = setting("axis", 1) % len(tensor.dims)
        stored = from_array(scales.astype(np.float32)) if with_data else None
        encoding = PerAxis(axis, stored, 4 if element in _NIBBLES else None)
        if tensor.data and (offsets := zeros.astype(np.int32)).any():
            # Scales for each channel have no offsets here, so those go into the codes.
            offsets = offsets.reshape(-1, *[1] * (len(tensor.dims) - axis - 1))
            tensor = attrs.evolve(tensor, data=from_array(tensor.data.read() - offsets))
    return attrs.evolve(tensor, encoding=encoding)


def tensor_of(unit: Unit, name: str, with_data: bool) -> Tensor:
    """The provider makes 64-bit integers 32-bit, and gives a scalar one axis."""
    if edge := unit.dequantizers.get(name):
        return codes(edge.input[0], edge, unit.values, with_data)
    if edge := unit.quantizers.get(name):
        return codes(edge.output[0], edge, unit.values, with_data)
    dtype = (PLAIN_TYPES | _NARROWED).get(unit.values.element(name))
    return _plain(name, dtype, unit.values, with_data)


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    encoding = tensor.encoding
    if isinstance(encoding, PerAxis):
        encoding = attrs.evolve(encoding, axis=list(order).index(encoding.axis))
    data = tensor.data and tensor.data.reshape(tensor.dims).transpose(list(order))
    dims = tuple(tensor.dims[axis] for axis in order)
    return attrs.evolve(tensor, dims=dims, encoding=encoding, data=data)
