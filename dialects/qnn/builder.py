"""Making plain nodes with little ceremony."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from npuc.dialects.qnn.graph import DataType, Node, Scalar, Tensor, tensor_param
from npuc.dialects.qnn.op_table import SPECS


class Names:
    """Hands out names that differ from each other and from those `taken`."""

    def __init__(self, taken: Iterable[str] = (), separator: str = "_") -> None:
        self._separator = separator
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}{self._separator}{self._repeats[stem]}"
        self._taken.add(name)
        return name


def make_params(op_type: str, **values: Any) -> dict[str, Scalar | Tensor]:
    """Parameters in the types that QNN wants, from Python numbers and lists. None is left out."""

    def param(name: str, value: Any) -> Scalar | Tensor:
        integers = SPECS[op_type].integer_type(name) if op_type in SPECS else DataType.U32
        if isinstance(value, Scalar | Tensor):
            return value
        if isinstance(value, bool):
            return Scalar(DataType.BOOL, value)
        if isinstance(value, float):
            return Scalar(DataType.F32, float(np.float32(value)))
        return tensor_param(value, integers) if np.ndim(value) else Scalar(integers, int(value))

    return {name: param(name, value) for name, value in values.items() if value is not None}


def make_node(
    op_type: str,
    inputs: Iterable[Tensor],
    *outputs: Tensor,
    source: str | None = None,
    **params: Any,
) -> Node:
    """A node named after its first output: `make_node("Transpose", [x], y, perm=[1, 0])`."""
    typed = make_params(op_type, **params)
    return Node(outputs[0].name, op_type, tuple(inputs), outputs, typed, source=source)
