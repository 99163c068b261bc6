"""Quick, rough products of large matrices, for statistics.

With AVX-512 VNNI, each run of 256 terms of a row is rounded to 8 bits. That is about five times
as fast as float32, and each term is off by about a hundredth of the run's usual size. Other
CPUs, and small matrices, get NumPy's product.
"""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int64, c_void_p
from pathlib import Path

import attrs
import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.targets.parts import part

PANEL, TERMS = 16, 256
"""A factor can be cut at multiples of so many rows, and of so many terms."""
_BLOCK_BYTES, _ALIGNMENT = PANEL * (TERMS + 8), 64
_SOURCE = Path(__file__).with_name("native") / "products.c"
_NARROWEST = 256


class _Job(ctypes.Structure):
    _fields_ = (
        *(("left", c_void_p), ("left_stride", c_int64)),
        *(("right", c_void_p), ("right_stride", c_int64)),
        *(("result", c_void_p), ("stride", c_int64)),
        *((name, c_int64) for name in ("rows", "columns", "terms")),
    )


@functools.cache
def _kernels() -> ctypes.CDLL | None:
    build = part("cpu", "targets", "build")
    try:
        compiler = build.Compiler.of_host()
    except InputError:  # only running a model needs one
        return None
    files = [_SOURCE, build.KERNEL_SOURCES / "cpu_features.h"]
    parts = compiler.objects(files, "quick products", f"-I{build.KERNEL_SOURCES}")
    kernels: ctypes.CDLL = compiler.load(parts, "products")
    for pack in (kernels.pack_rows, kernels.pack_columns):
        pack.argtypes = [c_void_p, c_int64, c_int64, c_int64, c_void_p, c_int64]
    return kernels if kernels.is_usable() else None


def is_worthwhile(*sizes: int) -> bool:
    """Whether a product of these rows, columns and terms is quicker in 8 bits."""
    return min(sizes) >= _NARROWEST and _kernels() is not None


@attrs.frozen
class Factor:
    """A matrix `[rows, terms]`, ready to be multiplied. Two factors must be alike in `is_rough`."""

    shape: tuple[int, ...]
    is_rough: bool
    _data: Array

    @staticmethod
    def empty(shape: tuple[int, ...], is_rough: bool) -> Factor:
        if not is_rough:
            return Factor(shape, False, np.empty(shape, np.float32))
        panels, blocks = -(-shape[0] // PANEL), -(-shape[1] // TERMS)
        memory = np.empty(panels * blocks * _BLOCK_BYTES + _ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % _ALIGNMENT :][: len(memory) - _ALIGNMENT]
        return Factor(shape, True, aligned.reshape(panels, blocks, _BLOCK_BYTES))

    @staticmethod
    def of(matrix: Array, is_rough: bool) -> Factor:
        if not is_rough:
            return Factor(matrix.shape, False, matrix)
        (factor := Factor.empty(matrix.shape, True)).fill(matrix)
        return factor

    def cut(self, rows: slice = slice(None), terms: slice = slice(None)) -> Factor:
        """A view. Its ends are the matrix's, or multiples of `PANEL` rows and of `TERMS` terms."""
        (top, bottom, _), (left, right, _) = map(slice.indices, (rows, terms), self.shape)
        shape = bottom - top, right - left
        if not self.is_rough:
            return Factor(shape, False, self._data[rows, terms])
        assert top % PANEL == 0
        assert {left % TERMS, right % TERMS} <= {0, self.shape[1] % TERMS}
        return Factor(shape, True, self._data[top // PANEL :, left // TERMS :])

    def fill(self, matrix: Array) -> None:
        assert matrix.shape == self.shape
        if not (kernels := self.is_rough and _kernels()):
            self._data[:] = matrix
            return
        if matrix.dtype != np.float32 or 4 not in matrix.strides:
            matrix = np.ascontiguousarray(matrix, np.float32)
        by_rows = matrix.strides[1] == 4
        pack = kernels.pack_rows if by_rows else kernels.pack_columns
        pack(matrix.ctypes.data, matrix.strides[not by_rows] // 4, *self.shape, *self._place)

    @property
    def _place(self) -> tuple[int, int]:
        return self._data.ctypes.data, self._data.strides[0] // _BLOCK_BYTES

    def times(self, other: Factor, out: Array | None = None) -> Array:
        """self · otherᵀ"""
        (rows, terms), columns = self.shape, other.shape[0]
        if not terms:
            return np.zeros((rows, columns), np.float32)
        out = np.empty((rows, columns), np.float32) if out is None else out
        assert (other.shape[1], other.is_rough) == (terms, self.is_rough)
        if not (kernels := self.is_rough and _kernels()):
            return np.asarray(np.matmul(self._data, other._data.T, out=out))
        assert (out.shape, out.dtype.name, out.strides[1]) == ((rows, columns), "float32", 4)
        result = out.ctypes.data, out.strides[0] // 4
        kernels.multiply(
            ctypes.byref(_Job(*self._place, *other._place, *result, *out.shape, terms))
        )
        return out


def product(left: Array, right: Array) -> Array:
    """left · rightᵀ"""
    is_rough = is_worthwhile(*left.shape, len(right))
    return Factor.of(left, is_rough).times(Factor.of(right, is_rough))


def transposed(matrix: Array) -> Array:
    """A copy, made a few rows at a time: NumPy's own misses the cache at every element."""
    result = np.empty(matrix.T.shape, matrix.dtype)
    for first in range(0, len(matrix), PANEL):
        result[:, first : first + PANEL] = matrix[first : first + PANEL].T
    return result
