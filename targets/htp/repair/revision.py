"""The nodes that would replace one node, as they are being written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from npuc.dialects import encodings
from npuc.dialects.encodings import Encoding, PerTensor
from npuc.dialects.qnn.builder import Names, make_params
from npuc.dialects.qnn.elements import Element
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor, literal
from npuc.dialects.qnn.nodes import Nodes
from npuc.ir.arrays import Array
from npuc.ir.weights import Weight, from_array
from npuc.targets.htp.rules.judge import Judge

_LONGEST_LITERAL = 1 << 16


class NotApplicableError(Exception):
    """A rewrite has nothing to offer this node."""


def need(condition: object) -> None:
    if not condition:
        raise NotApplicableError


@attrs.frozen
class Rewrite:
    """One way to write a node otherwise. `loss` ranks it: roughly, the bits of precision given up.

    `action` completes "legalize can …", and `cost` says what that does to accuracy.
    """

    kind: str
    action: str
    write: Callable[[Revision], None]
    loss: float = 0.0
    cost: str = "exact"


def span_of(tensor: Tensor) -> tuple[float, float]:
    """The lowest and highest values that a tensor with one scale can hold."""
    need(isinstance(tensor.encoding, PerTensor))
    return Element.of(tensor).range


def covering(dtype: DataType, low: float, high: float, centred: bool = False) -> PerTensor | None:
    """The encoding of `Element.spanning`, or none for floats."""
    return Element(dtype).spanning(low, high, centred).affine if dtype.is_quantized else None


def has_values(tensor: Tensor) -> bool:
    """Whether it is a constant with its data and all its scales."""
    parts = attrs.asdict(tensor.encoding, recurse=False) if tensor.encoding else {}
    return bool(tensor.data) and all(parts.get(key, True) for key in ("scales", "multipliers"))


class Revision(Nodes):
    """While the search only tries a rewrite out, the revision is `dry`, and computes no values."""

    def __init__(self, node: Node, judge: Judge, names: Names, dry: bool) -> None:
        self.node, self.judge, self.dry = node, judge, dry
        super().__init__(names)

    @property
    def result(self) -> Tensor:
        return self.node.outputs[0]

    def inner(self, like: Tensor, suffix: str, **changes: Any) -> Tensor:
        """A new computed tensor."""
        name = self._names.fresh(f"{like.name}.{suffix}")
        return attrs.evolve(like, name=name, role=Role.INNER, data=None, **changes)

    def constant(
        self, like: Tensor, suffix: str, values: Callable[[], Array] | None, **changes: Any
    ) -> Tensor:
        """A new constant that holds these real values, or none if the original has none."""
        tensor = attrs.evolve(self.inner(like, suffix, **changes), role=Role.CONSTANT)
        if values is None or self.dry:
            return attrs.evolve(tensor, data=values and Weight("full", (tensor.dims, 0.0)))
        real, stored = np.reshape(values(), tensor.dims), tensor.dtype.numpy
        if tensor.encoding:
            codes = encodings.quantize(real, tensor.encoding, stored)
        else:
            limit = np.finfo(stored).max if tensor.dtype.is_float else None
            codes = (np.clip(real, -limit, limit) if limit else real).astype(stored)
        # Small constants are written out, so that a repaired dump needs no other file.
        is_small = codes.size <= _LONGEST_LITERAL and np.isfinite(codes).all()
        data = literal(codes, tensor.dtype) if is_small else from_array(codes)
        return attrs.evolve(tensor, data=data)

    def append(self, node: Node) -> None:
        name = self._names.fresh(f"{node.outputs[0].name}.{node.type}")
        super().append(attrs.evolve(node, name=name, source=self.node.source))

    def name_for(self, suffix: str, operand: Tensor) -> str:
        return f"{self.result.name}.{suffix}"

    def keep(
        self,
        inputs: Sequence[Tensor] | None = None,
        outputs: Sequence[Tensor] | None = None,
        **params: Any,
    ) -> None:
        """Add the node itself, with changes. A parameter given as None is dropped."""
        node = self.node
        kept = {key: value for key, value in node.params.items() if key not in params}
        inputs, outputs = tuple(inputs or node.inputs), tuple(outputs or node.outputs)
        changed = kept | make_params(node.type, **params)
        self.nodes.append(attrs.evolve(node, inputs=inputs, outputs=outputs, params=changed))

    def reshape(self, x: Tensor, dims: Sequence[int], name: str | None = None) -> Tensor:
        """Unlike a lowering's, it keeps a constant's scales, and needs none of its values."""
        if (dims := tuple(dims)) == x.dims:
            return x
        if x.role is not Role.CONSTANT:
            need(isinstance(x.encoding, PerTensor | None))
            return self.add("Reshape", [x], self.inner(x, "reshaped", dims=dims))
        data = x.data
        if data and data.function == "values":
            data = literal(data.read().reshape(dims), x.dtype)
        elif data:
            data = data.reshape(dims)
        reshaped = self.inner(x, "reshaped", dims=dims, encoding=_moved(x, dims))
        return attrs.evolve(reshaped, role=Role.CONSTANT, data=data)

    def keep_reshaped(
        self, inputs: Sequence[Tensor], dims: Sequence[Sequence[int]], **params: Any
    ) -> None:
        """Add the node with results of these shapes, and reshape those to what they were."""
        outputs = [
            result if tuple(shape) == result.dims else self.inner(result, "folded", dims=(*shape,))
            for result, shape in zip(self.node.outputs, dims, strict=True)
        ]
        self.keep(inputs, outputs, **params)
        for made, result in zip(outputs, self.node.outputs, strict=True):
            if made is not result:
                self.add("Reshape", [made], result)


def _moved(tensor: Tensor, dims: tuple[int, ...]) -> Encoding | None:
    """The encoding after a reshape, which must leave the axis of the channels whole."""
    encoding = tensor.encoding
    if encoding is None or isinstance(encoding, PerTensor):
        return encoding
    axis = encoding.axis + len(dims) - len(tensor.dims)
    need(axis >= 0 and dims[axis:] == tensor.dims[encoding.axis :])
    return attrs.evolve(encoding, axis=axis)
