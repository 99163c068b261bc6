"""A repair: the few huge channels of an MLP get a small MLP, and so scales, of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.gradients import Elementwise
from npuc.dialects.interfaces.quantization import Multiplies, Projection
from npuc.ir.graphs import users
from npuc.ir.ops import TensorOp
from npuc.ir.rewriting import Build, set_name
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight, from_array
from npuc.passes.quant import channels
from npuc.passes.quant.constants import float_weight
from npuc.passes.quant.precision import DEFAULT
from npuc.passes.quant.repairs import mark_as_helper

MOST_CHANNELS = 32
"""The small MLP is padded to this width, which is a tile of the NPU and a block of the CPU."""
_SUFFIX = "outliers"


@attrs.frozen
class Branch:
    """Projections, then elementwise ops that only other projections read."""

    ops: list[Elementwise | Projection]

    @property
    def values(self) -> list[SSAValue]:
        return [op.result for op in self.ops]

    @staticmethod
    def ending_in(value: SSAValue) -> Branch | None:
        if not isinstance(value.owner, Elementwise) or not channels.readers_of(value):
            return None
        found, waiting = dict[Elementwise | Projection, None](), [value]
        while waiting:
            op = (x := waiting.pop()).owner
            if float_weight(x) and math.prod(shape_of(x)) == 1:
                continue
            if shape_of(x) != shape_of(value) or not (
                isinstance(op, Elementwise) or channels.is_adjustable(op)
            ):
                return None
            if isinstance(op, Elementwise) and op not in found:
                waiting += op.operands
            found[op] = None
        if any(
            user not in found for op in found if op.result is not value for user in users(op.result)
        ):
            return None
        assert value.owner.parent is not None
        return Branch([op for op in value.owner.parent.ops if op in found])

    def split(self, chosen: Sequence[int]) -> dict[Projection, Projection]:
        """Gives the small projection that each reader now has beside it. It is exact."""
        hidden, spare = self.values[-1], -len(chosen) % MOST_CHANNELS
        indices = (*chosen, *[0] * spare)
        is_real = np.arange(len(indices), dtype=np.float32) < len(chosen)
        is_left = ~np.isin(np.arange(shape_of(hidden)[-1]), chosen)

        def divide(op: Operation, index: int, axis: int, build: Build) -> SSAValue:
            """The chosen channels of a constant, which are zeroed where they were."""
            old, weight = op.operands[index], float_weight(op.operands[index])
            assert weight is not None
            shape = [len(indices) if at == axis else size for at, size in enumerate(shape_of(old))]
            along = (-1, *[1] * (len(shape) - 1 - axis))
            taken = Weight("take", (weight, axis, indices))
            taken *= from_array(is_real.astype(np.float32).reshape(along))
            part = llm.constant(build, taken, shape, name=named(old))
            channels.multiply(op, index, is_left.reshape(along))
            return part

        copies: dict[SSAValue, SSAValue] = {}
        for op in self.ops:
            build = Build.before(self.ops[-1])
            build.location = op.location
            if isinstance(op, Projection):
                constants = [divide(op, at, 0, build) for at in range(1, len(op.operands))]
                copies[op.result] = copy_of(op, [op.input, *constants], build)
            else:
                copies[op.result] = copy_of(op, [copies.get(x, x) for x in op.operands], build)
        small = {}
        for reader in channels.readers_of(hidden):
            build = Build.after(reader)
            part = copy_of(reader, [copies[hidden], divide(reader, 1, 1, build)], build)
            small[reader] = add_beside(reader.result, part, build)
        return small


def add_beside(main: SSAValue, part: SSAValue, build: Build) -> Projection:
    """Have all that read `main` read its sum with a small projection's result."""
    uses, name = list(main.uses), main.name_hint and f"{main.name_hint}.sum"
    total = build(llm.AddOp, main, part, name=name)
    for use in uses:
        use.operation.operands[use.index] = total
    assert isinstance(part.owner, Projection)
    mark_as_helper(part)
    return part.owner


def named(value: SSAValue) -> str | None:
    return value.name_hint and f"{value.name_hint}.{_SUFFIX}"


def copy_of(op: TensorOp, operands: list[SSAValue], build: Build) -> SSAValue:
    options = {key: value for key, value in op.attributes.items() if "." not in key}
    copy = build.insert(type(op).make(*operands, **options))  # type: ignore[arg-type]
    if isinstance(copy, Multiplies):
        DEFAULT.assign(copy)
    set_name(copy.result, named(op.result))
    mark_as_helper(copy.result)
    return copy.result
