"""A growing list of QNN nodes, with shorthands that leave out those that would do nothing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.graph import DataType, Node, Role, Scalar, Tensor, literal, tensor_param
from npuc.ir.arrays import Array
from npuc.ir.weights import Weight, from_array
from npuc.passes.htp.lowering.choices import FEW_ROWS
from npuc.passes.htp.lowering.elements import Element, working_type

_SCALAR_TYPES = {bool: DataType.BOOL, int: DataType.U32, float: DataType.F32}


def _parameter(value: Any) -> Scalar | Tensor:
    if isinstance(value, Scalar | Tensor):
        return value
    if isinstance(value, list):
        return tensor_param(value)
    return Scalar(_SCALAR_TYPES[type(value)], value)


def with_size(dims: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*dims[:axis], size, *dims[axis + 1 :])


def real_values(constant: Tensor) -> Array:
    assert constant.data is not None, "lowering gives every constant its data"
    return Element.of(constant).decode(constant.data.read().reshape(constant.dims))


class Nodes:
    """Asked twice for the same node or constant, it gives the same tensor."""

    def __init__(self, origin: Operation) -> None:
        self.origin = origin
        """The op that new nodes come from."""
        self.added: list[tuple[Node, Operation]] = []
        self._names: dict[str, int] = {}
        self._made: dict[Hashable, Tensor] = {}
        self._reshaped_from: dict[str, Tensor] = {}

    def tensor(
        self,
        name: str,
        dims: Sequence[int],
        element: Element,
        role: Role = Role.INNER,
        data: Weight | None = None,
    ) -> Tensor:
        unique = name
        while unique in self._names:
            self._names[name] += 1
            unique = f"{name}.{self._names[name]}"
        self._names[unique] = 0
        return Tensor(unique, role, element.dtype, tuple(dims), element.encoding, data)

    def constant(self, name: str, data: Weight, dims: Sequence[int], element: Element) -> Tensor:
        key = (data, tuple(dims), element)
        if key not in self._made:
            self._made[key] = self.tensor(name, dims, element, Role.CONSTANT, data)
        return self._made[key]

    def array(self, name: str, real: Array, element: Element) -> Tensor:
        return self.constant(name, from_array(element.encode(real)), real.shape, element)

    def number(self, name: str, value: float, dtype: DataType) -> Tensor:
        return self.array(name, np.array([value]), Element(dtype).spanning(value, value))

    def add(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        name: str,
        dims: Sequence[int] | None = None,
        element: Element | None = None,
        **params: Any,
    ) -> Tensor:
        """A node's result, by default shaped and typed as its first input."""
        dims = inputs[0].dims if dims is None else tuple(dims)
        element = element or Element.of(inputs[0])
        key = (op_type, *(x.name for x in inputs), dims, element, repr(params))
        if key not in self._made:
            result = self._made[key] = self.tensor(name, dims, element)
            typed = {key: _parameter(value) for key, value in params.items()}
            node = Node(result.name, op_type, tuple(inputs), (result,), typed)
            self.added.append((node, self.origin))
        return self._made[key]

    def binary(self, kind: str, left: Tensor, right: Tensor, name: str, element: Element) -> Tensor:
        dims = np.broadcast_shapes(left.dims, right.dims) if left.dims != right.dims else None
        return self.add(f"ElementWise{kind}", [left, right], name, dims, element)

    def times(self, x: Tensor, factor: float, name: str) -> Tensor:
        """A product that keeps x's codes and changes their scale, which the backend gets free."""
        if factor == 1:
            return x
        constant = self.number("scale", factor, x.dtype)
        return self.binary("Multiply", x, constant, name, Element.of(x).scaled(factor))

    def reshape(self, x: Tensor, dims: Sequence[int], name: str | None = None) -> Tensor:
        dims = tuple(dims)
        if x.dims == dims:
            return x
        x = self._reshaped_from.get(x.name, x)
        if x.dims == dims:
            return x
        name = name or f"{x.name}.reshaped"
        if x.data is not None:
            if not isinstance(x.encoding, PerTensor | None):
                x = self.stored_as(x, DataType.QU16)
            assert x.data is not None
            return self.constant(name, x.data.reshape(dims), dims, Element.of(x))
        result = self.add("Reshape", [x], name, dims)
        self._reshaped_from[result.name] = x
        return result

    def transpose(self, x: Tensor, order: Sequence[int], name: str) -> Tensor:
        dims = [x.dims[axis] for axis in order]
        moved = [axis for axis in order if x.dims[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(x, dims, name)
        return self.add("Transpose", [x], name, dims, perm=list(order))

    def slice(self, x: Tensor, axis: int, start: int, stop: int, name: str) -> Tensor:
        if stop - start == x.dims[axis]:
            return x
        ranges = [[0, size, 1] for size in x.dims]
        ranges[axis] = [start, stop, 1]
        dims = with_size(x.dims, axis, stop - start)
        return self.add("StridedSlice", [x], name, dims, ranges=tensor_param(ranges, DataType.I32))

    def piece(self, x: Tensor, axis: int, index: int, count: int, name: str) -> Tensor:
        """One of `count` equal slices."""
        size = x.dims[axis] // count
        return self.slice(x, axis, index * size, (index + 1) * size, name)

    def concat(self, parts: Sequence[Tensor], axis: int, name: str) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        dims = with_size(parts[0].dims, axis, sum(part.dims[axis] for part in parts))
        return self.add("Concat", parts, name, dims, axis=axis)

    def convolve(self, inputs: Sequence[Tensor], name: str, element: Element) -> Tensor:
        """A 1×1 convolution of an image, a filter and perhaps a bias."""
        dims = (*inputs[0].dims[:3], inputs[1].dims[3])
        plain = {"stride": [1, 1], "pad_amount": [[0, 0], [0, 0]], "dilation": [1, 1], "group": 1}
        return self.add("Conv2d", inputs, name, dims, element, **plain)

    def repeated(self, image: Tensor, count: int) -> Tensor:
        """An image's channels `count` times over.

        The backend sees through a Concat or a Tile, and cuts every op that reads one into narrow
        pieces. Over many rows that costs a quarter of a layer, so a convolution copies them.
        """
        name, (_, height, width, channels) = f"{image.name}.repeated", image.dims
        if count == 1 or height * width <= FEW_ROWS or not image.dtype.is_quantized:
            return self.concat([image] * count, 3, name)
        copies = np.tile(np.eye(channels), count)[None, None]
        weight = self.array("copies", copies, Element(DataType.QS8, PerTensor(1 / 64)))
        return self.convolve([image, weight], name, Element.of(image))

    def cast(self, x: Tensor, element: Element, name: str | None = None) -> Tensor:
        """The nearest values of another element type."""
        if Element.of(x) == element:
            return x
        name = name or f"{x.name}.{element.dtype.name.lower()}"
        if x.data is not None:
            return self.array(name, real_values(x), element)
        before, after = x.dtype, element.dtype
        if before.is_quantized and after.is_quantized:
            op_type = "Convert"
        elif not before.is_quantized and not after.is_quantized:
            op_type = "Cast"
        elif before.is_float or after.is_float:
            op_type = "Quantize" if after.is_quantized else "Dequantize"
        else:
            return self.cast(self.cast(x, Element(DataType.F32)), element, name)
        return self.add(op_type, [x], name, element=element)

    def stored_as(self, x: Tensor, dtype: DataType) -> Tensor:
        """x in another type, under an encoding that holds all its values."""
        if x.dtype == dtype and isinstance(x.encoding, PerTensor | None):
            return x
        if x.data is not None and dtype.is_quantized:
            real = real_values(x)
            return self.cast(x, Element(dtype).spanning(float(real.min()), float(real.max())))
        return self.cast(x, Element.of(x).stored_as(dtype))

    def unified(self, result: Element, *operands: Tensor) -> tuple[Element, list[Tensor]]:
        """The result's element and the operands, in the one type that the backend asks of an op."""
        computed = [x.dtype for x in operands if x.data is None]
        dtype = working_type(result.dtype, *computed)
        return result.stored_as(dtype), [self.stored_as(x, dtype) for x in operands]

    def ones(self, size: int, dtype: DataType) -> Tensor:
        """Written out in full, since the backend drops a gamma that it sees to be all ones."""
        element = Element(dtype).spanning(0, 1)
        return self.constant("ones", literal(element.encode(np.ones(size)), dtype), [size], element)

    def needed_for(self, results: Sequence[Tensor]) -> list[tuple[Node, Operation]]:
        needed, kept = {tensor.name for tensor in results}, []
        for node, origin in reversed(self.added):
            if any(tensor.name in needed for tensor in node.outputs):
                needed.update(tensor.name for tensor in node.inputs)
                kept.append((node, origin))
        return kept[::-1]
