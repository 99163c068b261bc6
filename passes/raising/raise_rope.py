"""`raise-rope`: rotary position embedding, however it is written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from npuc.dialects import llm
from npuc.dialects.model import ports
from npuc.dialects.model.entries import argument
from npuc.dialects.step.ops import RopeTableOp
from npuc.ir.graphs import users
from npuc.ir.rewriting import Build
from npuc.ir.tensors import OPEN, shape_of, tensor
from npuc.ir.weights import from_array
from npuc.passes.patterns.rewrite import Match, apply_rewrites
from npuc.passes.patterns.terms import Ops, Term
from npuc.passes.raising.raising import Raising, reshaped
from npuc.passes.raising.rotations import Region, Rotation


@dataclass(frozen=True)
class RaiseRopePass(ModulePass):
    """Turns sums of a head's elements times functions of the position into `llm.rope`.

    It runs the ops to see what they do, so it takes any spelling: pairs that are halves apart or
    neighbours, all of a head or a part, and cosines from `step.rope_table` or from a stored table.
    Elements that don't turn get a frequency of zero. Where the pairs are not halves apart, an
    `llm.take` reorders them, which `fold-into-weights` then removes.

    ```mlir
    %straight = llm.mul %x, %cosines : tensor<?x2x4xf32>
    %crossed = llm.mul %swapped_and_negated, %sines : tensor<?x2x4xf32>
    %y = llm.add %straight, %crossed : tensor<?x2x4xf32>
    // becomes
    %y = llm.rope %x, %cos, %sin : tensor<?x2x4xf32>
    ```
    """

    name = "raise-rope"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rewrites(op, [RaiseRope()])


class RaiseRope(Raising):
    roots = (llm.AddOp, llm.SubOp, llm.ConcatOp)
    region: Region | None
    rotation: Rotation | str

    def pattern(self, op: Ops, first: Any, second: Any) -> Term:
        return op.add(first, second) | op.sub(first, second) | op.concat(first, second, ...)

    def considers(self, root: Operation) -> bool:
        function = root.parent_op()
        if not (super().considers(root) and isinstance(function, FuncOp)):
            return False
        positions = argument(function, ports.Positions)
        self.region = Region.ending_in(root.results[0], positions) if positions else None
        return self.region is not None

    def check(self, match: Match) -> str | None:
        assert self.region is not None
        self.rotation = self.region.rotation()
        return self.rotation if isinstance(self.rotation, str) else None

    def replacement(self, build: Build, match: Match) -> SSAValue:
        region, rotation = self.region, self.rotation
        assert region is not None
        assert isinstance(rotation, Rotation)
        size, gains = len(rotation.order), rotation.gains.astype(np.float32)
        heads = int(np.prod(shape_of(region.source)[1:])) // size
        x = llm.take(build, reshaped(build, region.source, (OPEN, heads, size)), 2, rotation.order)
        if (gains != 1).any():
            gains = gains if np.ptp(gains) else gains[0, ...]
            x = build(llm.MulOp, x, llm.constant(build, from_array(gains), gains.shape))
        y = build(llm.RopeOp, x, *_table(region, rotation.frequencies.tolist(), match.root))
        return reshaped(build, llm.take(build, y, 2, rotation.restored), shape_of(match.result))


def _table(region: Region, frequencies: list[float], user: Operation) -> tuple[SSAValue, ...]:
    for op in users(region.positions):
        if isinstance(op, RopeTableOp) and op.is_before_in_block(user):
            stated = np.array(op.option("frequencies"), np.float32)
            if stated.tolist() == frequencies:
                return op.results
    assert user.parent is not None
    reader = next(op for op in region.ops if region.positions in op.operands)
    half = tensor([OPEN, len(frequencies)])
    table = RopeTableOp.make(region.positions, types=[half, half], frequencies=frequencies)
    return Build(InsertPoint.at_start(user.parent), reader.location).insert(table).results
