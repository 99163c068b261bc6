"""Moving a weight so that, from the rounded model's inputs, it gives the float model's outputs.

This is the idea of Qronos (Zhang et al., 2025). Over a short text a whole least-squares fit learns
more noise than signal. So we fit the input's strongest directions one by one and then all the
rest together, and keep of each fit as much as two halves of the text agree on.
"""

import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects.interfaces.quantization import Projection
from npuc.dialects.interfaces.structure import Normalization
from npuc.ir.arrays import Array
from npuc.ir.graphs import users
from npuc.passes.quant.products import product, transposed
from npuc.passes.quant.repairs import is_helper
from npuc.passes.quant.statistics import as_rows, row_energies, row_weights
from npuc.passes.quant.streams import is_sum
from npuc.passes.quant.sweep import Follower

_DIRECTIONS = 384
_ROWS_A_DIRECTION = 8


def aimed(op: Projection, weight: Array, floats: Follower) -> Array:
    """Only the projections that end a block are moved. They also undo the stream's drift."""
    ends_block = all(is_sum(user) or isinstance(user, Normalization) for user in users(op.result))
    # A repair's side branch is all but silent on the rows that a fit goes by, and huge on others.
    if not ends_block or is_helper(op):
        return weight
    x = as_rows(floats.leading(op.input))
    misses = product(floats.ahead_by(op.input), weight)
    for other in _summed_with(op.result):
        if floats.has(other) and (drift := floats.ahead_by(other)).shape == misses.shape:
            misses += drift
    return np.asarray(weight + _fit(x, misses), np.float32)


def _summed_with(value: SSAValue) -> list[SSAValue]:
    if len(readers := list(users(value))) != 1 or not is_sum(user := readers[0]):
        return []
    return [*(x for x in user.operands if x is not value), *_summed_with(user.results[0])]


def _fit(x: Array, y: Array) -> Array | float:
    """The weight that comes near to giving y from x, on other text too. It overwrites both."""
    if not (count := min(_DIRECTIONS, x.shape[1], len(x) // _ROWS_A_DIRECTION)):
        return 0
    weights = row_weights(x)
    x *= weights[:, None]
    y *= (weights * row_weights(y))[:, None]
    basis = np.random.default_rng(0).standard_normal((count, x.shape[1]), np.float32)
    centred = x - (mean := x.mean(axis=0))  # or the mean would drown the other directions
    for _ in range(2):
        basis = product(product(basis, centred), centred.T)
        basis = _whitening(basis) @ basis
    basis = np.concatenate([basis, [mean / (np.linalg.norm(mean) + np.float32(1e-20))]])
    along = product(basis, centred) + (basis @ mean)[:, None]
    along = (whitening := _whitening(along)) @ along
    strong = _agreed(along, y, by_row=True)
    fitted = product(strong.T, (whitening @ basis).T)
    # What those directions leave of each input is taken to be unrelated to the others.
    x -= product(along.T, product(x.T, along))
    y -= product(along.T, strong.T)
    sizes = np.einsum("ij,ij->j", x, x)
    sizes = np.sqrt(sizes + np.median(sizes) + np.float32(1e-20))
    x /= sizes
    if x.shape[1] > 2 * count:
        fitted += transposed(_agreed(x.T, y, by_row=False)) / sizes
    return fitted


def _agreed(causes: Array, y: Array, by_row: bool) -> Array:
    """How much of each row of `causes` is in y, shrunk by how little the text's halves agree."""
    half = len(y) // 2
    first, second = (product(causes[:, run], y[run].T) for run in np.s_[:half, half:])
    shared = 4 * np.einsum("ij,ij->i", first, second)
    whole = row_energies(both := np.add(first, second, out=first)) + np.float32(1e-30)
    share = shared / whole if by_row else shared.sum(keepdims=True) / whole.sum()
    return np.asarray(np.multiply(both, np.maximum(share, 0)[:, None], out=both))


def _whitening(rows: Array) -> Array:
    """The matrix that makes them orthonormal, along their principal directions."""
    rows = rows.astype(np.float64)
    energies, directions = np.linalg.eigh(rows @ rows.T)
    floor = 1e-3 * np.median(energies) + 1e-7 * energies[-1] + 1e-30
    return np.asarray((directions / np.sqrt(np.abs(energies) + floor)).T, np.float32)
