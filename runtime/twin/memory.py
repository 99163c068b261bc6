"""Where a planned graph's tensors lie: strided views of buffers, which share one arena."""

from __future__ import annotations

import functools
import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from npuc.dialects.qnn.graph import Tensor
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.weights import Weight, function_named

Sizes: TypeAlias = tuple[int, ...]
Window: TypeAlias = tuple[int, Sizes, Sizes]
"""Where a view lies in another: its offset, dims and strides, all but the dims in bytes."""

ALIGNMENT = 64
# A constant that is read through only these stays a view of its mapped file.
_VIEWS = frozenset({"reshape", "slice", "transpose"})
_LEAST_MAPPED = 1 << 18  # each mapping keeps a file open


class Constants:
    """Reads weights once for all graphs, mapping each blob once however many slices it gives."""

    def __init__(self) -> None:
        self._arrays: dict[Weight, Array] = {}
        self._maps: list[mmap.mmap] = []

    def read(self, weight: Weight) -> Array:
        if (array := self._arrays.get(weight)) is None:
            source, *rest = weight.arguments
            if weight.function in _VIEWS and isinstance(source, Weight):
                array = function_named(weight.function)(self.read(source), *rest)
            else:
                array = self._mapped_if_large(weight.read())
            self._arrays[weight] = array
        return array

    def _mapped_if_large(self, array: Array) -> Array:
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            if array.nbytes < _LEAST_MAPPED:
                return array.copy()
            self._maps.append(owner)
        return array

    def release(self) -> None:
        """Give the mapped pages back to the system. They return when they are next read."""
        for mapping in self._maps if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)

    def codes(self, tensor: Tensor) -> Array:
        if tensor.data is None:
            raise InputError(f"cannot simulate {tensor.name}: the graph leaves out its values")
        return self.read(tensor.data).astype(tensor.dtype.numpy, copy=False).reshape(tensor.dims)


class Buffer:
    """A run of bytes: those of `array`, or else some of the arena's from wave `first` to `last`."""

    __slots__ = ("array", "first", "last", "number", "ready", "size")

    def __init__(self, number: int, size: int, array: Array | None) -> None:
        self.number, self.size, self.array = number, size, array
        self.first, self.last = -1, 0
        self.ready = 0
        """The first wave that may read it."""


class View(NamedTuple):
    """A tensor's place. It has a first axis more than the tensor, for calls that run together."""

    buffer: Buffer
    offset: int
    dims: Sizes
    strides: Sizes
    dtype: np.dtype[Any]

    def through(self, window: Window) -> View:
        """The same part of every call's tensor."""
        offset, dims, strides = window
        dims, strides = (self.dims[0], *dims), (self.strides[0], *strides)
        return View(self.buffer, self.offset + offset, dims, strides, self.dtype)

    def run(self, axis: int, start: int, count: int) -> View:
        dims = list(self.dims)
        dims[axis] = count
        offset = self.offset + start * self.strides[axis]
        return View(self.buffer, offset, tuple(dims), self.strides, self.dtype)

    def spread(self, dims: Sizes) -> View:
        """Broadcast to these dims, of which the first counts calls."""
        if dims == self.dims:
            return self
        return View(
            self.buffer, self.offset, dims, _spread(self.dims, self.strides, dims), self.dtype
        )

    @property
    def has_rows(self) -> bool:
        """Whether the elements along its last axis lie side by side."""
        return self.strides[-1] == self.dtype.itemsize or self.dims[-1] == 1


@functools.lru_cache(maxsize=4096)
def _spread(dims: Sizes, strides: Sizes, wanted: Sizes) -> Sizes:
    if np.broadcast_shapes(dims[1:], wanted[1:]) != wanted[1:]:
        raise ValueError(f"{list(dims[1:])} does not broadcast to {list(wanted[1:])}")
    first, *rest = (0 if size == 1 else stride for size, stride in zip(dims, strides, strict=True))
    return (first, *[0] * (len(wanted) - len(dims)), *rest)


@functools.lru_cache(maxsize=4096)
def dense_strides(dims: Sizes, itemsize: int) -> Sizes:
    return tuple(itemsize * math.prod(dims[axis + 1 :]) for axis in range(len(dims)))


def windows_of(view: View, function: Callable[[Array], Sequence[Array]]) -> list[Window] | None:
    """Where NumPy's `function` finds its results in one call's tensor, unless it must copy."""
    dims, strides = view.dims[1:], view.strides[1:]
    memory = np.empty(extent(dims, strides, view.dtype.itemsize), np.uint8)
    results = function(np.ndarray(dims, view.dtype, memory, 0, strides))
    if any(not np.may_share_memory(x, memory) or min(x.strides, default=0) < 0 for x in results):
        return None
    return [(address(x) - address(memory), x.shape, x.strides) for x in results]


def extent(dims: Sizes, strides: Sizes, itemsize: int) -> int:
    """The bytes from a view's first to its last."""
    return itemsize + sum(max(0, n - 1) * stride for n, stride in zip(dims, strides, strict=True))


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def aligned_zeros(size: int) -> Array:
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-address(memory) % ALIGNMENT :][:size]


def place(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset in the arena for each buffer, and the arena's size.

    A buffer takes the place last left by one of its size: layers are alike, and it is still cached.
    """
    starts = ((each.first, 0, each.number, each) for each in buffers)
    ends = ((each.last, 1, each.number, each) for each in buffers)
    offsets, free, total = dict[Buffer, int](), defaultdict[int, list[int]](list), 0
    for _, is_end, _, buffer in sorted([*starts, *ends]):
        size = -(-buffer.size // ALIGNMENT) * ALIGNMENT
        if is_end:
            free[size].append(offsets[buffer])
        elif free[size]:
            offsets[buffer] = free[size].pop()
        else:
            offsets[buffer], total = total, total + size
    return offsets, total
