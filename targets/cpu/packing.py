"""The file of weights that the kernels map: matrices cut into panels, and small constants.

One layout serves every instruction set, so a bundle that is compiled on a laptop runs on a phone.
docs/reference/cpu-kernels.md draws it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import BinaryIO

import attrs
import numpy as np
from xdsl.ir import SSAValue

from npuc.dialects import blocks
from npuc.dialects.cpu.buffers import ALIGNMENT
from npuc.dialects.cpu.experts import PANEL
from npuc.dialects.cpu.products import format_of
from npuc.dialects.llm import WeightOp
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.locations import at_op
from npuc.ir.tensors import Shape, describe, shape_of, size_in_bytes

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


def matrix_shape(matrices: Sequence[SSAValue]) -> Shape:
    """Of one matrix, or of a gate and an up matrix once they are interleaved."""
    outputs, inputs = shape_of(matrices[0])
    return (outputs if len(matrices) == 1 else -(-2 * outputs // PANEL) * PANEL, inputs)


def _matrix_bytes(shape: Shape, format: str) -> int:
    outputs, inputs = shape
    if format == "f32":
        return -(-outputs // PANEL) * PANEL * inputs * 4
    tiles = -(-outputs // PANEL) * -(-inputs // blocks.BLOCK)
    return tiles * PANEL * blocks.FORMATS[format].block_bytes


@attrs.frozen
class _Piece:
    offset: int
    ops: Sequence[WeightOp]
    format: str | None
    """Of a matrix."""

    def parts(self) -> Iterator[bytes | memoryview]:
        if self.format is None:
            yield _stored(self.ops[0]).tobytes()
            return
        rows = [_rows(op, self.format) for op in self.ops]
        for part in panels(rows[0] if len(rows) == 1 else interleaved(*rows), self.format):
            yield part.data


class WeightLayout:
    """Gives each constant an offset, in order of first use. Those named alike share one.

    Bundles of formats 1 and 2 don't record their offsets, and are opened by finding them again.
    """

    def __init__(self) -> None:
        self._pieces: dict[Hashable, _Piece] = {}
        self.size = 0

    @property
    def formats(self) -> list[str]:
        return sorted({piece.format for piece in self._pieces.values() if piece.format})

    def constant(self, op: WeightOp) -> int:
        return self._place([op], None, size_in_bytes(op.result))

    def matrix(self, values: Sequence[SSAValue]) -> int:
        """One matrix, or a gate and an up matrix to be interleaved."""
        ops = [value.owner for value in values if isinstance(value.owner, WeightOp)]
        format = format_of(values[0])
        return self._place(ops, format, _matrix_bytes(matrix_shape(values), format))

    def write(self, file: BinaryIO) -> None:
        for piece in progress.track(self._pieces.values()):
            file.write(bytes(piece.offset - file.tell()))
            file.writelines(piece.parts())

    def _place(self, ops: Sequence[WeightOp], format: str | None, size: int) -> int:
        key = (format, *((op.weight, op.result.type) for op in ops))
        if key not in self._pieces:
            self._pieces[key] = piece = _Piece(self.size + -self.size % ALIGNMENT, ops, format)
            self.size = piece.offset + size
        return self._pieces[key].offset
