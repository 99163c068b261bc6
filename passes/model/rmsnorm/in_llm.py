"""RMSNorm's primitives, and the fused op, in the `llm` dialect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.ir.rewriting import Build
from npuc.ir.tensors import element_of, is_integer, is_quantized, shape_of
from npuc.passes.model.rmsnorm.matching import Norm, Reading

_PRIMITIVES = (
    *(llm.AddOp, llm.MulOp, llm.DivOp, llm.PowOp, llm.SqrtOp, llm.RsqrtOp),
    *(llm.MeanOp, llm.SumOp, llm.CastOp, llm.ReshapeOp),
)


class LlmReading(Reading):
    def kind(self, op: Operation) -> str | None:
        if not isinstance(op, _PRIMITIVES) or is_integer(op.result):
            return None
        return None if is_integer(op.operands[0]) and op.name == "llm.cast" else op.name[4:]

    def axes(self, reduction: Operation) -> Sequence[int]:
        assert isinstance(reduction, llm.ReductionOp)
        return [reduction.along]

    def is_scalar(self, value: SSAValue) -> bool:
        weight = llm.weight_of(value)
        if weight is None:
            return False
        # Only what is written in the text is read to find out.
        is_small = set(shape_of(value)) <= {1} or weight.function in ("values", "full")
        return is_small and np.ptp(weight.read()) == 0

    def scalar(self, value: SSAValue, usual: float | None) -> float | None:
        assert isinstance(value.owner, llm.WeightOp)
        if is_quantized(value) or element_of(value) not in (f32, f64):
            return float(value.owner.read().flat[0])
        # The shortest decimal, so that an epsilon of 1e-05 stays that.
        return float(str(value.owner.weight.read().flat[0]))

    def keeps_values(self, cast: Operation) -> bool:
        before, after = element_of(cast.operands[0]), element_of(cast.results[0])
        return after in (before, f64) or (after == f32 and before != f64)

    def fuse(self, norm: Norm) -> SSAValue:
        last = norm.ops[-1]
        build = Build.before(last)
        weight = [self._as_vector(norm.weight, build)] if norm.weight else []
        element = element_of(last.results[0])
        settings: dict[str, Any] = {**last.attributes, "epsilon": float(norm.epsilon)}
        return build(llm.RmsNormOp, norm.input, *weight, element=element, **settings)

    def _as_vector(self, value: SSAValue, build: Build) -> SSAValue:
        while isinstance(op := value.owner, llm.CastOp | llm.ReshapeOp):
            same_type = element_of(op.input) == element_of(value)
            lossless = same_type or (self.kind(op) == "cast" and self.keeps_values(op))
            if not lossless or shape_of(op.input)[-1:] != shape_of(value)[-1:]:
                break
            value = op.input
        shape = shape_of(value)
        if len(shape) == 1:
            return value
        weight = llm.weight_of(value)
        if weight is None or is_quantized(value):
            return build(llm.ReshapeOp, value, shape=shape[-1:])
        fills = weight.function == "values" and not isinstance(weight.arguments[1], tuple)
        vector = weight if fills else weight.reshape(shape[-1:])
        return llm.constant(build, vector, shape[-1:], element_of(value), value.name_hint)
