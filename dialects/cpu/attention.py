"""The kernels that know of steps: their tree of rows, their cache, and the rows that are wanted."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, StringAttr, i32
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, var_operand_def

from npuc.dialects.cpu.base import KernelOp, RowOp, expect_one_encoding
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


@irdl_op_definition
class AttentionOp(KernelOp, TensorOp):
    """Attention of a step's tree of rows, with no mask and no matrix of scores.

    The operands are the query, the new keys and values as `cpu.cache_entries` makes them,
    `step.parents`, `step.extent`, and the layer's whole cache if it has one. Each row in use
    attends to the filled part of the cache, to its ancestors, and to itself. With a `window`, it
    attends to only the last so many of those, and the cache is a ring of that size.

    ```mlir
    %y = cpu.attention %query, %new_keys, %new_values, %parents, %extent, %keys, %values
        {scale = 0.5} : tensor<4x2x4xf32>
    ```
    """

    name = "cpu.attention"
    STRIDED: ClassVar = (0,)
    query = operand_def()
    keys = operand_def()
    values = operand_def()
    parents = operand_def()
    extent = operand_def()
    cache = var_operand_def()
    scale = attr_def(FloatAttr)
    window = opt_attr_def(IntegerAttr)

    def result_shape(self) -> Shape:
        rows, heads, size = expect_axes("query", self.query, "rows", "heads", "size")
        kv_heads = expect_axes("keys", self.keys, "kv_heads", "size", "rows")[0]
        require(heads % kv_heads == 0, f"{heads} heads do not divide among {kv_heads} KV heads")
        require(len(self.cache) in (0, 2), "give both of the cache's buffers, or neither")
        _expect_integers("parents", self.parents, rows)
        _expect_integers("extent", self.extent, 3)
        expect_one_encoding(self.keys, self.values)
        expect_shape("keys", self.keys, (kv_heads, size, rows))
        expect_shape("values", self.values, (kv_heads, rows, size))
        require(self.option("window", 1) > 0, "the window must be at least 1")
        if self.cache:
            capacity = expect_axes("cached keys", self.cache[0], "kv_heads", "size", "tokens")[2]
            require(self.option("window", capacity) == capacity, "a ring must be the window's size")
            expect_shape("cached keys", self.cache[0], (kv_heads, size, capacity))
            expect_shape("cached values", self.cache[1], (kv_heads, capacity, size))
            require(
                [*map(element_of, self.cache)] == [element_of(self.keys), element_of(self.values)],
                "the new entries must have the cache's element types",
            )
        return (rows, heads, size)

    def evaluate(self, *inputs: Array) -> Array:
        query, keys, values, parents, (rows, past, _), *cache = inputs
        window = self.option("window", past + rows)
        if cache:
            slots = np.arange(past) % window
            keys = np.concatenate([cache[0][:, :, slots], keys], axis=2)
            values = np.concatenate([cache[1][:, slots], values], axis=1)
        result, lineage = np.zeros_like(query), {-1: list(range(past))}
        for row in range(rows):
            seen = lineage[row] = [*lineage[int(parents[row])], past + row][-window:]
            grouped = query[row].reshape(len(keys), -1, query.shape[2]) * self.option("scale")
            mixed = softmax(grouped @ keys[:, :, seen]) @ values[:, seen]
            result[row] = mixed.reshape(query.shape[1:])
        return result


@irdl_op_definition
class WantedRowsOp(KernelOp, TensorOp):
    """Moves the rows whose logits are wanted to the front, by `step.wanted` and `step.extent`.

    ```mlir
    %sampled = cpu.wanted_rows %x, %wanted, %extent : tensor<4x8xf32>
    ```
    """

    name = "cpu.wanted_rows"
    STRIDED: ClassVar = (0,)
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
