"""The host's half of a step: its rows, their mask and rotations, and the KV cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np

from npuc.dialects.step.program import Buffer, CacheBuffer
from npuc.ir.arrays import Array

FLOAT_MASK = -16384.0
"""Finite, so that it can be quantized or held in float16 with a score added."""

POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda text: np.full((len(text), 1), 1 / len(text)),
    "max": lambda text: np.arange(len(text))[:, None] == text.argmax(axis=0),
    "first": lambda text: np.arange(len(text))[:, None] == 0,
    "last": lambda text: np.arange(len(text))[:, None] == len(text) - 1,
}
"""The share that each of a text's rows has in the pooled one."""


@attrs.frozen
class Rows:
    """The tokens of one step, as a tree.

    A row attends to the `past` cached tokens, its ancestors and itself. `parents` holds an earlier
    row's number, or -1. `wanted` names the rows whose logits are needed. Recurrent state takes in
    the first `kept` rows, which by default are all.
    """

    tokens: Sequence[int]
    positions: Sequence[int]
    parents: Sequence[int]
    wanted: Sequence[int]
    past: int
    kept: int = attrs.Factory(lambda self: len(self.tokens), takes_self=True)

    @staticmethod
    def in_line(tokens: Sequence[int], past: int, wanted: Sequence[int]) -> Rows:
        """Tokens that simply follow one another."""
        count = len(tokens)
        return Rows(tokens, range(past, past + count), range(-1, count - 1), wanted, past)

    def texts(self) -> list[slice]:
        """The rows of each text, in a step that reads whole ones end to end."""
        starts = [row for row, parent in enumerate(self.parents) if parent < 0]
        return [slice(*ends) for ends in itertools.pairwise([*starts, len(self.tokens)])]

    def in_one_text(self, rows: int) -> Array:
        """Whether each two rows are. A spare row is a text by itself."""
        numbers = np.cumsum(
            [row >= len(self.parents) or self.parents[row] < 0 for row in range(rows)]
        )
        return np.asarray(numbers[:, None] == numbers)

    def extent(self) -> Array:
        return np.array([len(self.tokens), self.past, len(self.wanted)], np.int32)

    def kept_counts(self, buffer: Buffer) -> Array:
        return np.arange(self.kept, self.kept + buffer.shape[0], dtype=np.int32)

    def mask(self, buffer: Buffer, window: int | None = None, ahead: Array | None = None) -> Array:
        """`[rows, cached + rows]`. Spare rows attend to themselves, so that no row is empty.

        With a `window`, the cached entries are a ring of that many. Each row also sees as many of
        the rows after it as `ahead` says.
        """
        rows, width = buffer.shape
        new = np.eye(rows, dtype=bool)
        for row, parent in enumerate(self.parents):
            if parent >= 0:
                new[row] |= new[parent]
        visible = np.zeros(buffer.shape, bool)
        visible[: len(self.tokens), : self.past] = True
        visible[:, width - rows :] = new
        if window:
            depths = new.sum(axis=1) - 1
            ages = (self.past - 1 - np.arange(width - rows)) % window + 1
            visible &= depths[:, None] + np.concatenate([ages, -depths]) < window
        if ahead is not None:
            visible[:, width - rows :] |= seen_ahead(ahead)
        return as_mask(visible, buffer)


def seen_ahead(ahead: Array) -> Array:
    """`[rows, rows]`: the later rows that each one sees."""
    rows = np.arange(len(ahead))
    return np.asarray((rows > rows[:, None]) & (rows <= (rows + ahead)[:, None]))


def as_mask(visible: Array, buffer: Buffer) -> Array:
    attend, hide = buffer.holding(np.array([0, -np.inf if buffer.encoding else FLOAT_MASK]))
    return np.asarray(np.where(visible, attend, hide))


def padded(values: Sequence[int], buffer: Buffer, filler: int = 0) -> Array:
    """A list with an entry for each row, filled out to a graph's rows."""
    array = np.full(max(len(values), buffer.shape[0]), filler, np.int32)
    array[: len(values)] = values
    return array


