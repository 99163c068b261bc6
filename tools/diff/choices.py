"""A router's near ties, which any rounding may break either way.

The float model can follow a bundle through those, and through no other choice. What then remains
of their difference is rounding, or a fault.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np

from npuc.dialects.interfaces.structure import Chooses
from npuc.dialects.qnn.graph import Node
from npuc.dialects.qnn.slots import is_router
from npuc.ir.arrays import Array
from npuc.passes.quant.sweep import Sweep
from npuc.runtime.binding import native
from npuc.runtime.stepper import Stepper
from npuc.runtime.twin import Twin, Watch

_Keep = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int32), ctypes.c_int, ctypes.c_int)


@attrs.define
class Following:
    limit: float
    """On the KL. The coarser the bundle may be, the wider a tie."""
    choices: int = 0
    followed: int = 0

    def follow(self, op: Chooses, sweep: Sweep, theirs: Sequence[Array]) -> None:
        """After the op has run. `theirs` are the bundle's indices for each sample, or -1."""
        scores, (values, indices) = sweep[op.operands[0]], op.results
        sweep[indices] = [*map(self._followed, scores, sweep[indices], theirs)]
        pairs = zip(scores, sweep[indices], strict=True)
        sweep[values] = [np.take_along_axis(*pair, axis=1) for pair in pairs]

    def _followed(self, scores: Array, ours: Array, theirs: Array) -> Array:
        is_chosen = (theirs[:, :, None] == np.arange(scores.shape[1])).any(axis=1)
        passed_over = np.where(is_chosen, -np.inf, scores).max(axis=1)
        gaps = passed_over - np.where(is_chosen, scores, np.inf).min(axis=1)
        is_near = gaps <= 0.5 * math.sqrt(self.limit) * scores.std(axis=1)
        is_near &= is_chosen.sum(axis=1) == ours.shape[1]
        is_near &= (np.sort(ours) != np.sort(theirs)).any(axis=1)
        self.choices, self.followed = self.choices + len(ours), self.followed + int(is_near.sum())
        return np.where(is_near[:, None], theirs, ours)


@attrs.frozen(eq=False)
class _Routers:
    keep: Callable[[Array], None]

    def watch(self, node: Node) -> Watch:
        return Watch.ALWAYS if is_router(node) else Watch.NEVER

    def __call__(self, node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.keep(outputs[1].reshape(-1, outputs[1].shape[-1]).copy())


@contextlib.contextmanager
def choices_of(stepper: Stepper) -> Iterator[list[Array]]:
    """A list that gets `[rows, slots]` from each router as it runs, on the twin or the CPU."""
    made: list[Array] = []

    def keep(indices: ctypes.Array[ctypes.c_int32], rows: int, slots: int) -> None:
        made.append(np.array(indices[: rows * slots], np.int32).reshape(rows, slots))

    with contextlib.ExitStack() as stack:
        if isinstance(twin := stepper.npu, Twin):
            stack.callback(setattr, twin, "observer", twin.observer)
            twin.observer = _Routers(made.append)
        native().npuc_host_watch_routers(callback := _Keep(keep))
        stack.callback(lambda _: native().npuc_host_watch_routers(None), callback)
        yield made
