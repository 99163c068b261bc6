"""Sending a few sample rows to the experts that a router seldom chooses."""

import numpy as np
from xdsl.ir import Operation

from npuc.dialects.interfaces.quantization import IndexedProjection
from npuc.dialects.interfaces.structure import Chooses
from npuc.ir.graphs import users
from npuc.passes.quant.sweep import Sweep

_FEWEST_ROWS = 8
_MOST_MOVED = 0.25  # of the rows, so that the model is still the one that it was


def reach_rare_experts(op: Operation, sweep: Sweep) -> None:
    """After a router has run, give each expert that few rows chose the rows that it came nearest.

    It takes the place of a row's last choice. In the nearest row it takes first place, so that
    all that follows also sees it at a large share.
    """
    if not isinstance(op, Chooses):
        return
    if not any(isinstance(user, IndexedProjection) for user in users(op.results[1])):
        return
    scores, indices = (np.concatenate(sweep[x]) for x in (op.operands[0], op.results[1]))
    ends = np.cumsum([len(each) for each in sweep[op.result]])
    gaps = np.concatenate(sweep[op.result])[:, -1:] - scores
    # Other tokens lean on a text's first, so it is left as it is.
    gaps[[0, *ends[:-1]]] = np.inf
    np.put_along_axis(gaps, indices, np.inf, 1)
    counts = np.bincount(indices.reshape(-1), minlength=scores.shape[1])
    left = max(len(counts), int(_MOST_MOVED * len(scores)))
    for wanted in range(_FEWEST_ROWS):
        for expert in np.flatnonzero(counts <= wanted)[:left]:
            can_go = np.where(counts[indices[:, -1]] > wanted + 1, gaps[:, expert], np.inf)
            if not np.isfinite(can_go[row := can_go.argmin()]):
                continue
            counts[[indices[row, -1], expert]] += (-1, 1)
            indices[row, -1], gaps[row], left = expert, np.inf, left - 1
            if counts[expert] == 1:
                indices[row] = np.roll(indices[row], 1)
    sweep[op.results[1]] = np.split(indices, ends[:-1])
