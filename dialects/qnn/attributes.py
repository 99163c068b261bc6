"""QNN's tensor types and parameters as MLIR types and attributes."""

import functools

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    IntegerType,
    Signedness,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qdq import QuantizedType
from npuc.dialects.qnn.graph import DataType, Role, Scalar, Tensor, tensor_param
from npuc.ir import tensors
from npuc.ir.ops import require
from npuc.ir.syntax import to_attribute, to_python
from npuc.ir.weights import Weight

_NO_ENCODING = PerTensor(0.0, 0)
_ELEMENTS: dict[DataType, Attribute] = {
    DataType.BOOL: builtin.i1,
    DataType.F16: builtin.f16,
    DataType.BF16: builtin.bf16,
    DataType.F32: builtin.f32,
    DataType.F64: builtin.f64,
    **{DataType[f"I{bits}"]: IntegerType(bits) for bits in (8, 16, 32, 64)},
    **{DataType[f"U{bits}"]: IntegerType(bits, Signedness.UNSIGNED) for bits in (8, 16, 32, 64)},
}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()} | {
    IntegerType(bits, Signedness.SIGNED): DataType[f"I{bits}"] for bits in (8, 16, 32, 64)
}


def element_for(tensor: Tensor) -> Attribute:
    if tensor.dtype.is_quantized:
        return QuantizedType.of(tensor.dtype.name[1:].lower(), tensor.encoding or _NO_ENCODING)
    return _ELEMENTS[tensor.dtype]


def type_for(tensor: Tensor) -> Attribute:
    return tensors.tensor(tensor.dims, element_for(tensor))


def _dtype_of(element: Attribute) -> DataType:
    if isinstance(element, QuantizedType):
        return DataType[f"Q{element.storage_name.upper()}"]
    require(element in _DTYPES, f"QNN has no element type {element}")
    return _DTYPES[element]


def tensor_of(
    value: SSAValue, name: str, role: Role = Role.INNER, data: Weight | None = None
) -> Tensor:
    """The plain tensor for a value, whose shape must be static."""
    element, dims = tensors.element_of(value), tensors.shape_of(value)
    require(tensors.OPEN not in dims, "QNN needs static shapes: run `specialize` first")
    encoding = element.encoding if isinstance(element, QuantizedType) else None
    encoding = None if encoding == _NO_ENCODING else encoding
    return Tensor(name, role, _dtype_of(element), dims, encoding, data)


@functools.lru_cache(maxsize=4096)
def attribute_for(param: Scalar | Tensor, integers: DataType) -> Attribute:
    """A parameter, written plainly if it is a bool, a float32, or of the type `integers`."""
    if isinstance(param, Tensor):
        assert param.data
        values = param.data.read().reshape(param.dims)
        if param.dtype is integers and values.ndim:
            return to_attribute(values.tolist())
        return DenseIntOrFPElementsAttr.from_list(type_for(param), values.ravel().tolist())  # type: ignore[call-overload,no-any-return]
    if param.dtype is DataType.F32:
        return to_attribute(float(str(np.float32(param.value))))
    if param.dtype in (integers, DataType.BOOL):
        return to_attribute(bool(param.value) if param.dtype is DataType.BOOL else param.value)
    if param.dtype.is_quantized or param.dtype in (DataType.I64, DataType.F64):
        return to_attribute({"type": param.dtype.name, "value": param.value})
    element = _ELEMENTS[param.dtype]
    if isinstance(element, IntegerType):
        return IntegerAttr(int(param.value), element)
    assert isinstance(element, builtin.AnyFloat)
    return FloatAttr(float(param.value), element)


@functools.lru_cache(maxsize=4096)
def param_for(attribute: Attribute, integers: DataType) -> Scalar | Tensor:
    """The inverse of `attribute_for`."""
    value = to_python(attribute)
    try:
        if isinstance(attribute, DenseIntOrFPElementsAttr):
            values = np.reshape(attribute.get_values(), attribute.get_shape())
            return tensor_param(values, _dtype_of(attribute.get_element_type()))
        if isinstance(value, list):
            return tensor_param(value, DataType.F32 if np.array(value).dtype == float else integers)
        if isinstance(value, dict):
            return Scalar(DataType[value["type"]], value["value"])
        if isinstance(attribute, IntegerAttr | FloatAttr):
            plain = {builtin.i64: integers, builtin.f64: DataType.F32}.get(attribute.type)
            dtype = plain or _dtype_of(attribute.type)
            stored = dtype.numpy.type(value).item()
            return Scalar(dtype, bool(stored) if dtype is DataType.BOOL else stored)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise VerifyException(f"{value} does not fit a QNN parameter: {error}") from None
    raise VerifyException(f"a parameter is a number or a list of numbers, not {attribute}")
