"""Tensor types as shapes and NumPy types."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import DYNAMIC_INDEX, IntegerType, Signedness, TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from npuc.ir.arrays import Array

Shape: TypeAlias = tuple[int, ...]
OPEN = -1
"""A size that is not fixed yet, written `?`."""


class QuantizedElement(ABC):
    """An element type whose values are integer codes for real numbers."""

    @property
    @abstractmethod
    def storage(self) -> np.dtype[Any]: ...

    @abstractmethod
    def to_real(self, codes: Array) -> Array: ...

    @abstractmethod
    def from_real(self, real: Array) -> Array: ...

    @abstractmethod
    def check_shape(self, shape: Shape) -> None:
        """Raise `VerifyException` unless this can be the element type of such a tensor."""


def tensor(shape: Sequence[int], element: Attribute = builtin.f32) -> TensorType[Attribute]:
    return TensorType(element, [DYNAMIC_INDEX if size == OPEN else size for size in shape])


def _tensor_type(value: SSAValue | Attribute) -> TensorType[Attribute]:
    type_ = value.type if isinstance(value, SSAValue) else value
    if not isinstance(type_, TensorType):
        raise VerifyException(f"expected a tensor, but found {type_}")
    return type_


def shape_of(value: SSAValue | Attribute) -> Shape:
    return tuple(max(size, OPEN) for size in _tensor_type(value).get_shape())


def element_of(value: SSAValue | Attribute) -> Attribute:
    return _tensor_type(value).element_type


def is_quantized(value: SSAValue | Attribute) -> bool:
    return isinstance(element_of(value), QuantizedElement)


def is_integer(value: SSAValue | Attribute) -> bool:
    return isinstance(element_of(value), IntegerType)


def is_static(value: SSAValue | Attribute) -> bool:
    return OPEN not in shape_of(value)


def size_in_bytes(value: SSAValue | Attribute) -> int:
    return math.prod(shape_of(value)) * dtype_of(element_of(value)).itemsize


def describe(shape: Sequence[int]) -> str:
    """A shape as messages give it: `[?, 576]`."""
    return f"[{', '.join('?' if size == OPEN else str(size) for size in shape)}]"


def agree(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes could be the same once their open sizes are fixed."""
    return len(first) == len(second) and all(
        a == b or OPEN in (a, b) for a, b in zip(first, second, strict=True)
    )


_FLOATS: dict[Attribute, np.dtype[Any]] = {
    builtin.f16: np.dtype("float16"),
    builtin.f32: np.dtype("float32"),
    builtin.f64: np.dtype("float64"),
}


def dtype_of(element: Attribute) -> np.dtype[Any]:
    """The NumPy type that holds such elements: for a quantized type, their codes."""
    if isinstance(element, QuantizedElement):
        return element.storage
    if isinstance(element, IntegerType) and element.bitwidth in (1, 8, 16, 32, 64):
        unsigned = element.signedness.data == Signedness.UNSIGNED or element.bitwidth == 1
        whole: np.dtype[Any] = np.dtype(
            f"{'u' if unsigned else 'i'}{max(1, element.bitwidth // 8)}"
        )
        return whole
    if element in _FLOATS:
        return _FLOATS[element]
    if element == builtin.bf16:
        import ml_dtypes

        brain: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return brain
    raise VerifyException(
        f"{element} is not an element type: use f32, f16, bf16, an integer type or !qdq.q"
    )


def to_real(array: Array, type_: SSAValue | Attribute) -> Array:
    """The numbers that a value of this tensor type stands for. Narrow floats are widened."""
    element = element_of(type_)
    if isinstance(element, QuantizedElement):
        return element.to_real(array)
    return array.astype(np.float32) if element in (builtin.f16, builtin.bf16) else array


def from_real(real: Array, type_: SSAValue | Attribute) -> Array:
    """The value of this tensor type that is nearest to `real`."""
    element = element_of(type_)
    if isinstance(element, QuantizedElement):
        return element.from_real(real)
    return np.asarray(real, dtype_of(element))