def rope_table(positions: Array, frequencies: Array) -> tuple[Array, Array]:
    """A row has one position, or one for each frequency."""
    # The angle is a float32 product because that is what models were trained with.
    by_row = positions.astype(np.float32).reshape(len(positions), -1)
    angles = by_row * frequencies.astype(np.float32)
    wide = angles.astype(np.float64)
    return np.cos(wide).astype(np.float32), np.sin(wide).astype(np.float32)


def call_by_rows(
    call_each: Callable[[list[list[Array]]], Iterable[Sequence[Array]]],
    inputs: Sequence[Array],
    batch: int,
) -> list[Array]:
    """Apply a graph of `batch` rows to any number of rows. `call_each` runs it on each batch."""
    count = len(inputs[0])
    batches = (np.minimum(np.arange(at, at + batch), count - 1) for at in range(0, count, batch))
    results = call_each([[array[rows] for array in inputs] for rows in batches])
    # Copied as they come, since an executor may write the next batch's results over them.
    pieces = [[np.array(output).reshape(batch, -1) for output in outputs] for outputs in results]
    return [np.concatenate(parts)[:count] for parts in zip(*pieces, strict=True)]


class KvCache:
    """What the tokens so far have left in the buffers, and what the last step proposed."""

    def __init__(self, buffers: Iterable[CacheBuffer]) -> None:
        self.length = 0
        self.proposed: dict[str, Array] = {}
        self._buffers = {buffer.name: buffer for buffer in buffers}
        growing = (each for each in self._buffers.values() if each.lifetime == "sequence")
        self.capacity = min((buffer.capacity for buffer in growing), default=0)
        self._filled: dict[str, int] = {}
        self._arrays = {
            name: np.zeros(buffer.type.shape, buffer.type.dtype)
            for name, buffer in self._buffers.items()
        }
        self.clear()

    def read(self, name: str, tokens: int) -> Array:
        """A view of the first `tokens` entries, or of a state. Mask the entries past `length`."""
        array, buffer = self._arrays[name], self._buffers[name]
        if tokens >= buffer.entries:
            return array
        return array[:, :tokens] if buffer.token_axis == 1 else array[..., :tokens]

    def filled(self, name: str) -> int:
        """The entries in a request's cache."""
        if name not in self._filled:
            raise ValueError(f"no entry has written the state {name} yet")
        return self._filled[name]

    def keep_for_request(self, tokens: int) -> None:
        """Take over what the last step proposed, having read a whole text of so many tokens."""
        for name, entries in self.proposed.items():
            self._filled[name] = tokens
            self.read(name, tokens)[:] = entries.take(range(tokens), self._buffers[name].token_axis)
        self.proposed = {}

    def commit(self, rows: Sequence[int]) -> None:
        """Append these rows of the last step's entries, and take over its states."""
        if self.length + len(rows) > self.capacity:
            raise ValueError(f"the cache holds only {self.capacity} tokens")
        in_line = list(rows) == list(range(len(rows)))
        for name, entries in self.proposed.items():
            array, buffer = self._arrays[name], self._buffers[name]
            if buffer.is_state:
                array[:] = entries
                continue
            source: slice | list[int] = slice(len(rows)) if in_line else list(rows)
            target: slice | Array = slice(self.length, self.length + len(rows))
            if self.length + len(rows) > buffer.entries:
                source = list(rows)[-buffer.entries :]
                target = (self.length + np.arange(len(rows)))[-buffer.entries :] % buffer.entries
            if buffer.token_axis == 1:
                array[:, target] = entries[:, source]
            else:
                array[:, :, target] = entries[:, :, source]
        self.length += len(rows)
        self.proposed = {}

    def clear(self) -> None:
        """Start a new sequence. What lives for the request stays."""
        self.length = 0
        for buffer in self._buffers.values():
            if buffer.is_state:
                self._arrays[buffer.name][:] = buffer.type.holding(np.zeros(1))
