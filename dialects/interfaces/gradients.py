"""The interface that `spend-budget` asks, to learn how much each tensor's error matters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp

_NUDGE = 1e-5


class Differentiable(TensorOp, ABC):
    @abstractmethod
    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        """Its first operands' gradients, given the result's and the real operands.

        Those of trailing constants may be left out, and one may keep the axes that it broadcast to.
        """


class Elementwise(Differentiable):
    """Each element of the result needs only the same element of each operand, once broadcast.

    Its gradients follow from `evaluate`, and `repair-outliers` can give channels a copy of it.
    """

    NEEDS_ONE_RESULT: ClassVar = True

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        wide = [x.astype(np.float64) for x in inputs]

        def slope(index: int) -> Array:
            step = _NUDGE * (np.abs(wide[index]) + _NUDGE)
            above, below = (
                self.evaluate(*wide[:index], wide[index] + change, *wide[index + 1 :])
                for change in (step, -step)
            )
            return np.asarray(np.nan_to_num((above - below) / (2 * step)), np.float32)

        return [gradient * slope(index) for index in range(len(inputs))]
