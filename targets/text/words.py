"""The arrays in the tables' file, and the error for what the tables cannot hold."""

from collections.abc import Iterable, Sequence

import numpy as np

from npuc.ir.arrays import Array


class NotReproducibleError(Exception):
    """Names something that the native library would not do exactly as the original does."""


class Words:
    """Arrays of 32-bit words, one after another. Adding one gives its first word and its length."""

    def __init__(self) -> None:
        self.data = bytearray()

    def add(self, numbers: Array | Sequence[int] | Sequence[Sequence[int]]) -> list[int]:
        return self.add_bytes(np.asarray(numbers, np.int64).astype("<u4").tobytes())

    def add_rows(self, rows: Iterable[Sequence[int]]) -> list[int]:
        """Sorted, so that the library can search them."""
        ordered = sorted(map(tuple, rows))
        return self.add(ordered)

    def add_text(self, text: str) -> list[int]:
        return self.add_bytes(text.encode("utf-32-le"))

    def add_bytes(self, data: bytes) -> list[int]:
        first = len(self.data) // 4
        self.data += data + bytes(-len(data) % 4)
        return [first, len(self.data) // 4 - first]
