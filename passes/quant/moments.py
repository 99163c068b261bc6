"""The second moments of a projection's input, which say what each rounding error costs."""

from collections.abc import Iterator, Sequence

import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.parallel import Threads
from npuc.passes.quant.products import TERMS, Factor, is_worthwhile, transposed
from npuc.passes.quant.statistics import row_energies, rows_of

_GIANT, _USUAL = 16.0, 4.0  # the most that a row counts, in usual rows' lengths
_ROWS_AT_ONCE = 2 * TERMS


def second_moments(
    samples: Sequence[Array], lengths: Array | None, threads: Threads
) -> tuple[Array, Array]:
    """Those of all the rows, and each input's variance over the usual rows.

    `lengths` are the rows' before a norm. The few giant ones are the tokens that all the others
    attend to, so they count for more, though not in proportion.
    """
    samples = [*map(rows_of, samples)]
    own, width = _lengths(samples), samples[0].shape[1]
    if lengths is None:
        weights = np.minimum(1, _GIANT / own)
    else:
        weights = np.clip(lengths / (np.median(lengths) + 1e-20) / 2, 1, _GIANT)
    x = Factor.empty((width, len(own)), is_worthwhile(len(own), width // 2))
    moments = np.empty((width, width), np.float32)

    def pack(first: int) -> None:
        run = slice(first, first + _ROWS_AT_ONCE)
        rows = np.concatenate(list(_within(samples, run)), dtype=np.float32)
        rows *= weights[run, None]
        x.cut(terms=run).fill(rows.T)

    def fill(first: int) -> None:
        run, rest = slice(first, first + TERMS), slice(first, None)
        x.cut(run).times(x.cut(rest), moments[run, rest])
        moments[rest, run] = transposed(moments[run, rest])

    threads.map(pack, range(0, len(own), _ROWS_AT_ONCE))
    threads.map(fill, range(0, width, TERMS))
    return moments, _spread(samples, np.minimum(1, _USUAL / own))


def _lengths(samples: Sequence[Array]) -> Array:
    """Each row's, over the median."""
    lengths = np.sqrt(np.concatenate([*map(row_energies, samples)])) + np.float32(1e-20)
    return np.asarray(lengths / np.median(lengths))


def _within(samples: Sequence[Array], run: slice) -> Iterator[Array]:
    start = 0
    for x in samples:
        yield x[max(0, run.start - start) : max(0, run.stop - start)]
        start += len(x)


def _spread(samples: Sequence[Array], weights: Array) -> Array:
    """Each column's sum of squares about its mean, once the rows have their weights."""
    parts = [*zip(np.split(weights, np.cumsum([*map(len, samples)])), samples, strict=False)]
    mean = np.sum([each @ x for each, x in parts], axis=0) / len(weights)
    centred = (x * each[:, None] - mean for each, x in parts)
    return np.asarray(np.sum([np.einsum("ij,ij->j", x, x) for x in centred], axis=0))
