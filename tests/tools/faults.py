"""A plugin that plants faults, for the gate and `npuc diff` to find."""

from dataclasses import dataclass

import attrs
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, operand_def

from npuc.ir.weights import Weight
from npuc.passes.quant.channels import change
from npuc.passes.quant.constants import set_constant
from npuc.passes.quant.ranges import FULL, Range
from npuc.plugin import Build, ModulePass, TensorOp, element_of, functions, llm, module_path, qdq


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


class SwapExperts(ModulePass):
    """A router gives two experts each other's scores."""

    name = "swap-experts"

    def apply(self, ctx, module):
        op = projection(module, "model.layers.1.block_sparse_moe.router")
        swapped = Weight("take", (llm.weight_of(op.weight), 0, (2, 1, 0, *range(3, 8))))
        set_constant(op, 1, swapped, element_of(op.weight))


class WrongRewrite(ModulePass):
    """It means to move a factor from one projection to the next, and forgets the second half."""

    name = "wrong-rewrite"

    def apply(self, ctx, module):
        change(projection(module, "model.layers.0.mlp.up_proj"), 1, lambda weight: weight * 3.0)


class SwapOperands(ModulePass):
    name = "swap-operands"

    def apply(self, ctx, module):
        for op in module.walk():
            if isinstance(op, llm.SwiGluOp):
                op.operands = tuple(op.operands)[::-1]


class SwapOnPurpose(SwapOperands):
    name = "swap-on-purpose"
    changes_model = True


@irdl_op_definition
class TimesOp(TensorOp):
    name = "faulty.times"
    input = operand_def()

    def evaluate(self, x):
        return x * self.option("factor")

    def expand(self, build):
        """Right only for a factor of 2."""
        return build(llm.AddOp, self.input, self.input)


FAULTY = Dialect("faulty", [TimesOp])


@dataclass(frozen=True)
class ScaleLogits(ModulePass):
    name = "scale-logits"
    changes_model = True
    factor: float

    def apply(self, ctx, module):
        end = next(functions(module)).get_return_op()
        end.operands[0] = Build.before(end)(TimesOp, end.operands[0], factor=self.factor)


@dataclass(frozen=True)
class SetWindow(ModulePass):
    """It shows only once a text is longer than this window, or than the model's own."""

    name = "set-window"
    size: int

    def apply(self, ctx, module):
        for op in module.walk():
            if isinstance(op, llm.AttentionOp):
                op.attributes["window"] = IntegerAttr(self.size, 64)
