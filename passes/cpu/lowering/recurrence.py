"""The ops that carry state. One that is bound to none starts from zeros."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from npuc.dialects import cpu, llm
from npuc.dialects.interfaces.state import Carrying
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import shape_of
from npuc.ir.weights import Weight
from npuc.passes.cpu.lowering.rewriter import CpuRewriter
from npuc.passes.quant.constants import float_weight
from npuc.passes.steps.marks import marks_of
from npuc.targets.lowering import lowering


def _varying_taps(op: llm.ConvolvingOp) -> str | None:
    return None if llm.weight_of(op.taps) else "the CPU convolves only with constant taps"


@lowering("cpu", llm.ConvolvingOp, unless=_varying_taps)
def lower_convolution(to: CpuRewriter, op: llm.ConvolvingOp) -> list[SSAValue]:
    weight, shape = float_weight(op.taps), shape_of(op.taps)[::-1]
    assert weight is not None
    taps = llm.constant(to.build, weight.transpose(), shape, name=op.taps.name_hint)
    return _carrying(to, cpu.ConvOp, op, [op.input, taps], counts=shape[0] - 1)


@lowering("cpu", llm.DeltaOp)
def lower_delta_rule(to: CpuRewriter, op: llm.DeltaOp) -> list[SSAValue]:
    options = {name: op.attributes[name] for name in ("epsilon", "levels") if name in op.attributes}
    return _carrying(to, cpu.DeltaRuleOp, op, op.operands[:7], counts=1, **options)


def _carrying(
    to: CpuRewriter,
    kind: type[Carrying],
    op: llm.ConvolvingOp | llm.DeltaOp,
    operands: Sequence[SSAValue],
    counts: int,
    **options: Any,
) -> list[SSAValue]:
    if isinstance(op, Carrying):
        past, kept = op.operands[-2:]
    else:
        past = llm.constant(to.build, Weight("full", (op.state_shape(), 0.0)), op.state_shape())
        kept = to.integers([*range(counts)])
    call = kind.create(
        operands=[*operands, past, kept],
        result_types=[op.result.type, past.type],
        attributes={name: to_attribute(each) for name, each in (options | marks_of(op)).items()},
    )
    to.build.insert(call)
    return list(call.results[: len(op.results)])
