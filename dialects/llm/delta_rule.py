"""Gated DeltaNet's recurrence, before and after it is bound to its state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import attrs
import numpy as np
from xdsl.dialects.builtin import ArrayAttr, FloatAttr, IntegerAttr, f32
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, result_def

from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.interfaces.linearity import PassesScale
from npuc.dialects.interfaces.quantization import HasEncodings, OperandRole
from npuc.dialects.interfaces.state import Carried, Carrying, Levelled, Recurrent
from npuc.dialects.interfaces.structure import Product
from npuc.dialects.llm.layers import by_last_axis, expect_axes, expect_shape
from npuc.dialects.llm.primitives import sigmoid
from npuc.dialects.qdq import QuantizedType, per_tensor
from npuc.ir.arrays import Array
from npuc.ir.interpreter import Context
from npuc.ir.ops import PlainOp, require
from npuc.ir.rewriting import Build
from npuc.ir.syntax import to_attribute
from npuc.ir.tensors import OPEN, Shape, from_real, shape_of

UNIT_EPSILON = 1e-6
"""Added to the square of a query's or a key's length, before it is divided by that length."""
MOST_ROWS_IN_TURN = 16
"""Up to this many rows, a step must round each as a step of one row would, for drafts' sake."""
_VALUES_OVER_MEMORY = 4.0


def memory_shape(op: PlainOp) -> Shape:
    """Checks the operands and attributes that every form of the rule has."""
    query, key, value, strength, pace, log_rates, gain = op.operands[:7]
    rows, key_heads, key_size = expect_axes("keys", key, "rows", "key_heads", "key_size")
    _, heads, size = expect_axes("values", value, "rows", "heads", "size")
    require(OPEN not in (key_heads, key_size, heads, size), "only the rows can be open")
    require(heads % key_heads == 0, f"{heads} heads do not divide among {key_heads} key heads")
    expect_shape("query", query, shape_of(key))
    expect_shape("values", value, (rows, heads, size))
    expect_shape("strength", strength, (rows, heads))
    expect_shape("pace", pace, (rows, heads))
    expect_shape("log rates", log_rates, (heads,))
    expect_shape("gain", gain, (size,))
    require(op.option("epsilon") > 0, "epsilon must be positive")
    levels = op.option("levels", [1] * heads)
    require(len(levels) == heads and min(levels) > 0, f"levels must be {heads} positive numbers")
    return (heads, key_size, size)


def levels_of(op: PlainOp) -> Array:
    return np.array(op.option("levels", [1] * shape_of(op.operands[2])[1]), np.float32)


def _reach(x: Array, epsilon: float | Array) -> Array:
    """One over the length of each vector."""
    return np.asarray((np.square(x).sum(-1, keepdims=True) + epsilon) ** -0.5)


