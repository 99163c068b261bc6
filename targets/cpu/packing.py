"""The file of weights that the kernels map: matrices cut into panels, and small constants.

One layout serves every instruction set, so a bundle that is compiled on a laptop runs on a phone.
docs/reference/cpu-kernels.md draws it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from npuc.dialects import blocks
from npuc.dialects.cpu.buffers import ALIGNMENT
from npuc.dialects.llm import WeightOp
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.tensors import describe, shape_of
from npuc.ir.verify import at_op

PANEL = 32
_GROUP = 4  # the inputs that one lane of a dot-product instruction takes
_BATCH_ROWS = 1024  # packed at a time, so that a large matrix is not copied whole


def _padded(rows: Array, multiple: int) -> Array:
    return np.pad(rows, ((0, -len(rows) % multiple), (0, 0)))


def interleaved(gate: Array, up: Array) -> Array:
    """Both matrices' rows, so that each panel has half of each."""
    halves = [
        _padded(rows, PANEL // 2).reshape(-1, PANEL // 2, rows.shape[1]) for rows in (gate, up)
    ]
    return np.stack(halves, axis=1).reshape(-1, gate.shape[1])


def panels(rows: Array, format: str) -> Iterator[Array]:
    """The bytes of a matrix's panels, given its rows as floats or as GGUF's blocks."""
    for start in range(0, len(rows), _BATCH_ROWS):
        batch = _padded(rows[start : start + _BATCH_ROWS], PANEL)
        if format == "f32":
            by_input = batch.reshape(-1, PANEL, batch.shape[1]).swapaxes(1, 2)
            yield np.ascontiguousarray(by_input, "<f4").view(np.uint8)
        else:
            yield _tiles(*blocks.decode(batch, format), format)


def _tiles(codes: Array, scales: Array, format: str) -> Array:
    count = scales.shape[1]
    groups: Array = codes.view(np.uint8).reshape(-1, PANEL, count, blocks.BLOCK // _GROUP, _GROUP)
    if format == "q4_0":
        groups = groups[..., 0::2, :] & 15 | groups[..., 1::2, :] << 4
    words = np.ascontiguousarray(groups).view(np.uint32)[..., 0].transpose(0, 2, 3, 1)
    heads = scales.reshape(-1, PANEL, count).swapaxes(1, 2)
    parts = [np.ascontiguousarray(part).view(np.uint8) for part in (heads, words)]
    return np.concatenate([part.reshape(len(heads), count, -1) for part in parts], axis=-1)


def _stored(op: WeightOp) -> Array:
    try:
        return op.stored()
    except ValueError as error:
        raise InputError(at_op(op, f"cannot read this weight: {error}")) from None


def _rows(op: WeightOp, format: str) -> Array:
    if (held := blocks.blocks_of(op.weight)) is None:
        return _stored(op)
    outputs, inputs = shape_of(op.result)
    packed = held[0].read()
    shape = (outputs, -(-inputs // blocks.BLOCK) * blocks.FORMATS[format].block_bytes)
    if packed.shape != shape or packed.dtype != np.uint8:
        found = f"{packed.dtype} {describe(packed.shape)}"
        raise InputError(at_op(op, f"{format} blocks must be uint8 {describe(shape)}, not {found}"))
    return packed


class WeightFile:
    """Gives each constant an offset. Functions that name a constant alike share it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[Hashable, int] = {}
        self.formats: set[str] = set()

    def constant(self, op: WeightOp) -> int:
        if self._is_new(key := (op.weight, op.result.type)):
            self._file.write(_stored(op).tobytes())
        return self._offsets[key]

    def matrix(self, ops: Sequence[WeightOp], format: str) -> int:
        """One matrix, or a gate and an up matrix to be interleaved."""
        if self._is_new(key := tuple((op.weight, op.result.type) for op in ops)):
            self.formats.add(format)
            rows = [_rows(op, format) for op in ops]
            for part in panels(rows[0] if len(rows) == 1 else interleaved(*rows), format):
                self._file.write(part.data)
        return self._offsets[key]

    def _is_new(self, key: Hashable) -> bool:
        if key in self._offsets:
            return False
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        self._offsets[key] = self._file.tell()
        return True
