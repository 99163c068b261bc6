"""Lowers one function, op by op, to a list of QNN nodes."""

from __future__ import annotations

import math

import attrs
from xdsl.dialects.builtin import bf16
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.qnn.elements import CannotLowerError
from npuc.dialects.qnn.graph import Node, Role, Tensor
from npuc.dialects.qnn.ops import ConstantOp, NodeOp
from npuc.ir.diagnostics import Diagnostic
from npuc.ir.locations import at_op
from npuc.ir.rewriting import returned
from npuc.ir.tensors import element_of, is_static, shape_of
from npuc.ir.weights import Weight, from_array
from npuc.passes.htp.lowering.choices import Choices
from npuc.passes.htp.lowering.heads import find_heads
from npuc.passes.htp.lowering.rewriter import QnnRewriter, element, name_of


def rows_of(function: FuncOp) -> int:
    """How many rows the function's linear layers take at once."""
    linears = (op for op in function.body.ops if isinstance(op, llm.LinearOp))
    return min((math.prod(shape_of(op.input)[:-1]) for op in linears), default=1)


def context_of(function: FuncOp) -> int:
    """How many tokens the function's attention looks at."""
    return max(
        (
            shape_of(op.mask)[1] if isinstance(op, llm.CachedAttentionOp) else shape_of(op.key)[0]
            for op in function.body.ops
            if isinstance(op, llm.AttendingOp)
        ),
        default=0,
    )


class StoredWeights:
    """The expression for each constant's stored values, found once for all functions."""

    def __init__(self) -> None:
        self._known: dict[tuple[Weight, Attribute], Weight] = {}

    def of(self, op: llm.WeightOp) -> Weight:
        key = (op.weight, op.result.type)
        if key not in self._known:
            values = op.weight.read()
            wanted = (_dims(op.result), element(op.result).dtype.numpy)
            is_stored = (values.shape, values.dtype) == wanted
            try:
                stored = (
                    op.weight if is_stored else from_array(op.stored().reshape(_dims(op.result)))
                )
            except ValueError as error:
                raise CannotLowerError(str(error)) from None
            self._known[key] = stored
        return self._known[key]


def _dims(value: SSAValue) -> tuple[int, ...]:
    """QNN has no tensors of rank 0."""
    return shape_of(value) or (1,)


@attrs.frozen
class LoweredBody:
    """Each node comes with the op that it stands for."""

    inputs: list[Tensor]
    nodes: list[tuple[Node, Operation]]
    outputs: list[Tensor]
    failures: list[Diagnostic]


def lower_function(function: FuncOp, choices: Choices, stored: StoredWeights) -> LoweredBody:
    to, failures = QnnRewriter(function, choices), list[Diagnostic]()
    inputs = [to.tensor(name_of(x), shape_of(x), element(x), Role.INPUT) for x in function.args]
    to.tensors.update(zip(function.args, inputs, strict=True))
    ops = list(function.body.ops)[:-1]

    def record(op: Operation, error: CannotLowerError) -> None:
        reason, *remedies = error.args
        diagnostic = at_op(op, f"cannot lower {op.name} to the NPU: {reason}")
        failures.append(attrs.evolve(diagnostic, help=tuple(remedies)))
        # Stand-ins let the ops after this one be judged too.
        for result in op.results:
            to.tensors[result] = to.tensor(name_of(result), _dims(result), element(result))

    for op in ops:
        if any(element_of(value) == bf16 for value in (*op.operands, *op.results)):
            record(op, CannotLowerError("npuc does not lower bfloat16", "use f16 or f32"))
    # Constants come first, since a joined projection reads its partner's before their turn.
    for op in ops:
        if isinstance(op, llm.WeightOp):
            try:
                name, dims = name_of(op.result), _dims(op.result)
                to.tensors[op.result] = to.stored(name, stored.of(op), dims, element(op.result))
            except CannotLowerError as error:
                record(op, error)
    if failures:
        return LoweredBody(inputs, [], [], failures)

    to.heads = find_heads(to, ops)
    for op in ops:
        try:
            is_apart = any(llm.is_by_head(x) or x in to.by_slot for x in op.results)
            if not isinstance(op, llm.WeightOp) and not is_apart:
                _lower_op(to, op)
        except CannotLowerError as error:
            record(op, error)
    if failures:
        return LoweredBody(inputs, [], [], failures)
    outputs: list[Tensor] = []
    for value in returned(function).operands:
        outputs.append(_output(to, value, outputs))
    return LoweredBody(inputs, to.needed_for(outputs), outputs, failures)


def _exactly(to: QnnRewriter, value: SSAValue) -> Tensor:
    """The value with just its own type."""
    name = name_of(value)
    return to.reshape(to.cast(to.whole(value), element(value), name), shape_of(value), name)


def _lower_op(to: QnnRewriter, op: Operation) -> None:
    if not all(map(is_static, op.results)):
        raise CannotLowerError("its result has an open size", "run `specialize` first")
    if isinstance(op, NodeOp):
        operands = [_exactly(to, x) for x in op.operands]
        results = [to.tensor(name_of(x), shape_of(x), element(x)) for x in op.results]
        node = op.to_node(results[0].name, operands, results)
        to.origin = op
        to.append(attrs.evolve(node, source=None))
        to.tensors.update(zip(op.results, results, strict=True))
        return
    if isinstance(op, ConstantOp):
        name, data = name_of(op.result), op.value.data if op.value else None
        role = Role.ABSENT if op.option("absent") else Role.CONSTANT
        to.tensors[op.result] = to.tensor(name, shape_of(op.result), element(op.result), role, data)
        return
    to.lower(op)


def _output(to: QnnRewriter, value: SSAValue, others: list[Tensor]) -> Tensor:
    """The value as the result of a node of its own, since QNN gives a tensor only one role."""
    to.origin = value.owner if isinstance(value.owner, Operation) else to.origin
    tensor = _exactly(to, value)
    if tensor.role is not Role.INNER or tensor in others:
        copy = to.tensor(f"{name_of(value)}.copy", tensor.dims, element(value))
        return to.add("Reshape", [tensor], copy)
    return tensor
