"""Letting a weight's later rows make up for the rounding of its earlier ones.

With G the second moments of the gradients at a projection's outputs and H those of its inputs, an
error E costs about trace(Eᵀ·G·E·H) in KL (Tseng et al., 2025, "Model-Preserving Adaptive
Rounding"). A short text shows G only among neighbouring outputs, such as those of one head, so we
keep the blocks on its diagonal.
"""

from collections.abc import Callable

import numpy as np
from xdsl.ir import Operation

from npuc.dialects.llm import WeightAttr
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.weights import from_array
from npuc.passes.quant.rounding import Rounded
from npuc.passes.quant.statistics import row_energies

_ATTRIBUTE = "rounding.couplings"
_SIZES = (128, 96, 80, 64)
_TURNS = 8  # each rounds so much of every block
_DAMPING, _FLOOR = 0.3, 0.01
_TRIED = 4  # blocks
_MOST_LEFT = 0.9  # of the KL, for it to be worth doing


def note_couplings(op: Operation, weight: Array, gradients: Array) -> float:
    """Leave G on the op, if half the rows' helps the others. Gives the share of the KL left."""
    size = next((size for size in _SIZES if len(weight) % size == 0), None)
    if size is None or len(gradients) < 4 * size:
        return 1.0
    by_block = gradients.reshape(len(gradients), -1, size).transpose(1, 0, 2)
    tried = slice(None, None, -(-len(by_block) // _TRIED))
    noise = row_energies(weight).reshape(-1, size)[tried]
    first, second = np.array_split(by_block[tried], 2, axis=1)
    order, spread = _spreading(_moments(first, is_tempered=True))
    held, noise = _ordered(_moments(second), order), np.take_along_axis(noise, order, 1)
    before, after = (
        np.einsum("bij,bij,bj->", each, held @ each, noise)
        for each in (np.broadcast_to(np.eye(size), held.shape), spread)
    )
    if not after < _MOST_LEFT * before:
        return 1.0
    op.attributes[_ATTRIBUTE] = WeightAttr(from_array(_moments(by_block, is_tempered=True)))
    return float(after / before)


def forget_couplings(op: Operation) -> None:
    op.attributes.pop(_ATTRIBUTE, None)


def round_coupled(op: Operation, weight: Array, round_rows: Callable[[Array], Rounded]) -> Rounded:
    """Round the op's weight, in turns if its couplings were noted."""
    if not isinstance(noted := op.attributes.pop(_ATTRIBUTE, None), WeightAttr):
        return round_rows(weight)
    moments = noted.data.read()
    if moments.shape not in [(len(weight) / size, size, size) for size in _SIZES]:
        message = f"the {_ATTRIBUTE} of {op.name} are not those of its {len(weight)} outputs"
        raise InputError(Diagnostic(message, place=source_of(op), help=("delete them",)))
    order, spread = _spreading(moments)
    blocks, size = order.shape
    rows = order + size * np.arange(blocks)[:, None]
    errors, parts = np.empty((blocks, size, weight.shape[1]), np.float32), []
    for turn in _turns(size):
        done = slice(turn.start)
        target = weight[rows[:, turn]] - spread[:, turn, done] @ errors[:, done]
        parts.append(rounded := round_rows(target.reshape(-1, weight.shape[1])))
        assert rounded.values is not None
        errors[:, turn] = target - rounded.values.reshape(target.shape)
    places = np.argsort(np.concatenate([rows[:, turn].reshape(-1) for turn in _turns(size)]))
    return Rounded(
        [grid for part in parts for grid in part.grids],
        np.concatenate([part.codes for part in parts])[places],
        np.concatenate([part.values for part in parts])[places],
        places,
    )


def _turns(size: int) -> list[slice]:
    return [slice(first, first + size // _TURNS) for first in range(0, size, size // _TURNS)]


def _moments(by_block: Array, is_tempered: bool = False) -> Array:
    """Tempered, the few rows with the largest gradients don't decide them alone."""
    if is_tempered:
        energies = np.einsum("bij,bij->bi", by_block, by_block)
        by_block = by_block / (energies[..., None] ** 0.25 + np.float32(1e-20))
    return np.asarray(by_block.mT @ by_block, np.float32)


def _ordered(moments: Array, order: Array) -> Array:
    return np.asarray(
        moments[np.arange(len(order))[:, None, None], order[..., None], order[:, None]]
    )


def _spreading(moments: Array) -> tuple[Array, Array]:
    """Each block's rows, weightiest first; and the errors that each one's rounding leads to."""
    order = np.argsort(-np.diagonal(moments, 0, 1, 2), kind="stable")
    damped, eye = _ordered(moments, order).astype(np.float64), np.eye(order.shape[1])
    own = np.diagonal(damped, 0, 1, 2)
    # An output with no gradient bears only small errors: large ones would sway a norm after it.
    damped += eye * (_DAMPING * own + _FLOOR * own.mean(1, keepdims=True) + 1e-30)[:, None]
    spread = np.tile(eye.astype(np.float32), (len(order), 1, 1))
    for turn in _turns(len(eye))[:-1]:
        later = slice(turn.stop, None)
        spread[:, later, turn] = -np.linalg.solve(damped[:, later, later], damped[:, later, turn])
    return order, spread
