"""Reading and replacing the constants that an op takes."""

import numpy as np
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from npuc.dialects import llm
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.interpreter import Context, run_op
from npuc.ir.locations import source_of
from npuc.ir.rewriting import Build
from npuc.ir.tensors import element_of, is_integer, is_quantized, shape_of, to_real
from npuc.ir.weights import Weight


def finite_values(constant: llm.WeightOp) -> Array:
    (stored,) = run_op(constant, [], Context())
    values = np.asarray(to_real(stored, constant.result), np.float32)
    return require_finite(constant, values, "value")


def require_finite(op: Operation, values: Array, role: str) -> Array:
    if not np.isfinite(values).all():
        message = f"cannot quantize {op.name}: its {role} holds infinities or NaNs"
        remedy = "check the weights; for a mask, use a finite value such as -100"
        raise InputError(Diagnostic(message, place=source_of(op), help=(remedy,)))
    return values


def float_weight(value: SSAValue | None) -> Weight | None:
    """The expression behind a float constant, with a single number spread to its shape."""
    if value is None or is_quantized(value) or is_integer(value):
        return None
    weight = llm.weight_of(value)
    if weight is not None and weight.function == "values":
        return weight * Weight("full", (shape_of(value), 1.0))
    return weight


def set_constant(
    op: Operation, index: int, weight: Weight, element: Attribute | None = None
) -> None:
    """Give `op` its own constant in place of that operand. Other users keep the old one."""
    old = op.operands[index]
    assert isinstance(old.owner, llm.WeightOp)
    build = Build(InsertPoint.before(old.owner), old.owner.location)
    element = element or element_of(old)
    op.operands[index] = llm.constant(build, weight, shape_of(old), element, old.name_hint)
    if old.first_use is None:
        Rewriter.erase_op(old.owner)
