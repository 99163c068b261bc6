"""Finding a mixture of experts by its data flow, and the router that chooses for it."""

from __future__ import annotations

import math
from collections.abc import Iterable

import attrs
from xdsl.ir import Operation, SSAValue

from npuc.dialects.interfaces.gradients import Elementwise
from npuc.dialects.interfaces.quantization import HasMatrix, IndexedProjection
from npuc.dialects.interfaces.structure import Chooses, Mixes
from npuc.dialects.llm.primitives import ReshapeOp
from npuc.dialects.llm.weight import weight_of
from npuc.ir.graphs import users
from npuc.ir.ops import TensorOp
from npuc.ir.tensors import shape_of

_MOST_STEPS_OF_A_ROUTER = 6


@attrs.frozen
class Mixture:
    """Indexed projections with one set of indices, elementwise ops between them, and their mix.

    Nothing else reads what they compute, so a target may compute it an expert at a time.
    """

    experts: tuple[TensorOp, ...]
    """The ops that each expert runs, in order."""
    mix: Mixes

    @property
    def ops(self) -> tuple[TensorOp, ...]:
        return (*self.experts, self.mix)

    @property
    def projections(self) -> list[IndexedProjection]:
        return [op for op in self.experts if isinstance(op, IndexedProjection)]

    @property
    def indices(self) -> SSAValue:
        return self.projections[0].indices

    @property
    def count(self) -> int:
        return self.projections[0].count

    def most_chosen(self, rows: int) -> int:
        """How many experts so many rows can choose between them."""
        return min(self.count, rows * shape_of(self.indices)[1])

    def weights_of(self, experts: int) -> int:
        """How many so many experts have."""
        every = sum(math.prod(shape_of(op.weight)) for op in self.projections)
        return every * experts // self.count

    @staticmethod
    def ending_in(mix: Mixes) -> Mixture | None:
        found: dict[TensorOp, None] = {}

        def is_experts(value: SSAValue) -> bool:
            op = value.owner
            if not isinstance(op, TensorOp) or (sources := _by_slot(op)) is None:
                return False
            if op not in found and not all(map(is_experts, sources)):
                return False
            found[op] = None
            return True

        if not is_experts(mix.input):
            return None
        mixture = Mixture(tuple(found), mix)
        readers = {user for op in found for user in users(op.result)}
        choices = {(op.indices, op.count) for op in mixture.projections}
        return mixture if len(choices) == 1 and readers <= {*mixture.ops} else None

    @staticmethod
    def around(op: Operation) -> Mixture | None:
        last: Operation | None = op
        while isinstance(last, TensorOp) and _by_slot(last) is not None:
            last = next(users(last.result), None)
        mixture = Mixture.ending_in(last) if isinstance(last, Mixes) else None
        return mixture if mixture and op in mixture.ops else None


def mixtures_in(ops: Iterable[Operation]) -> list[Mixture]:
    return [found for op in ops if isinstance(op, Mixes) and (found := Mixture.ending_in(op))]


def idle_weights(ops: Iterable[Operation]) -> int:
    """How many belong to the experts that a token does not choose."""
    return sum(each.weights_of(each.count - each.most_chosen(1)) for each in mixtures_in(ops))


def _by_slot(op: TensorOp) -> list[SSAValue] | None:
    """Its operands that hold something for each slot, if one expert could run it alone."""
    if isinstance(op, IndexedProjection):
        return [op.input] * (len(shape_of(op.input)) == 3) if weight_of(op.weight) else None
    shape = shape_of(op.result)
    if isinstance(op, ReshapeOp):
        return [op.input] if shape[-1:] == shape_of(op.input)[-1:] else None
    varying = [x for x in op.operands if not (weight_of(x) and shape_of(x) in ((), shape[-1:]))]
    is_alike = isinstance(op, Elementwise) and {*map(shape_of, varying)} == {shape}
    return varying if is_alike else None


def is_router(op: Operation) -> bool:
    """Whether its results are, or become without another matrix, the scores of a choice."""

    def is_score(value: SSAValue, steps: int) -> bool:
        return steps > 0 and any(
            isinstance(user, Chooses)
            or (
                isinstance(user, TensorOp)
                and not isinstance(user, HasMatrix)
                and shape_of(user.result)[-1:] == shape_of(value)[-1:]
                and is_score(user.result, steps - 1)
            )
            for user in users(value)
        )

    return isinstance(op, HasMatrix) and is_score(op.result, _MOST_STEPS_OF_A_ROUTER)
