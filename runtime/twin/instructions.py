"""The tables that the C kernels run, as native/twin.h declares them."""

from __future__ import annotations

import enum
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.graph import DataType, Tensor
from npuc.runtime.twin.memory import Sizes, View

OPERAND = struct.Struct("5q2i2f")
INSTRUCTION = struct.Struct("11if")
PRODUCT_ROWS, PRODUCT_COLUMNS, ATTENTION_ROWS, RUN, MOST_SEGMENTS = 128, 64, 32, 2048, 4


class Op(enum.IntEnum):
    COPY = 0
    LOOK_UP = enum.auto()
    CONVERT = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    EQUAL = enum.auto()
    SELECT = enum.auto()
    PROBE = enum.auto()
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    RMS_NORM = enum.auto()
    LAYER_NORM = enum.auto()
    SOFTMAX = enum.auto()
    PRODUCT = enum.auto()
    ATTENTION = enum.auto()


DROPS_A_BYTE, IS_COARSE, IS_FIXED_POINT, IGNORES_LOWEST = 1, 2, 4, 8
TYPES = {DataType.QU8: 0, DataType.QS8: 1, DataType.QU16: 2, DataType.QS16: 3, DataType.BOOL: 4}

Coding: TypeAlias = tuple[int, float, float]
"""An operand's type, scale and shift."""
RAW: Coding = (0, 1.0, 0.0)


class UnsupportedError(Exception):
    """The C kernels cannot do this node, so NumPy will."""


def reading(tensor: Tensor) -> Coding:
    """How the kernels decode the tensor."""
    encoding = tensor.encoding
    if tensor.dtype is DataType.BOOL:
        return TYPES[DataType.BOOL], 1.0, 0.0
    if tensor.dtype not in TYPES or not isinstance(encoding, PerTensor):
        raise UnsupportedError
    # Within these bounds, float32 holds an offset exactly and a decoded code encodes to itself.
    if not (1e-15 < encoding.scale < 1e12 and abs(encoding.offset) <= 2**16):
        raise UnsupportedError
    return TYPES[tensor.dtype], encoding.scale, encoding.offset


def writing(tensor: Tensor, lean: float = 0) -> Coding:
    """How they encode it, `lean` codes above the nearest."""
    kind, scale, offset = reading(tensor)
    return kind, scale, 0.5 - (offset - lean)


class Instruction(NamedTuple):
    """Its first operand is its result. Each operand has strides for the four `dims`."""

    op: Op
    dims: Sizes
    operands: Sequence[tuple[View, Sizes, Coding]]
    depth: int = 0
    block: int = 0
    flags: int = 0
    real: float = 0.0


@functools.lru_cache(maxsize=8192)
def nest(dims: Sizes, strides: tuple[Sizes, ...], by_rows: bool) -> tuple[Sizes, list[Sizes]]:
    """Four loops that cover `dims`, and each operand's strides in them.

    Axes are merged where every operand allows it. With `by_rows`, the last stays as it is.
    """
    if 0 in dims:
        raise UnsupportedError
    *outer, last = zip(dims, zip(*strides, strict=True), strict=True)
    loops = [last]
    for size, steps in reversed(outer):
        inner_size, inner_steps = loops[-1]
        runs_on = all(a == b * inner_size for a, b in zip(steps, inner_steps, strict=True))
        if runs_on and not (by_rows and len(loops) == 1):
            loops[-1] = size * inner_size, inner_steps
        elif size > 1:
            loops.append((size, steps))
    if len(loops) > 4:
        raise UnsupportedError
    loops += [(1, (0,) * len(strides))] * (4 - len(loops))
    sizes, steps_by_loop = zip(*reversed(loops), strict=True)
    return sizes, list(zip(*steps_by_loop, strict=True))


def over(op: Op, operands: Sequence[tuple[View, Coding]], dims: Sizes | None = None) -> Instruction:
    """An op on elements or on rows, with its operands broadcast to `dims` or else to the result."""
    dims = dims or operands[0][0].dims
    views = [view.spread(dims) for view, _ in operands]
    # A row of one element could otherwise be merged into rows that the kernels cannot step along.
    by_rows = op >= Op.MINIMUM or dims[-1] == 1
    loops, strides = nest(dims, tuple([view.strides for view in views]), by_rows)
    placed = [(v, s, coding) for v, s, (_, coding) in zip(views, strides, operands, strict=True)]
    return Instruction(op, loops, placed)
