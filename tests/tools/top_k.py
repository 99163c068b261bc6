"""A plugin whose op has two results: the largest elements of each row, and their indices."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, f32

from npuc.plugin import (
    Build,
    Dialect,
    ModulePass,
    MovesCodes,
    RowWise,
    attr_def,
    from_array,
    irdl_op_definition,
    llm,
    lowering,
    operand_def,
    qnn,
    require,
    result_def,
    shape_of,
    users,
)

_HUGE = 1e30


@irdl_op_definition
class TopKOp(MovesCodes, RowWise):
    """The `k` largest elements along the last axis, largest first. Of equals, the earlier wins."""

    name = "demo.top_k"
    INDICES: ClassVar = ("indices",)
    input = operand_def()
    k = attr_def(IntegerAttr)
    result = result_def()
    indices = result_def()

    def result_shape(self):
        *rows, width = shape_of(self.input)
        require(0 < self.option("k") <= width, f"k must be from 1 to {width}")
        return (*rows, self.option("k"))

    def evaluate(self, x):
        indices = np.argsort(-x, kind="stable")[..., : self.option("k")]
        return np.take_along_axis(x, indices, -1), indices


DEMO = Dialect("demo", [TopKOp])


@lowering("npu", TopKOp)
def top_k_on_the_npu(to, op):
    x = to.rows(op.input)
    elements = [qnn.Element.of(x), to.element(op.indices)]
    return to.compute_all("TopK", [x], to.name, elements, k=op.option("k"))


@lowering("cpu", TopKOp)
def top_k_on_the_cpu(to, op):
    """Take the largest element `k` times, and each time put it out of reach."""
    x, width = op.input, shape_of(op.input)[-1]
    axis, one = len(shape_of(x)) - 1, to.number(1)
    places_left = llm.constant(to.build, from_array(np.float32(range(width, 0, -1))), [width])

    def matches(elements, largest):
        gaps = to(llm.MulOp, to(llm.SubOp, largest, elements), to.number(_HUGE))
        return to(llm.MaximumOp, to(llm.SubOp, one, gaps), to.number(0))

    values, indices = [], []
    for _ in range(op.option("k")):
        values.append(to(llm.MaxOp, x, axis=axis))
        ranks = to(llm.MulOp, matches(x, values[-1]), places_left)
        first = to(llm.MaxOp, ranks, axis=axis)
        indices.append(to(llm.SubOp, to.number(width), first))
        x = to(llm.SubOp, x, to(llm.MulOp, matches(ranks, first), to.number(_HUGE)))
    return [to(llm.ConcatOp, *parts, axis=axis) for parts in (values, indices)]


@dataclass(frozen=True)
class ScaleByLargest(ModulePass):
    """Makes the first MLP's result depend on both results of a `demo.top_k` of its input."""

    name = "scale-by-largest"
    run_before = "expand-ops"
    changes_model = True

    def apply(self, ctx, module):
        gated = next(op for op in module.walk() if isinstance(op, llm.SwiGluOp))
        (down,) = users(gated.result)
        build, width = Build.before(down), shape_of(gated.result)[-1]
        values, indices = build.results(TopKOp, gated.result, k=3)
        share = llm.constant(build, from_array(np.float32([0.5 / width])), [1])
        places = build(llm.MulOp, build(llm.CastOp, indices, element=f32), share)
        factors = build(llm.MeanOp, build(llm.AddOp, values, places), axis=1)
        down.operands[0] = build(llm.MulOp, gated.result, build(llm.SigmoidOp, factors))
