"""Weights by reference: lazy expressions that are read only when their values are needed."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

from npuc.ir import blobs
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, unknown_name

Argument: TypeAlias = "Weight | int | float | str | Path | tuple[Argument, ...]"

# Arrays up to this size are written out in the text, where people can read and edit them.
_LARGEST_LITERAL = 8
_IN_PLACE = ("add", "mul", "rotate")  # they take `out`, and otherwise give a new array
MOST_MADE_ELEMENTS = 2**28
"""The limit on an array that the text asks for by its shape alone."""


@attrs.frozen(cache_hash=True)
class Weight:
    """A call of one of `FUNCTIONS`, such as `mul(stored(file, "a"), blob("9f…"))`.

    Equal expressions have equal values, so graphs share a weight by naming it alike.
    """

    function: str
    arguments: tuple[Argument, ...]

    def read(self) -> Array:
        """The values. They may be a view of a file: copy before writing to them."""
        try:
            match self:
                case Weight("slice", (Weight("stored", (_, _) | (_, _, "blocks") as place), *run)):
                    # The tensor may be many times the size of memory that the run needs.
                    return np.asarray(function_named("stored")(*place, run=tuple(run)))
            values = [a.read() if isinstance(a, Weight) else a for a in self.arguments]
            spare = {"out": values[0]} if self._may_overwrite(values) else {}
            return np.asarray(function_named(self.function)(*values, **spare))
        except (TypeError, ValueError, IndexError, OverflowError, MemoryError) as error:
            raise InputError(f"cannot compute the weight {self.function}(…): {error}") from None

    def _may_overwrite(self, values: Sequence[Any]) -> bool:
        """Whether the result fits in its first argument, which nothing else has.

        For a large matrix, fresh memory takes longer than the arithmetic.
        """
        if self.function not in _IN_PLACE or not isinstance(source := self.arguments[0], Weight):
            return False
        first, *others = values
        return (
            source.function in (*_IN_PLACE, "stored")
            and first.flags.carray
            and not any(isinstance(each, tuple | str) for each in others)
            and np.result_type(*values) == first.dtype == np.float32
            and np.broadcast_shapes(first.shape, *map(np.shape, others)) == first.shape
        )

    def walk(self) -> Iterator[Weight]:
        """This expression and all those inside it."""
        yield self
        for argument in self.arguments:
            if isinstance(argument, Weight):
                yield from argument.walk()

    def with_parts(self, change: Callable[[Weight], Weight]) -> Weight:
        """The same call, with each expression among its arguments changed."""
        parts = (change(a) if isinstance(a, Weight) else a for a in self.arguments)
        return Weight(self.function, tuple(parts))

    def blob_names(self) -> set[str]:
        return {str(part.arguments[0]) for part in self.walk() if part.function == "blob"}

    def files(self) -> set[Path]:
        """The checkpoint files that it reads."""
        return {Path(str(part.arguments[0])) for part in self.walk() if part.function == "stored"}

    def __add__(self, other: Weight | float) -> Weight:
        return Weight("add", (self, other))

    def __mul__(self, other: Weight | float) -> Weight:
        return Weight("mul", (self, other))

    def __matmul__(self, other: Weight) -> Weight:
        return Weight("matmul", (self, other))

    def reshape(self, shape: Sequence[int]) -> Weight:
        return Weight("reshape", (self, tuple(shape)))

    def transpose(self, order: Sequence[int] = (1, 0)) -> Weight:
        return Weight("transpose", (self, tuple(order)))

    def slice(self, axis: int, start: int, stop: int) -> Weight:
        return Weight("slice", (self, axis, start, stop))

    def to_json(self) -> dict[str, Any]:
        return {self.function: [_to_json(argument) for argument in self.arguments]}

    @staticmethod
    def from_json(document: dict[str, Any]) -> Weight:
        ((function, arguments),) = document.items()
        return Weight(function, tuple(_from_json(argument) for argument in arguments))


def stored(path: Path, name: str) -> Weight:
    """The tensor `name` of a checkpoint's file, as float32."""
    return Weight("stored", (path, name))


def from_array(array: Array) -> Weight:
    """A weight with these values: in the text if they are few, or else in a blob."""
    if array.size <= _LARGEST_LITERAL and array.dtype.kind in "fiu" and np.isfinite(array).all():
        return Weight("values", (array.dtype.name, _from_json(array.tolist())))
    return Weight("blob", (blobs.store(array),))


def concat(parts: Sequence[Weight], axis: int) -> Weight:
    return Weight("concat", (axis, *parts))


def _to_json(argument: Argument) -> Any:
    if isinstance(argument, Weight):
        return argument.to_json()
    if isinstance(argument, tuple):
        return [_to_json(item) for item in argument]
    return str(argument) if isinstance(argument, Path) else argument


def _from_json(value: Any) -> Argument:
    if isinstance(value, dict):
        return Weight.from_json(value)
    if isinstance(value, list):
        return tuple(_from_json(item) for item in value)
    if isinstance(value, int | float | str):
        return value
    raise ValueError(f"{value!r} is not a weight's argument")


def _made(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MOST_MADE_ELEMENTS:
        raise ValueError(f"shape {list(shape)} has more than {MOST_MADE_ELEMENTS:,} elements")
    return shape


def _random(seed: int, shape: tuple[int, ...], deviation: float = 1.0, mean: float = 0.0) -> Array:
    # RandomState's stream is frozen, so saved IR means the same under every NumPy.
    return np.random.RandomState(seed).normal(mean, deviation, _made(shape)).astype(np.float32)


def _slice(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(*[slice(None)] * axis, slice(start, stop))]


# Each function, or where to import it from when that would slow every start.
FUNCTIONS: dict[str, Callable[..., Any] | str] = {
    "stored": "npuc.importers.stored:read_stored",
    "to_blocks": "npuc.dialects.blocks:to_blocks",
    "from_blocks": "npuc.dialects.blocks:from_blocks",
    "rotate": "npuc.dialects.hadamard:rotate",
    "unpack": "npuc.ir.codes:unpack",
    "from_codes": "npuc.ir.codes:from_codes",
    "from_table": "npuc.ir.codes:from_table",
    "log": np.log,
    "unit_rows": lambda matrix: matrix / np.linalg.norm(matrix, axis=1, keepdims=True),
    "blob": blobs.load,
    "values": lambda dtype, values: np.array(values, dtype),
    "full": lambda shape, value: np.full(_made(shape), value, np.float32),
    "random": _random,
    "add": lambda left, right, *, out=None: np.add(left, right, out),
    "mul": lambda left, right, *, out=None: np.multiply(left, right, out),
    "power": lambda array, exponent: np.power(array, exponent),
    "matmul": lambda left, right: np.matmul(left, right),
    "broadcast": lambda array, shape: np.broadcast_to(array, shape),
    "reshape": lambda array, shape: np.reshape(array, shape),
    "transpose": lambda array, order: np.transpose(array, order),
    "slice": _slice,
    "take": lambda array, axis, indices: np.take(array, indices, axis),
    "concat": lambda axis, *parts: np.concatenate(parts, axis),
}


@functools.cache
def function_named(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise unknown_name("weight function", name, FUNCTIONS)
    entry = FUNCTIONS[name]
    if not isinstance(entry, str):
        return entry
    module, attribute = entry.split(":")
    imported: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
    return imported
