"""Orthogonal matrices that spread a vector's energy evenly over its elements, for any size."""

import functools
import math

import numpy as np

from npuc.ir.arrays import Array

_LARGEST_FACTOR = 512
_ELEMENTS_AT_ONCE, _COLUMNS_AT_ONCE = 1 << 16, 128


def rotate(array: Array, axis: int, size: int, seed: int = 0, *, out: Array | None = None) -> Array:
    """Each run of `size` elements along `axis`, times a Hadamard matrix with random signs.

    The matrix is a Kronecker product of two small ones, which are applied one after the other.
    `out`, if given, is contiguous and may be the array itself.
    """
    if size < 1 or array.shape[axis] % size:
        raise ValueError(f"runs of {size} do not divide {array.shape[axis]} elements")
    outer, inner = _factors(size)
    signs = _signs(size, seed)
    trailing = math.prod(array.shape[axis % array.ndim + 1 :])
    out = np.empty(array.shape, np.float32) if out is None else out
    if trailing > 1:
        columns = array.reshape(-1, size, trailing)
        for start in range(0, trailing, _COLUMNS_AT_ONCE):
            part = columns[..., start : start + _COLUMNS_AT_ONCE] * signs[:, None]
            width = part.shape[-1]
            part = inner.T @ part.reshape(-1, len(inner), width)
            part = outer.T @ part.reshape(-1, len(outer), len(inner) * width)
            out.reshape(columns.shape)[..., start : start + width] = part.reshape(-1, size, width)
        return out
    runs, result = array.reshape(-1, size), out.reshape(-1, size)
    batch = max(1, _ELEMENTS_AT_ONCE // size)
    for start in range(0, len(runs), batch):
        part = (runs[start : start + batch] * signs).reshape(-1, len(inner)) @ inner
        if len(outer) > 1:
            part = outer.T @ part.reshape(-1, len(outer), len(inner))
        result[start : start + batch] = part.reshape(-1, size)
    return out


@functools.cache
def _signs(size: int, seed: int) -> Array:
    # RandomState's stream is frozen, so saved IR means the same under every NumPy.
    return np.random.RandomState(seed).choice([-1, 1], size).astype(np.float32)


@functools.cache
def _factors(size: int) -> tuple[Array, Array]:
    """Two orthogonal matrices of about equal order, whose orders multiply to `size`."""
    if size <= 64:
        return _flat(1), _flat(size)
    orders = [order for order in range(math.isqrt(size), 0, -1) if size % order == 0]
    small = (order for order in orders if size // order <= _LARGEST_FACTOR)
    exact = (o for o in small if _hadamard(o) is not None and _hadamard(size // o) is not None)
    order = next(exact, orders[0])
    return _flat(order), _flat(size // order)


def _flat(order: int) -> Array:
    """Hadamard's matrix if one is known, or else Hartley's, whose entries are at most √2 times."""
    matrix = _hadamard(order)
    if matrix is None:
        angles = 2 * np.pi / order * np.outer(np.arange(order), np.arange(order))
        matrix = np.cos(angles) + np.sin(angles)
    return np.asarray(matrix / math.sqrt(order), np.float32)


def _hadamard(order: int) -> Array | None:
    """A ±1 matrix with orthogonal rows, by Sylvester's doubling and Paley's two constructions."""
    doubling = np.array([[1, 1], [1, -1]])
    if order == 1:
        return np.ones((1, 1))
    if order % 2 == 0 and (half := _hadamard(order // 2)) is not None:
        return np.kron(doubling, half)
    if order % 4 == 0 and _is_prime(order - 1):
        return np.eye(order) + _conference(order - 1)
    if order % 8 == 4 and _is_prime(prime := order // 2 - 1):
        on_diagonal = np.kron(np.eye(prime + 1), [[1, -1], [-1, -1]])
        return np.asarray(np.kron(_conference(prime), doubling) + on_diagonal)
    return None


def _conference(prime: int) -> Array:
    """The quadratic characters of differences modulo `prime`, with a border of ones."""
    numbers = np.arange(prime)
    character = np.full(prime, -1)
    character[numbers**2 % prime] = 1
    character[0] = 0
    matrix = np.pad(character[numbers[:, None] - numbers], (1, 0), constant_values=1)
    matrix[:, 0] = character[-1]
    matrix[0, 0] = 0
    return matrix


def _is_prime(number: int) -> bool:
    return number > 2 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
