"""The channels within a mixture's experts: scaling them, and giving the huge ones a small MLP.

They are numbered as the rows of the experts' first weights are, one expert's after another's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import blocks, llm
from npuc.dialects.interfaces.gradients import Elementwise
from npuc.dialects.interfaces.linearity import PassesScale
from npuc.dialects.interfaces.quantization import IndexedProjection, Projection
from npuc.dialects.llm.mixtures import Mixture
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.split_channels import MOST_CHANNELS, add_beside, copy_of, named


@attrs.frozen
class ExpertsBranch:
    """Indexed projections, elementwise ops, and one more projection, which is mixed."""

    mixture: Mixture
    scaled: IndexedProjection
    """One of the first projections, whose rows' factors come through to the last one's inputs."""
    last: IndexedProjection

    @property
    def width(self) -> int:
        return self.last.count * shape_of(self.last.input)[-1]

    @staticmethod
    def ending_in(value: SSAValue) -> ExpertsBranch | None:
        last = value.get_user_of_unique_use()
        mixture = Mixture.around(last) if isinstance(last, IndexedProjection) else None
        if not (mixture and isinstance(last, IndexedProjection) and last is mixture.experts[-1]):
            return None

        def is_plain(op: TensorOp) -> bool:
            if isinstance(op, IndexedProjection):
                return channels.has_float_weights(op) and (
                    op is last or len(shape_of(op.input)) == 2
                )
            numbers = (x for x in op.operands if llm.weight_of(x))
            return isinstance(op, Elementwise) and all(math.prod(shape_of(x)) == 1 for x in numbers)

        is_usual = mixture.experts[1:] and all(map(is_plain, mixture.experts))
        scaled = _scaled_by(value) if is_usual else None
        return ExpertsBranch(mixture, scaled, last) if scaled else None

    def divide(self, factors: Array) -> None:
        """Divide the last projection's inputs, and multiply the weights that read them."""
        channels.multiply(self.scaled, self.scaled.MATRIX, 1 / factors[:, None])
        self._scale_inputs(factors)

    def _scale_inputs(self, factors: Array) -> None:
        count, shape = self.last.count, shape_of(self.last.weight)
        each = from_array(factors.astype(np.float32).reshape(count, 1, -1))

        def scaled(weight: Weight) -> Weight:
            return (weight.reshape([count, -1, shape[1]]) * each).reshape(shape)

        channels.change(self.last, self.last.MATRIX, scaled)

    def split(self, chosen: Sequence[int]) -> Projection:
        """Gives the small projection that is now added to the mixture's result. It is exact.

        Thin experts make the chosen channels, each in a place of its own. So they can be mixed
        first, and one ordinary projection then serves for all.
        """
        count, mix, (*front, _) = self.last.count, self.mixture.mix, self.mixture.experts
        padded = np.resize(chosen, len(chosen) + -len(chosen) % MOST_CHANNELS)
        is_real = np.arange(len(padded), dtype=np.float32) < len(chosen)
        is_own = is_real & (padded // (self.width // count) == np.arange(count)[:, None])
        is_left = ~np.isin(np.arange(self.width), chosen)
        build, copies = Build.after(mix), dict[SSAValue, SSAValue]()
        for op in front:
            build.location, operands = op.location, [copies.get(x, x) for x in op.operands]
            if isinstance(op, IndexedProjection):
                rows = blocks.taken_rows(_weight(op), np.tile(padded, count).tolist())
                rows *= from_array(is_own.astype(np.float32).reshape(-1, 1))
                shape = (is_own.size, shape_of(op.weight)[1])
                operands[op.MATRIX] = llm.constant(build, rows, shape, name=named(op.weight))
                channels.multiply(op, op.MATRIX, is_left[:, None])
            copies[op.result] = copy_of(op, operands, build)
        build.location, outputs = mix.location, shape_of(mix.result)[-1]
        mixed = copy_of(mix, [copies[self.last.input], mix.shares], build)
        side_by_side = _weight(self.last).reshape([count, outputs, -1]).transpose([1, 0, 2])
        columns = Weight("take", (side_by_side.reshape([outputs, -1]), 1, tuple(padded.tolist())))
        columns *= from_array(is_real.astype(np.float32))
        weight = llm.constant(build, columns, (outputs, len(padded)), name=named(self.last.weight))
        self._scale_inputs(is_left)
        small = build(llm.LinearOp, mixed, weight, name=named(self.last.result))
        return add_beside(mix.result, small, build)


def _weight(op: IndexedProjection) -> Weight:
    weight = float_weight(op.weight)
    assert weight is not None
    return weight


def _scaled_by(value: SSAValue) -> IndexedProjection | None:
    op = value.owner
    if not value.has_one_use() or isinstance(op, IndexedProjection):
        return op if isinstance(op, IndexedProjection) and value.has_one_use() else None
    if not isinstance(op, PassesScale):
        return None
    found = (_scaled_by(op.operands[way[0]]) for way in op.scale_routes() if len(way) == 1)
    return next(filter(None, found), None)
