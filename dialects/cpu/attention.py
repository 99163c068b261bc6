"""The kernels that know of steps: their tree of rows, their cache, and the rows that are wanted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import BoolAttr, FloatAttr, IntegerAttr, StringAttr, i32
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, var_operand_def

from npuc.dialects.cpu.base import KernelOp, RowOp, expect_floats, expect_one_encoding
from npuc.dialects.llm.layers import expect_axes, expect_shape
from npuc.dialects.llm.primitives import softmax
from npuc.ir.arrays import Array
from npuc.ir.ops import TensorOp, require
from npuc.ir.tensors import Shape, element_of, shape_of


def _expect_integers(role: str, value: SSAValue, count: int) -> None:
    expect_shape(role, value, (count,))
    require(element_of(value) == i32, f"the {role} must be i32")


@irdl_op_definition
class CacheEntriesOp(RowOp, TensorOp):
    """`[rows, kv_heads, size]` in the cache's type and layout.

    `holds` is "key", for `[kv_heads, size, rows]`, or "value", for `[kv_heads, rows, size]`.

    ```mlir
    %new_keys = cpu.cache_entries %key {holds = "key"} : tensor<1x4x4xf16>
    ```
    """

    name = "cpu.cache_entries"
    STRIDED: ClassVar = (0,)
    STORED: ClassVar = ()
    NAMED_BY: ClassVar = "holds"
    ORDERS: ClassVar = {"key": (1, 2, 0), "value": (1, 0, 2)}
    input = operand_def()
    holds = attr_def(StringAttr)

    def result_shape(self) -> Shape:
        require(self.holds.data in self.ORDERS, 'holds must be "key" or "value"')
        expect_one_encoding(self.input, self.result)
        shape = expect_axes("operand", self.input, "rows", "kv_heads", "size")
        return tuple(shape[axis] for axis in self.ORDERS[self.holds.data])

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.ORDERS[self.holds.data])


class _AttendingOp(KernelOp, TensorOp):
    STRIDED: ClassVar = (0,)
    scale = attr_def(FloatAttr)
    soft_cap = opt_attr_def(FloatAttr)

    def _query_shape(self, tokens: int) -> Shape:
        """Checks the query against the keys and values after it, which are of so many tokens."""
        query, keys, values = self.operands[:3]
        _, heads, size = shape = expect_axes("query", query, "rows", "heads", "size")
        kv_heads = expect_axes("keys", keys, "kv_heads", "size", "tokens")[0]
        require(heads % kv_heads == 0, f"{heads} heads do not divide among {kv_heads} KV heads")
        require(self.option("soft_cap", 1) > 0, "the soft cap must be positive")
        expect_one_encoding(keys, values)
        expect_shape("keys", keys, (kv_heads, size, tokens))
        expect_shape("values", values, (kv_heads, tokens, size))
        return shape

    def _attend(self, query: Array, keys: Array, values: Array, bias: Array | int = 0) -> Array:
        """The result for one row, which sees all these keys."""
        scores = query.reshape(len(keys), -1, query.shape[1]) * self.option("scale") @ keys
        scores = (scores.reshape(len(query), -1) + bias).reshape(scores.shape)
        if cap := self.option("soft_cap"):
            scores = cap * np.tanh(scores / cap)
        return np.reshape(softmax(scores) @ values, query.shape)


@irdl_op_definition
class AttentionOp(_AttendingOp):
    """Attention of a step's tree of rows, with no mask and no matrix of scores.

    The operands are the query, the new keys and values as `cpu.cache_entries` makes them,
    `step.parents`, `step.extent`, and the layer's whole cache if it has one. Each row in use
    attends to the filled part of the cache, to its ancestors, and to itself. With a `window`, it
    attends to only the last so many of those, and the cache is a ring of that size. Before the
    cache may come a list that says how many of the rows after it each row attends to as well.

    If it is `bidirectional`, a row attends to its whole text. In place of a cache it may then have
    `llm.attention`'s `distance_bias`, as `[heads, 2 × reach + 1]`.

    ```mlir
    %y = cpu.attention %query, %new_keys, %new_values, %parents, %extent, %keys, %values
        {scale = 0.5} : tensor<4x2x4xf32>
    ```
    """

    name = "cpu.attention"
    STORED: ClassVar = (1, 2, 3, 4, 5, 6, 7)
    NAMED_BY: ClassVar = "bidirectional"
    query = operand_def()
    keys = operand_def()
    values = operand_def()
    parents = operand_def()
    extent = operand_def()
    others = var_operand_def()
    window = opt_attr_def(IntegerAttr)
    bidirectional = opt_attr_def(BoolAttr)

    @property
    def sees_ahead(self) -> bool:
        return bool(self.others) and element_of(self.others[0]) == i32

    @property
    def cache(self) -> Sequence[SSAValue]:
        return self.others[self.sees_ahead :]

    def result_shape(self) -> Shape:
        rows = expect_axes("query", self.query, "rows", "heads", "size")[0]
        shape = self._query_shape(rows)
        _expect_integers("parents", self.parents, rows)
        _expect_integers("extent", self.extent, 3)
        if self.sees_ahead:
            _expect_integers("rows ahead", self.others[0], rows)
            require(not self.option("bidirectional"), "a whole text sees all ahead")
        require(self.option("window", 1) > 0, "the window must be at least 1")
        if self.option("bidirectional"):
            self._check_bias(heads=shape[1])
        elif self.cache:
            self._check_cache(*shape_of(self.keys)[:2])
        return shape

    def _check_bias(self, heads: int) -> None:
        require(len(self.cache) < 2 and self.window is None, "a whole text has no cache or window")
        for bias in self.cache:
            expect_floats(bias)
            distances = expect_axes("bias", bias, "heads", "distances")[1]
            expect_shape("bias", bias, (heads, distances | 1))

    def _check_cache(self, kv_heads: int, size: int) -> None:
        require(len(self.cache) == 2, "give both of the cache's buffers, or neither")
        capacity = expect_axes("cached keys", self.cache[0], "kv_heads", "size", "tokens")[2]
        require(self.option("window", capacity) == capacity, "a ring must be the window's size")
        expect_shape("cached keys", self.cache[0], (kv_heads, size, capacity))
        expect_shape("cached values", self.cache[1], (kv_heads, capacity, size))
        require(
            [*map(element_of, self.cache)] == [element_of(self.keys), element_of(self.values)],
            "the new entries must have the cache's element types",
        )

    def evaluate(self, *inputs: Array) -> Array:
        query, keys, values, parents, (rows, past, _), *cache = inputs
        result, ahead = np.zeros_like(query), cache.pop(0) if self.sees_ahead else [0] * rows
        if self.option("bidirectional"):
            texts = np.cumsum(parents[:rows] < 0)
            table = cache[0] if cache else np.zeros((1, 1), np.float32)
            for row in range(rows):
                text, reach = np.flatnonzero(texts == texts[row]), table.shape[1] // 2
                bias = table[:, np.clip(text - row, -reach, reach) + reach]
                result[row] = self._attend(query[row], keys[:, :, text], values[:, text], bias)
            return result
        window, lineage = self.option("window", past + rows), {-1: list(range(past))}
        if cache:
            slots = np.arange(past) % window
            keys = np.concatenate([cache[0][:, :, slots], keys], axis=2)
            values = np.concatenate([cache[1][:, slots], values], axis=1)
        for row in range(rows):
            lineage[row] = [*lineage[int(parents[row])], past + row][-window:]
            seen = [*lineage[row], *range(past + row + 1, past + row + 1 + ahead[row])]
            result[row] = self._attend(query[row], keys[:, :, seen], values[:, seen])
        return result


@irdl_op_definition
class CrossAttentionOp(RowOp, _AttendingOp):
    """Attention over another entry's keys and values, in the layout of `cpu.cache_entries`.

    Every row attends to the entries that are filled, which the mask's first row shows.

    ```mlir
    %y = cpu.cross_attention %query, %keys, %values, %mask {scale = 0.5} : tensor<4x2x4xf32>
    ```
    """

    name = "cpu.cross_attention"
    STRIDED: ClassVar = (0,)
    STORED: ClassVar = (1, 2)
    query = operand_def()
    keys = operand_def()
    values = operand_def()
    mask = operand_def()

    def result_shape(self) -> Shape:
        tokens = expect_axes("mask", self.mask, "rows", "tokens")[1]
        shape = self._query_shape(tokens)
        expect_shape("mask", self.mask, (shape[0], tokens))
        return shape

    def evaluate(self, *inputs: Array) -> Array:
        query, keys, values, mask = inputs
        filled = np.logical_and.accumulate(mask[0] >= 0)
        return np.stack([self._attend(row, keys[:, :, filled], values[:, filled]) for row in query])


@irdl_op_definition
class WantedRowsOp(KernelOp, TensorOp):
    """Moves the rows whose logits are wanted to the front, by `step.wanted` and `step.extent`.

    ```mlir
    %sampled = cpu.wanted_rows %x, %wanted, %extent : tensor<4x8xf32>
    ```
    """

    name = "cpu.wanted_rows"
    STRIDED: ClassVar = (0,)
    STORED: ClassVar = (1, 2)
    input = operand_def()
    wanted = operand_def()
    extent = operand_def()

    def result_shape(self) -> Shape:
        shape = shape_of(self.input)
        require(len(shape) >= 2, "the operand must have rows, and at least one more axis")
        _expect_integers("wanted rows", self.wanted, shape[0])
        _expect_integers("extent", self.extent, 3)
        return shape

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0][inputs[1]])
