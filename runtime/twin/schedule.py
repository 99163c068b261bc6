"""Putting instructions into waves, within which none depends on another.

Each goes into the first wave that has its inputs, so that all of a layer's heads share the threads.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from npuc.ir.arrays import Array
from npuc.runtime.twin import instructions
from npuc.runtime.twin.instructions import INSTRUCTION, OPERAND, Instruction, Op
from npuc.runtime.twin.memory import Buffer, Sizes, View, dense_strides, extent

Action: TypeAlias = Callable[[Callable[[View], Array], int], None]
"""Python's work between two waves. It is given a way to see views, and the number of calls."""

# Work is counted in elements of an elementwise op, each of which takes about a cycle.
_WORK_OF_A_TASK = 16_000
_TERMS_A_CYCLE, _ROWS_TO_READ_A_WEIGHT = 32, 4
# Once so many bytes are newly made, nothing later goes ahead of them. That bounds the arena.
_MOST_BYTES_AHEAD = 8 << 20


class Schedule:
    def __init__(self, calls: int) -> None:
        self.calls = calls
        self.buffers: list[Buffer] = []
        self.instructions: list[bytes] = []
        self.operands: list[bytes] = []
        self.tasks = defaultdict[int, list[tuple[int, int]]](list)
        """By wave: an instruction's number, and into how many tasks it is cut."""
        self.work = defaultdict[int, int](int)
        self.actions = defaultdict[int, list[Action]](list)
        """By the wave that they come before."""
        self.stops: set[int] = set()
        """The waves whose actions do not wait for a probe."""
        self.switches = defaultdict[int, list[Buffer]](list)
        """By wave: the buffers that its actions give another array."""
        self.end = self.widest = 0
        self._earliest = self._bytes_ahead = 0

    def new(self, dims: Sizes, dtype: np.dtype[Any]) -> View:
        """Room in the arena for each call's tensor."""
        dims = (self.calls, *dims)
        size = math.prod(dims) * dtype.itemsize
        return View(self._buffer(size, None), 0, dims, dense_strides(dims, dtype.itemsize), dtype)

    def fixed(self, array: Array) -> View:
        """An array that all calls share, read where it lies."""
        if min(array.strides, default=0) < 0 or not array.flags.aligned:
            array = array.copy()
        buffer = self._buffer(extent(array.shape, array.strides, array.itemsize), array)
        return View(buffer, 0, (self.calls, *array.shape), (0, *array.strides), array.dtype)

    def switched(
        self, arrays: Sequence[Array], selector: View, choose: Callable[[Array], int]
    ) -> View:
        """One of these arrays, read where it lies: the one that the selector names in each run."""
        if len({x.strides for x in arrays}) > 1 or min(arrays[0].strides, default=0) < 0:
            arrays = [*map(np.ascontiguousarray, arrays)]
        view = self.fixed(arrays[0])

        def switch(see: Callable[[View], Array], calls: int) -> None:
            view.buffer.array = arrays[choose(see(selector))]

        view.buffer.ready = self.act(switch, [selector])
        self.switches[view.buffer.ready].append(view.buffer)
        return view

    def _buffer(self, size: int, array: Array | None) -> Buffer:
        self.buffers.append(buffer := Buffer(len(self.buffers), size, array))
        return buffer

    def add(self, *group: Instruction) -> int:
        """Schedule an instruction, followed by any that describe its parts. Gives its wave."""
        result = group[0].operands[0][0].buffer
        used = [view.buffer for each in group for view, _, _ in each.operands]
        wave = self._first_wave([buffer for buffer in used if buffer is not result])
        self._write(result, wave, wave + 1)
        work, most = _work(group)
        tasks = min(most, work // _WORK_OF_A_TASK + 1)
        self.tasks[wave].append((len(self.instructions), tasks))
        self.work[wave] += work
        for op, dims, operands, depth, block, flags, real in group:
            place = len(self.operands), len(operands)
            self.instructions.append(
                INSTRUCTION.pack(op, tasks, *dims, *place, depth, block, flags, real)
            )
            self.operands += [
                OPERAND.pack(view.offset, *strides, view.buffer.number, *coding)
                for view, strides, coding in operands
            ]
            if op >= Op.MINIMUM:
                self.widest = max(self.widest, depth if op is Op.PRODUCT else dims[3])
        return wave

    def act(
        self,
        action: Action,
        reads: Sequence[View],
        writes: Sequence[View] = (),
        after: int = 0,
        is_probed: bool = False,
    ) -> int:
        """Schedule Python's work, no sooner than the wave `after`. Gives its wave."""
        wave = self._first_wave([view.buffer for view in reads], after)
        for view in writes:
            self._write(view.buffer, wave, wave)
        self.actions[wave].append(action)
        if not is_probed:
            self.stops.add(wave)
        return wave

    def is_shared(self, wave: int) -> bool:
        """Whether it is worth more than one thread."""
        return self.work[wave] > _WORK_OF_A_TASK

    def _first_wave(self, reads: Sequence[Buffer], after: int = 0) -> int:
        wave = max(self._earliest, after, *[buffer.ready for buffer in reads])
        for buffer in reads:
            if buffer.last < wave:
                buffer.last = wave
        self.end = max(self.end, wave + 1)
        return wave

    def _write(self, buffer: Buffer, wave: int, ready: int) -> None:
        if buffer.first < 0:
            buffer.first = wave
            self._bytes_ahead += buffer.size
            if self._bytes_ahead > _MOST_BYTES_AHEAD:
                self._earliest, self._bytes_ahead = self.end - 1, 0
        buffer.first, buffer.last = min(buffer.first, wave), max(buffer.last, wave)
        buffer.ready = max(buffer.ready, ready)


def _work(group: Sequence[Instruction]) -> tuple[int, int]:
    """About how long it takes, and the most tasks that it can be cut into."""
    op, dims, _, depth = group[0][:4]
    rows, width = dims[0] * dims[1] * dims[2], dims[3]
    if op is Op.ATTENTION:
        work = sum(_work([part])[0] for part in group[1:]) + 2 * rows * width
        return work, -(-rows // instructions.ATTENTION_ROWS)
    if op is Op.PRODUCT:
        work = (rows + _ROWS_TO_READ_A_WEIGHT) * width * depth // _TERMS_A_CYCLE
        blocks = -(-rows // instructions.PRODUCT_ROWS)
        return work, blocks * -(-width // instructions.PRODUCT_COLUMNS)
    if op >= Op.MINIMUM:
        return 2 * rows * width, rows
    return rows * width // (8 if op is Op.COPY else 1), rows * -(-width // instructions.RUN)
