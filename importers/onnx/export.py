"""The QNN nodes that repair a unit, written as ONNX: each quantized op between DQs and a Q."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from onnx import NodeProto, TensorProto, helper

from npuc.dialects.encodings import PerAxis, PerTensor
from npuc.dialects.qnn.graph import DataType, Node, Role, Tensor
from npuc.dialects.qnn.op_table import MODES, REDUCTIONS, operation_of
from npuc.importers.onnx.tensors import PLAIN_TYPES, UnmodelledError, permuted
from npuc.importers.onnx.translation import PAD_SCHEMES, SAME_OPERANDS, Translation
from npuc.importers.onnx.units import CONTRIB, DEQUANTIZE, FLOATS, QUANTIZE
from npuc.importers.onnx.writer import Writer

_ONNX_NAMES = {qnn: onnx for onnx, qnn in SAME_OPERANDS.items()}
_ELEMENTS = {dtype: element for element, dtype in PLAIN_TYPES.items()}
_CONVERSIONS = ("Convert", "Quantize", "Dequantize", "Cast")
_FIRST_WITH_16_BITS = 21
_RESIZE_ATTRIBUTES = {
    "interpolation_mode": "mode",
    "transformation_mode": "coordinate_transformation_mode",
    "nearest_mode": "nearest_mode",
}


@attrs.frozen
class _Value:
    """An ONNX value. With an `order`, its axes are still ONNX's, and that turns them to QNN's."""

    name: str
    element: int
    order: Sequence[int] | None = None


def _reduce(write: Writer, node: Node, x: str) -> str:
    keep, axes = int(bool(node.param("keep_dims"))), node.param("axes")
    if write.opset >= (13 if node.type == "ReduceSum" else 18):
        return write(node.type, x, write.constant(axes, np.int64), keepdims=keep)
    return write(node.type, x, axes=axes, keepdims=keep)


def _slice(write: Writer, node: Node, x: str) -> str:
    starts, ends, steps = np.transpose(node.param("ranges"))
    ends = np.where(ends < 0, np.iinfo(np.int32).min, ends)
    settings = (starts, ends, range(len(steps)), steps)
    return write("Slice", x, *(write.constant(each, np.int64) for each in settings))


def _pad(write: Writer, node: Node, x: str) -> str:
    if node.param("pad_constant_value"):
        raise UnmodelledError
    pads = write.constant(np.transpose(node.param("pad_amount")).ravel(), np.int64)
    return write("Pad", x, pads, mode=PAD_SCHEMES[node.param("scheme")])


def _matmul(write: Writer, node: Node, *operands: str) -> str:
    if len(operands) > 2 or node.param("transpose_in0") or node.param("transpose_in1"):
        raise UnmodelledError
    return write("MatMul", *operands)


def _split(write: Writer, node: Node, x: str) -> list[str]:
    sizes = [result.dims[node.param("axis")] for result in node.outputs]
    operands = [x, write.constant(sizes, np.int64)]
    return write.many("Split", operands, len(sizes), axis=node.param("axis"))


def _fully_connected(write: Writer, node: Node, *operands: str) -> str:
    if len(node.inputs[0].dims) != 2:
        raise UnmodelledError
    return write("Gemm", *operands, transB=1)


_WRITERS: dict[str, Callable[..., str | list[str]]] = {
    **dict.fromkeys(_ONNX_NAMES, lambda w, n, *xs: w(_ONNX_NAMES[operation_of(n)], *xs)),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(
        ("Softmax", "LogSoftmax", "Concat", "Gather"),
        lambda w, n, *xs: w(n.type, *xs, axis=n.param("axis", -1)),
    ),
    "Reshape": lambda w, n, x: w.reshape(x, n.outputs[0].dims),
    "Transpose": lambda w, n, x: w("Transpose", x, perm=n.param("perm")),
    "Tile": lambda w, n, x: w("Tile", x, w.constant(n.param("multiples"), np.int64)),
    "StridedSlice": _slice,
    "Pad": _pad,
    "Split": _split,
    "MatMul": _matmul,
    "FullyConnected": _fully_connected,
}


def _changed_attributes(node: Node, before: Node) -> dict[str, Any]:
    """The ONNX attributes that stand for the parameters that a repair has changed."""
    attributes: dict[str, Any] = {}
    for name in {*node.params, *before.params}:
        if (value := node.param(name)) == before.param(name):
            continue
        if name in ("stride", "dilation"):
            attributes[f"{name}s"] = value
        elif name == "pad_amount":
            attributes |= {"pads": np.transpose(value).ravel().tolist(), "auto_pad": None}
        elif name in ("axis", "group", "largest", "keep_dims") and node.type != "CumulativeSum":
            attributes[name.replace("_", "")] = int(value or 0)
        elif name == "axes" and "Norm" in node.type:
            attributes["axis"] = value[0]
        elif name == "rounding_mode":
            attributes["ceil_mode"] = value
        elif name in _RESIZE_ATTRIBUTES and value is not None:
            attributes[_RESIZE_ATTRIBUTES[name]] = MODES["Resize"][name][value]
        else:
            raise UnmodelledError
    return attributes


class _Export:
    def __init__(self, translation: Translation, write: Writer) -> None:
        self._translation, self._write, self._unit = translation, write, translation.unit
        node, values = translation.node, translation.unit.values
        self._known = {
            t.name: _Value(t.name, values.element(t.name), translation.orders.get(t.name))
            for t in node.inputs
        }
        own = (*self._unit.node.input, *self._unit.node.output)
        self._float = next((e for e in map(values.element, own) if e in FLOATS), TensorProto.FLOAT)

    def _element(self, tensor: Tensor) -> int:
        """Floats among codes are halves. Else the provider would take DQ, op and Q as one again."""
        if tensor.dtype.is_quantized:
            return self._float
        is_among_codes = tensor.dtype.is_float and self._unit.is_quantized
        return TensorProto.FLOAT16 if is_among_codes else _ELEMENTS[tensor.dtype]

    def _edge(self, op: str, name: str, tensor: Tensor) -> str:
        """A Q or a DQ, with the tensor's encoding."""
        encoding, write, attributes = tensor.encoding, self._write, dict[str, Any]()
        if isinstance(encoding, PerTensor):
            scales, zeros = np.array(encoding.scale), np.array(-encoding.offset)
        elif isinstance(encoding, PerAxis) and encoding.scales:
            scales, attributes["axis"] = encoding.scales.read().ravel(), encoding.axis
            zeros = np.zeros(scales.shape)
        else:
            raise UnmodelledError
        if tensor.dtype.bits == 16 and write.opset < _FIRST_WITH_16_BITS:
            attributes["domain"] = CONTRIB
        scale = write.constant(scales, helper.tensor_dtype_to_np_dtype(self._float))
        return write(op, name, scale, write.constant(zeros, tensor.dtype.numpy), **attributes)

    def _cast(self, value: _Value, element: int) -> _Value:
        if value.element == element:
            return value
        return _Value(self._write("Cast", value.name, to=element), element, value.order)

    def _constant(self, tensor: Tensor, order: Sequence[int] | None) -> _Value:
        if order:
            shape = self._unit.values.shape(self._unit.node.input[1]) or ()
            spare = len(tensor.dims) - len(order) if len(shape) == len(order) else 0
            encoding = tensor.encoding
            if isinstance(encoding, PerAxis):
                encoding = attrs.evolve(encoding, axis=encoding.axis - spare)
            tensor = attrs.evolve(tensor, dims=tensor.dims[spare:], encoding=encoding)
            tensor = permuted(tensor, np.argsort(order).tolist())
        if tensor.data is None:
            raise UnmodelledError
        element, array = self._element(tensor), tensor.data.read().reshape(tensor.dims)
        if not tensor.dtype.is_quantized:
            stored = helper.tensor_dtype_to_np_dtype(element)
            return _Value(self._write.constant(array, stored), element, order)
        codes = self._write.constant(array, tensor.dtype.numpy)
        return _Value(self._edge(DEQUANTIZE, codes, tensor), element, order)

    def _real(self, tensor: Tensor, order: Sequence[int] | None = None) -> _Value:
        """What an op reads: numbers, not codes. A new constant is laid out for `order`."""
        value = self._known.get(tensor.name)
        if value is None or (tensor.role is Role.CONSTANT and value.order != order):
            return self._constant(tensor, order)
        if not tensor.dtype.is_quantized:
            return value
        edges = (*self._unit.dequantizers.values(), self._unit.node)
        if own := next(
            (e for e in edges if e.op_type == DEQUANTIZE and e.input[0] == value.name), None
        ):
            return _Value(self._write.like(own, *own.input), self._float, value.order)
        return _Value(self._edge(DEQUANTIZE, value.name, tensor), self._float, value.order)

    def _store(self, tensor: Tensor, value: _Value) -> None:
        if tensor.dtype.is_quantized:
            name = self._edge(QUANTIZE, self._cast(value, self._float).name, tensor)
            value = _Value(name, helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy), value.order)
        self._known[tensor.name] = value

    def _laid_out(self, tensor: Tensor, order: Sequence[int] | None) -> _Value:
        """The tensor's numbers with ONNX's axes, given their `order`, or else with QNN's."""
        value = self._real(tensor, order)
        if value.order == order:
            return value
        if self._translation.is_view:
            raise UnmodelledError
        perm = value.order or np.argsort(order or ()).tolist()
        turned = _Value(self._write("Transpose", value.name, perm=perm), value.element, order)
        self._store(tensor, turned)
        return self._real(tensor, order)

    def _own_node(self, node: Node) -> None:
        """The unit's ONNX node again, with other operands."""
        before, original, values = self._translation.node, self._unit.node, self._unit.values
        copy, orders = NodeProto(), self._translation.orders
        copy.CopyFrom(original)
        changed = _changed_attributes(node, before)
        kept = [each for each in original.attribute if each.name not in changed]
        del copy.attribute[:], copy.input[len(node.inputs) : len(before.inputs)]
        copy.attribute.extend(kept)
        copy.attribute.extend(
            helper.make_attribute(*i) for i in changed.items() if i[1] is not None
        )
        for index, (tensor, was) in enumerate(zip(node.inputs, before.inputs, strict=False)):
            value, element = self._laid_out(tensor, orders.get(was.name)), self._element(tensor)
            is_index = values.element(was.name) == TensorProto.INT64 and tensor.dtype is was.dtype
            copy.input[index] = self._cast(value, TensorProto.INT64 if is_index else element).name
        if (first := self._element(node.inputs[0])) != values.element(original.input[0]):
            # Settings such as Clip's bounds have the type of the data.
            for index in range(len(node.inputs), len(copy.input) * (original.op_type != "Resize")):
                if copy.input[index] and values.element(copy.input[index]) in FLOATS:
                    copy.input[index] = self._write("Cast", copy.input[index], to=first)
        is_first = all(each.name != copy.name for each in self._write.nodes)
        copy.name = copy.name if is_first else self._write.fresh(copy.op_type)
        copy.output[:] = [self._write.fresh("output") for _ in node.outputs]
        self._write.nodes.append(copy)
        for name, tensor, was in zip(list(copy.output), node.outputs, before.outputs, strict=True):
            is_index = values.element(was.name) == TensorProto.INT64
            element = TensorProto.INT64 if is_index else self._element(tensor)
            self._store(tensor, _Value(name, element, orders.get(was.name)))

    def _node(self, node: Node) -> None:
        before, result = self._translation.node, node.outputs[0]
        shapes = ([t.dims for t in (*each.inputs, *each.outputs)] for each in (node, before))
        is_retyped = next(shapes) == next(shapes) and node.params == before.params
        if node.type in _CONVERSIONS:
            value = self._real(node.inputs[0])
            self._store(result, self._cast(value, self._element(result)))
        elif node.type == before.type and is_retyped:
            self._own_node(node)
        elif self._translation.is_view:
            raise UnmodelledError
        elif writer := _WRITERS.get(operation_of(node)):
            operands = [self._cast(self._laid_out(t, None), self._element(t)) for t in node.inputs]
            names = writer(self._write, node, *(each.name for each in operands))
            for name, tensor in zip(np.ravel(names).tolist(), node.outputs, strict=True):
                self._store(tensor, _Value(name, self._element(tensor)))
        elif node.type == before.type and len(node.inputs) <= len(before.inputs):
            self._own_node(node)
        else:
            raise UnmodelledError

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._node(node)
        values, orders = self._unit.values, self._translation.orders
        for result in self._translation.node.outputs:
            if self._known[result.name].order != orders.get(result.name):
                self._laid_out(result, orders.get(result.name))
            value = self._cast(self._known[result.name], values.element(result.name))
            if values.shape(result.name) == () and len(nodes) > 1:
                value = _Value(self._write.reshape(value.name, []), 0)
            self._write.rename(value.name, result.name)


def export(translation: Translation, nodes: Sequence[Node], write: Writer) -> bool:
    """Write the nodes that replace the translated one. It fails if ONNX has no words for them."""
    if any(t.dtype in (DataType.I64, DataType.U64) for n in nodes for t in (*n.inputs, *n.outputs)):
        return False
    _Export(translation, write).run(nodes)
    return True
