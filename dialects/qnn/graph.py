"""A QNN graph as plain data: what the backend builds, the rules judge and the twin runs."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from npuc.dialects.encodings import Encoding
from npuc.ir.weights import Weight

STOCK_PACKAGE = "qti.aisw"
CLAMP = ".clamp"
"""In the name of a tensor whose codes are meant to saturate."""


class DataType(enum.IntEnum):
    """QNN's numbers for element types. The `Q` ones are quantized."""

    I8 = 0x008
    I16 = 0x016
    I32 = 0x032
    I64 = 0x064
    U8 = 0x108
    U16 = 0x116
    U32 = 0x132
    U64 = 0x164
    F16 = 0x216
    F32 = 0x232
    BF16 = 0x226
    F64 = 0x264
    QS4 = 0x304
    QS8 = 0x308
    QS16 = 0x316
    QS32 = 0x332
    QU4 = 0x404
    QU8 = 0x408
    QU16 = 0x416
    QU32 = 0x432
    BOOL = 0x508

    @property
    def bits(self) -> int:
        # The low byte is the width in decimal digits.
        return 16 if self is DataType.BF16 else int(f"{self & 0xFF:x}")

    @property
    def is_quantized(self) -> bool:
        return self >> 8 in (3, 4)

    @property
    def is_float(self) -> bool:
        return self >> 8 == 2

    @property
    def numpy(self) -> np.dtype[Any]:
        """How an element is stored. NumPy has no bfloat16, so that is its bits."""
        return _STORAGE[self]


_STORAGE = {
    dtype: np.dtype(f"{'iufiuu'[dtype >> 8]}{max(1, dtype.bits // 8)}") for dtype in DataType
} | {DataType.BF16: np.dtype("u2")}


class Role(enum.IntEnum):
    """QNN's numbers for what a tensor is to its graph."""

    INPUT = 0
    OUTPUT = 1
    INPUT_OUTPUT = 2
    INNER = 3
    CONSTANT = 4
    ABSENT = 5


class EncodingKind(enum.IntEnum):
    """QNN's numbers for the kinds of encoding."""

    PER_TENSOR = 0
    PER_AXIS = 1
    NARROW_PER_AXIS = 3
    BLOCKWISE = 5
    UNDEFINED = 0x7FFFFFFF


@attrs.frozen
class Tensor:
    """A constant's `data` is its stored codes, shaped as `dims`; other tools' dumps have none."""

    name: str
    role: Role
    dtype: DataType
    dims: tuple[int, ...]
    encoding: Encoding | None = None
    data: Weight | None = None

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.numpy.itemsize


@attrs.frozen
class Scalar:
    dtype: DataType
    value: bool | int | float


@attrs.frozen
class Node:
    """One op. A tensor among `params` always has data. `source` is the module it came from."""

    name: str
    type: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: Mapping[str, Scalar | Tensor] = attrs.field(factory=dict)
    package: str = STOCK_PACKAGE
    source: str | None = None

    def param(self, name: str, default: Any = None) -> Any:
        """A parameter as a Python number or nested list."""
        value = self.params.get(name)
        if isinstance(value, Scalar):
            return value.value
        if value is None or value.data is None:
            return default
        return value.data.read().reshape(value.dims).tolist()


@attrs.frozen
class Graph:
    """Nodes are in the order to add them in, each after those that it reads from."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]

    @staticmethod
    def of(name: str, nodes: Sequence[Node]) -> Graph:
        """The graph whose inputs and outputs are the nodes' tensors with those roles."""
        used = Graph(name, (), (), tuple(nodes)).tensors().values()
        inputs = tuple(tensor for tensor in used if tensor.role is Role.INPUT)
        return Graph(name, inputs, tuple(t for t in used if t.role is Role.OUTPUT), tuple(nodes))

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor but the parameters, by name: inputs first, then outputs, then by use."""
        used = (tensor for node in self.nodes for tensor in (*node.inputs, *node.outputs))
        return {tensor.name: tensor for tensor in (*self.inputs, *self.outputs, *used)}


def literal(values: Any, dtype: DataType) -> Weight:
    """A weight that holds a number or nested list itself, however long."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return Weight("values", (dtype.numpy.name, frozen(np.asarray(values, dtype.numpy).tolist())))


def tensor_param(values: Any, dtype: DataType = DataType.U32) -> Tensor:
    """A node's parameter that is a list, such as `perm`. Parameters need no name."""
    return Tensor("", Role.CONSTANT, dtype, np.shape(values), None, literal(values, dtype))
