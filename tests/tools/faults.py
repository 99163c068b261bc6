"""A plugin that plants faults, for the gate and `npuc diff` to find."""

import attrs

from npuc.passes.quant.channels import change
from npuc.passes.quant.constants import set_constant
from npuc.passes.quant.ranges import FULL, Range
from npuc.plugin import ModulePass, element_of, llm, module_path, qdq


def projection(module, path):
    return next(
        op for op in module.walk() if isinstance(op, llm.LinearOp) and module_path(op) == path
    )


class WrongScale(ModulePass):
    name = "wrong-scale"

    def apply(self, ctx, module):
        op = projection(module, "model.layers.1.mlp.up_proj")
        encoding = element_of(op.weight).encoding
        doubled = qdq.QuantizedType.of("s8", attrs.evolve(encoding, scales=encoding.scales * 2.0))
        set_constant(op, 1, llm.weight_of(op.weight), doubled)


class ClippedRange(ModulePass):
    name = "clipped-range"

    def apply(self, ctx, module):
        op = projection(module, "model.layers.0.self_attn.v_proj")
        Range.taken_from(op, FULL).widened(1 / 20).record(op, FULL)


class WrongRewrite(ModulePass):
    """It means to move a factor from one projection to the next, and forgets the second half."""

    name = "wrong-rewrite"

    def apply(self, ctx, module):
        change(projection(module, "model.layers.0.mlp.up_proj"), 1, lambda weight: weight * 3.0)