@attrs.frozen
class Rule:
    """The op's real operands as the recurrence takes them: each is `[rows, heads, ·]`."""

    query: Array
    key: Array
    value: Array
    strength: Array
    retention: Array
    gain: Array
    floor: Array
    """Each head's epsilon, for the sum of the squares of what it reads."""

    @staticmethod
    def of(op: PlainOp, inputs: Sequence[Array]) -> Rule:
        query, key, value, strength, pace, log_rates, gain = inputs[:7]
        group, levels = value.shape[1] // key.shape[1], levels_of(op)[:, None]
        query, key = ((x * _reach(x, UNIT_EPSILON)).repeat(group, 1) for x in (query, key))
        retention = np.exp(-np.exp(log_rates) * np.logaddexp(0, pace))
        return Rule(
            query,
            key,
            value / levels,
            sigmoid(strength)[..., None],
            retention[..., None],
            gain * len(gain) ** 0.5,
            op.option("epsilon") * key.shape[2] * len(gain) / levels**2,
        )

    def empty(self) -> Array:
        return np.zeros((*self.key.shape[1:], self.value.shape[2]), self.value.dtype)

    def steps(self, memory: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each row: what its key recalls, what it writes, and the memory after it."""
        for row, key in enumerate(self.key):
            recalled = (key[:, None] @ memory)[:, 0]
            written = self.strength[row] * (self.value[row] - self.retention[row] * recalled)
            memory = memory * self.retention[row, :, None]
            memory += np.einsum("hk,hv->hkv", key, written)
            yield recalled, written, memory

    def run(
        self, past: Array, kept: int, show: Callable[[str, Array], None] | None = None
    ) -> list[Array]:
        """The result, and the memory after `kept` rows. Each tensor shown has heads second."""
        recalls, writes, reads = (np.empty_like(self.value) for _ in range(3))
        carried, peaks = past, np.zeros_like(self.strength)
        for row, (recalls[row], writes[row], memory) in enumerate(self.steps(past)):
            reads[row] = (self.query[row, :, None] @ memory)[:, 0]
            carried = memory if row < kept else carried
            if show:
                peaks[row, :, 0] = np.maximum(memory.max((1, 2)), -memory.min((1, 2)))
        if show:
            show("memory", peaks)
            show("values", np.concatenate([self.value, recalls, self.value - recalls]))
            show("writes", np.concatenate([writes, self.strength * self.value]))
            show("reads", np.concatenate([reads, recalls]))
        return [reads * _reach(reads, self.floor) * self.gain, carried]


class DeltaOp(Product, HasEncodings):
    """What both forms of the delta rule share."""

    INNER_TENSORS: ClassVar = ("memory", "values", "writes", "reads")
    query = operand_def()
    key = operand_def()
    value = operand_def()
    strength = operand_def()
    pace = operand_def()
    log_rates = operand_def()
    gain = operand_def()
    epsilon = attr_def(FloatAttr)
    layer = opt_attr_def(IntegerAttr)
    levels = opt_attr_def(ArrayAttr[FloatAttr])
    memory = opt_attr_def(QuantizedType)
    values = opt_attr_def(QuantizedType)
    writes = opt_attr_def(QuantizedType)
    reads = opt_attr_def(QuantizedType)
    memory_range = opt_attr_def(ArrayAttr[FloatAttr])
    values_range = opt_attr_def(ArrayAttr[FloatAttr])
    writes_range = opt_attr_def(ArrayAttr[FloatAttr])
    reads_range = opt_attr_def(ArrayAttr[FloatAttr])

    def state_shape(self) -> Shape:
        return memory_shape(self)

    def result_shape(self) -> Shape:
        self.state_shape()
        return shape_of(self.value)

    def operand_role(self, index: int) -> OperandRole:
        return OperandRole.SIGNED if index < 2 else OperandRole.PLAIN


@irdl_op_definition
class DeltaRuleOp(DeltaOp, Recurrent, Levelled, PassesScale, Differentiable):
    """Gated DeltaNet: each head has a matrix S that every row fades, corrects and then reads.

    Queries and keys are `[rows, key_heads, key_size]`, and are scaled to length 1. Values are
    `[rows, heads, size]`. `strength` and `pace` are `[rows, heads]`. From S = 0, each row does:

    1. S ← S × exp(−exp(log_rate) × softplus(pace))
    2. S ← S + sigmoid(strength) × key ⊗ (value − key · S)
    3. result = RMSNorm(query · S / √key_size) × gain, with `epsilon`

    Each head's S is held in units of its entry in `levels`, which changes no result. `memory`,
    `values`, `writes` and `reads` are the quantized types, in those units, of S and of the vectors
    that go into it and come out of it.

    ```mlir
    %y = llm.delta_rule %query, %key, %value, %strength, %pace, %log_rates, %gain
        {epsilon = 1.0e-06, layer = 0} : tensor<?x2x4xf32>
    ```
    """

    name = "llm.delta_rule"

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        def show(name: str, values: Array) -> None:
            if context.on_inner:
                context.on_inner(self, name, values)

        rule = Rule.of(self, self.real_operands(inputs))
        result, _ = rule.run(rule.empty(), 0, show if context.on_inner else None)
        return [from_real(result, self.result)]

    def level(self, peaks: dict[str, Array]) -> None:
        # Below the last of these, epsilon drowns all that a head reads.
        least = 2 * (self.option("epsilon") * self.state_shape()[1]) ** 0.5
        sizes = np.maximum(peaks["memory"], peaks["values"] / _VALUES_OVER_MEMORY)
        levels = np.maximum(sizes * levels_of(self), least)
        self.attributes["levels"] = to_attribute([float(f"{each:.4g}") for each in levels])

    def gradients(self, gradient: Array, *inputs: Array) -> Sequence[Array]:
        rule = Rule.of(self, inputs)
        recalls, writes, memories = zip(*rule.steps(rule.empty()), strict=True)
        to_query, to_key, to_written = map(np.empty_like, (rule.query, rule.key, rule.value))
        to_memory, to_retention = rule.empty(), np.empty_like(rule.retention)
        for row in reversed(range(len(gradient))):
            query, key, retention = rule.query[row], rule.key[row], rule.retention[row]
            earlier = memories[row - 1] if row else rule.empty()
            read = (query[:, None] @ memories[row])[:, 0]
            to_read = _through_unit(gradient[row] * rule.gain, read, rule.floor)
            to_query[row] = (memories[row] @ to_read[..., None])[..., 0]
            to_memory += query[..., None] * to_read[:, None]
            to_written[row] = (key[:, None] @ to_memory)[:, 0]
            to_value = to_written[row] * rule.strength[row]
            to_key[row] = (to_memory @ writes[row][..., None])[..., 0]
            to_key[row] -= retention * (earlier @ to_value[..., None])[..., 0]
            to_memory -= key[..., None] * to_value[:, None]
            to_retention[row, :, 0] = (to_memory * earlier).sum((1, 2))
            to_memory *= retention[..., None]
        errors = rule.value - rule.retention * np.array(recalls)
        by_key_head = (*inputs[1].shape[:2], -1, inputs[1].shape[2])
        return [
            _through_unit(to_query.reshape(by_key_head).sum(2), inputs[0], UNIT_EPSILON),
            _through_unit(to_key.reshape(by_key_head).sum(2), inputs[1], UNIT_EPSILON),
            to_written * rule.strength / levels_of(self)[:, None],
            (to_written * errors * rule.strength * (1 - rule.strength)).sum(2),
            -(to_retention * rule.retention)[..., 0] * np.exp(inputs[5]) * sigmoid(inputs[4]),
        ]

    def scale_routes(self) -> Sequence[Sequence[int]]:
        return [(6,)]

    def operand_factors(self, index: int, factors: Array) -> Array:
        return by_last_axis(factors)

    def tied(self, sizes: Array) -> Array:
        return np.broadcast_to(by_last_axis(sizes), sizes.shape)

    def state(self) -> Carried:
        if self.memory is None:
            return Carried("memory", self.state_shape(), f32)
        ends = self.memory.to_real(np.array([0, np.iinfo(self.memory.storage).max]))
        scale = float(np.abs(ends).max()) / (2**15 - 1)
        return Carried("memory", self.state_shape(), per_tensor("u16", scale, -(2**15)))

    def bound(self, build: Build, past: SSAValue, kept: SSAValue) -> Sequence[SSAValue]:
        return build.insert(CarriedDeltaRuleOp.in_place_of(self, past, kept)).results


@irdl_op_definition
class CarriedDeltaRuleOp(DeltaOp, Carrying):
    """`llm.delta_rule` from the matrices in `past`, which is `[heads, key_size, size]`.

    Its second result is those matrices after as many rows as `kept` says.

    ```mlir
    %y, %next = llm.carried_delta_rule %query, %key, %value, %strength, %pace, %log_rates, %gain,
        %past, %kept {epsilon = 1.0e-06} : tensor<?x2x4xf32>, tensor<2x4x4xf32>
    ```
    """

    name = "llm.carried_delta_rule"
    # xDSL puts a subclass's operands before its base's, so these are named again to stay first.
    query = operand_def()
    key = operand_def()
    value = operand_def()
    strength = operand_def()
    pace = operand_def()
    log_rates = operand_def()
    gain = operand_def()
    past = operand_def()
    kept = operand_def()
    result = result_def()
    carried = result_def()

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        *operands, past, kept = self.real_operands(inputs)
        results = Rule.of(self, operands).run(past, int(kept[0]))
        return [from_real(*pair) for pair in zip(results, self.results, strict=True)]


def _through_unit(gradient: Array, x: Array, epsilon: float | Array) -> Array:
    """The gradient of x, given that of x over its length."""
    reach = _reach(x, epsilon)
    return np.asarray(reach * (gradient - x * reach**2 * (gradient * x).sum(-1, keepdims=True)))
