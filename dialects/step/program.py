"""Step programs as plain data: the form that a bundle's manifest holds and executors interpret."""

from __future__ import annotations

import math
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from npuc.dialects.encodings import PerTensor, dequantize, quantize
from npuc.dialects.model.ports import GENERATE, Lifetime
from npuc.ir.arrays import Array

Kind: TypeAlias = Literal["prefill", "decode", "verify", "encode"]


@attrs.frozen
class Buffer:
    """The type of a tensor that the host holds. A first size of -1 counts wanted rows or texts."""

    dtype: str
    shape: tuple[int, ...]
    encoding: PerTensor | None = None

    def holding(self, real: Array) -> Array:
        if self.encoding is None:
            return np.asarray(real, self.dtype)
        return quantize(real, self.encoding, np.dtype(self.dtype))

    def real(self, stored: Array) -> Array:
        if self.encoding is None:
            return np.array(stored, np.float32)
        return dequantize(stored, self.encoding)


@attrs.frozen
class CacheBuffer:
    """One layer's keys or values, with room for `shape[token_axis]` tokens, or its state.

    With a `context`, it serves a text of that length in less room. Then it is a ring, where token i
    is at i modulo the room, or, if `token_axis` is 0, a state that each step replaces whole.

    If its `lifetime` is a request, one entry writes it from the start, and others only read it.
    """

    name: str
    layer: int
    holds: str
    token_axis: int
    type: Buffer
    context: int | None = None
    lifetime: Lifetime = "sequence"

    @property
    def is_state(self) -> bool:
        return self.token_axis == 0

    @property
    def forgets(self) -> bool:
        """Whether later tokens overwrite what earlier ones left."""
        return self.context is not None

    @property
    def entries(self) -> int:
        """How many tokens have entries of their own."""
        return 0 if self.is_state else self.type.shape[self.token_axis]

    @property
    def capacity(self) -> int:
        """The longest text that it serves."""
        return self.context or self.entries

    @property
    def bytes(self) -> int:
        return np.dtype(self.type.dtype).itemsize * math.prod(self.type.shape)

    @property
    def bytes_a_token(self) -> int:
        return 0 if self.is_state else self.bytes // self.entries


@attrs.frozen
class Instruction:
    """A `step` op by its short name, with its operands and results as numbers of buffers."""

    op: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    options: dict[str, Any] = attrs.field(factory=dict)


@attrs.frozen
class Program:
    """Computes up to `rows` tokens after at most `past` cached ones, `context` in all.

    `target` is "npu" if it calls any NPU graph, and "cpu" if not. `costs` are its rough times in
    microseconds with 1, 2, ... rows in use.
    """

    name: str
    kind: Kind
    rows: int
    past: int
    context: int
    target: Literal["npu", "cpu"]
    buffers: tuple[Buffer, ...]
    instructions: tuple[Instruction, ...]
    costs: tuple[int, ...] = attrs.field(
        default=(), validator=attrs.validators.deep_iterable(attrs.validators.gt(0))
    )
    entry: str = GENERATE.name

    @property
    def output_size(self) -> int:
        """The numbers in one row of its output: a vocabulary, an embedding's width, or labels."""
        return self.buffers[self.instructions[-1].inputs[0]].shape[-1]

    @property
    def vocabulary(self) -> int:
        return self.output_size

    def fits(self, cached: int, rows: int) -> bool:
        return rows <= self.rows and cached <= self.past and cached + rows <= self.context

    def cost(self, rows: int) -> float:
        if self.costs:
            return self.costs[min(rows, len(self.costs)) - 1]
        # The first bundles have none. The NPU computes every row, and the CPU those in use.
        return 1 + (self.rows / 128 if self.target == "npu" else (rows - 1) / 8)

    def graphs(self, with_logits: bool = True) -> list[str]:
        """The graphs that it calls, in order. Those on the wanted rows run only for logits."""
        return [
            instruction.options["graph"]
            for instruction in self.instructions
            if instruction.op == "call" and (with_logits or not self.is_on_wanted_rows(instruction))
        ]

    def is_on_wanted_rows(self, instruction: Instruction) -> bool:
        return any(self.buffers[slot].shape[:1] == (-1,) for slot in instruction.outputs)
