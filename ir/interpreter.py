"""Running IR in NumPy. A quantized tensor's value is its integer codes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.locations import source_of
from npuc.ir.tensors import agree, describe, shape_of


@attrs.define
class Context:
    """What ops may use beyond their operands."""

    on_result: Callable[[SSAValue, Array], None] | None = None
    """Sees each result as it is computed."""
    on_inner: Callable[[Operation, str, Array], None] | None = None
    """Sees the real values of the tensors inside a composite op, such as attention's scores."""
    host: Any = None
    """The `step` dialect's rows and KV cache, while a step runs."""


class Runnable(ABC):
    """An op with NumPy semantics."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        """The results' values, given the operands'."""


def _failure(op: Operation, message: str, *remedies: str) -> InputError:
    return InputError(Diagnostic(f"{op.name} {message}", place=source_of(op), help=remedies))


def run_op(op: Operation, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
    """Run one op, and check that its results have the shapes that it declares."""
    if not isinstance(op, Runnable):
        raise _failure(op, "has no NumPy semantics", "derive it from TensorOp and add `evaluate`")
    try:
        with np.errstate(all="ignore"):
            results = op.run(inputs, context)
    except (ValueError, IndexError) as error:
        raise _failure(op, f"cannot run: {error}") from error
    for result, value in zip(op.results, results, strict=True):
        if not agree(value.shape, shape_of(result)):
            raise _failure(op, f"gave shape {describe(value.shape)}, but its type is {result.type}")
        if context.on_result:
            context.on_result(result, value)
    return results


def run_function(
    function: FuncOp, arguments: Sequence[Array], context: Context | None = None
) -> list[Array]:
    """The function's results. Values are dropped after their last use, weights included."""
    context = context or Context()
    block = function.body.block
    values: dict[SSAValue, Array] = dict(zip(block.args, arguments, strict=True))
    last_user = {operand: op for op in block.ops for operand in op.operands}
    for op in block.ops:
        inputs = [values[operand] for operand in op.operands]
        if isinstance(op, ReturnOp):
            return inputs
        results = zip(op.results, run_op(op, inputs, context), strict=True)
        values.update((result, value) for result, value in results if result in last_user)
        for operand in op.operands:
            if last_user[operand] is op:
                values.pop(operand, None)
    raise _failure(function, "does not end with func.return")
