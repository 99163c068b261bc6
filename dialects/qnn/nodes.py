"""A growing list of QNN nodes, with shorthands that leave out those that would do nothing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.builder import Names, make_node
from npuc.dialects.qnn.elements import Element, working_type
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor, literal
from npuc.dialects.qnn.shapes import result_dims
from npuc.ir.arrays import Array
from npuc.ir.weights import Weight, from_array


def real_values(constant: Tensor) -> Array:
    assert constant.data is not None
    return Element.of(constant).decode(constant.data.read().reshape(constant.dims))


class Nodes:
    """Lowering and repair both write with this. Asked twice for one thing, it gives one tensor."""

    def __init__(self, names: Names) -> None:
        self.nodes: list[Node] = []
        self._names = names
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
        unique = self._names.fresh(name)
        return Tensor(unique, role, element.dtype, tuple(dims), element.encoding, data)

    def stored(self, name: str, data: Weight, dims: Sequence[int], element: Element) -> Tensor:
        key = (data, tuple(dims), element)
        if key not in self._made:
            self._made[key] = self.tensor(name, dims, element, Role.CONSTANT, data)
        return self._made[key]

    def array(self, name: str, real: Array, element: Element) -> Tensor:
        return self.stored(name, from_array(element.encode(real)), real.shape, element)

    def number(self, name: str, value: float, dtype: DataType) -> Tensor:
        return self.array(name, np.array([value]), Element(dtype).spanning(value, value))

    def append(self, node: Node) -> None:
        self.nodes.append(node)

    def add(self, op: str, inputs: Sequence[Tensor], result: Tensor, **params: Any) -> Tensor:
        """Add a node that writes `result`."""
        self.append(make_node(op, inputs, result, **params))
        return result

    def compute(
        self,
        op: str,
        inputs: Sequence[Tensor],
        name: str | None = None,
        element: Element | None = None,
        **params: Any,
    ) -> Tensor:
        """Add a node, and return its result, which by default has the first input's element."""
        element = element or Element.of(inputs[0])
        key = (op, *(x.name for x in inputs), element, repr(params))
        if key not in self._made:
            node = make_node(op, inputs, inputs[0], **params)
            name = name or self.name_for(op.removeprefix("ElementWise").lower(), inputs[0])
            result = self._made[key] = self.tensor(name, result_dims(node)[0], element)
            self.append(Node(result.name, op, node.inputs, (result,), node.params))
        return self._made[key]

    def compute_all(
        self,
        op: str,
        inputs: Sequence[Tensor],
        name: str,
        elements: Sequence[Element],
        **params: Any,
    ) -> list[Tensor]:
        """Add a node that has a result for each of `elements`, and return them all."""
        node = make_node(op, inputs, *[inputs[0]] * len(elements), **params)
        shapes = zip(result_dims(node), elements, strict=True)
        results = [self.tensor(name, dims, element) for dims, element in shapes]
        self.append(Node(results[0].name, op, node.inputs, tuple(results), node.params))
        return results

    def name_for(self, suffix: str, operand: Tensor) -> str:
        """The name of a result that was given none."""
        return f"{operand.name}.{suffix}"

    def binary(self, kind: str, left: Tensor, right: Tensor, name: str, element: Element) -> Tensor:
        return self.compute(f"ElementWise{kind}", [left, right], name, element)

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
            return self.stored(name, x.data.reshape(dims), dims, Element.of(x))
        if (key := (x.name, dims)) not in self._made:
            self._made[key] = self.add("Reshape", [x], self.tensor(name, dims, Element.of(x)))
            self._reshaped_from[self._made[key].name] = x
        return self._made[key]

    def transpose(self, x: Tensor, order: Sequence[int], name: str) -> Tensor:
        dims = [x.dims[axis] for axis in order]
        moved = [axis for axis in order if x.dims[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(x, dims, name)
        return self.compute("Transpose", [x], name, perm=list(order))

    def slice(self, x: Tensor, axis: int, start: int, stop: int, name: str) -> Tensor:
        if stop - start == x.dims[axis]:
            return x
        ranges = [[0, size, 1] for size in x.dims]
        ranges[axis] = [start, stop, 1]
        return self.compute("StridedSlice", [x], name, ranges=ranges)

    def piece(self, x: Tensor, axis: int, index: int, count: int, name: str) -> Tensor:
        """One of `count` equal slices."""
        size = x.dims[axis] // count
        return self.slice(x, axis, index * size, (index + 1) * size, name)

    def concat(self, parts: Sequence[Tensor], axis: int, name: str) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        return self.compute("Concat", parts, name, axis=axis)

    def convolve(self, inputs: Sequence[Tensor], name: str, element: Element) -> Tensor:
        """A 1×1 convolution of an image, a filter and perhaps a bias."""
        plain: dict[str, Any] = {
            "stride": [1, 1],
            "pad_amount": [[0, 0], [0, 0]],
            "dilation": [1, 1],
            "group": 1,
        }
        return self.compute("Conv2d", inputs, name, element, **plain)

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
        return self.compute(op_type, [x], name, element)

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
        return self.stored("ones", literal(element.encode(np.ones(size)), dtype), [size], element)
