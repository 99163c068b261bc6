"""A model's nodes in the groups that a provider takes or leaves: an op with its DQs and Qs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from npuc.importers.onnx.files import opset_of
from npuc.ir.arrays import Array

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
CONTRIB = "com.microsoft"
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
# The ops whose later operands are settings, which are not quantized even if they are floats.
_DATA_OPERANDS = {"Resize": 1, "Upsample": 1, "Clip": 1, "Pad": 1, "BatchNormalization": 3}
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu")


class Values:
    """What is known of each tensor of a model."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._model, self.opset = model, opset_of(model)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {value.name for value in graph.input} - self.constants.keys()
        self.outputs = {value.name for value in graph.output}
        described = (*graph.value_info, *graph.input, *graph.output)
        self._types = {value.name: value.type.tensor_type for value in described}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def element(self, name: str) -> int:
        if name in self.constants:
            return int(self.constants[name].data_type)
        return self._types[name].elem_type if name in self._types else TensorProto.UNDEFINED

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if any of it is open."""
        if name in self.constants:
            return tuple(self.constants[name].dims)
        if name not in self._types or not self._types[name].HasField("shape"):
            return None
        dims = self._types[name].shape.dim
        is_fixed = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims)
        return tuple(dim.dim_value for dim in dims) if is_fixed else None

    def array(self, name: str) -> Array | None:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def are_constant(self, names: Iterable[str]) -> bool:
        return all(name in self.constants for name in names if name)

    def piece(self, nodes: Sequence[NodeProto], given: Sequence[ValueInfoProto] = ()) -> ModelProto:
        """A model of these nodes alone. Its inputs are as `given`, or else as they are here."""
        read = dict.fromkeys(name for node in nodes for name in node.input if name)
        made = [name for node in nodes for name in node.output if name]
        outside = [name for name in read if name not in (*made, *(each.name for each in given))]
        inputs = (
            helper.make_tensor_value_info(name, self.element(name), self.shape(name))
            for name in outside
            if name not in self.constants
        )
        outputs = [ValueInfoProto(name=name) for name in made if name not in read]
        constants = [self.constants[name] for name in outside if name in self.constants]
        graph = helper.make_graph(nodes, "piece", [*given, *inputs], outputs, constants)
        opsets, version = self._model.opset_import, max(4, self._model.ir_version)
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)


@attrs.frozen(eq=False)
class Unit:
    """`dequantizers` and `quantizers` are by the name of the node's own operand or result."""

    node: NodeProto
    values: Values
    dequantizers: dict[str, NodeProto] = attrs.Factory(dict)
    quantizers: dict[str, NodeProto] = attrs.Factory(dict)

    @property
    def members(self) -> list[NodeProto]:
        return [*self.dequantizers.values(), self.node, *self.quantizers.values()]

    @property
    def is_quantized(self) -> bool:
        return bool(self.dequantizers)

    @property
    def open_sized(self) -> str | None:
        """A tensor of the node's whose shape is not known, if there is one."""
        names = filter(None, (*self.node.input, *self.node.output))
        return next((name for name in names if self.values.shape(name) is None), None)

    def setting(self, name: str, default: Any = None, operand: int | None = None) -> Any:
        """An attribute, or the constant operand that later opsets have in its place."""
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        if operand is None or not "".join(self.node.input[operand : operand + 1]):
            return default
        if (array := self.values.array(self.node.input[operand])) is None:
            raise ComputedSettingError(name)
        return array.tolist()


class ComputedSettingError(Exception):
    """What QNN takes as a parameter is, in this node, computed as the model runs."""


def _floats(names: Sequence[str], values: Values) -> list[str]:
    return [name for name in names if name and values.element(name) in FLOATS]


def _grouped(node: NodeProto, values: Values) -> Unit:
    """An op is quantized if all its floats are, and its activations have one type."""
    operands = _floats(node.input[: _DATA_OPERANDS.get(node.op_type)], values)
    results = _floats(node.output, values)
    makers = {name: values.makers.get(name) for name in operands}
    before = {
        name: maker for name, maker in makers.items() if maker and maker.op_type == DEQUANTIZE
    }
    after = {
        name: readers[0]
        for name in results
        if len(readers := values.readers[name]) == 1 and readers[0].op_type == QUANTIZE
    }
    is_whole = before and len(before) == len(makers) and len(after) == len(results)
    if not is_whole or values.outputs & {*operands, *results}:
        return Unit(node, values)
    has_weights = node.op_type in _WITH_WEIGHTS or node.op_type.endswith("Normalization")
    activations = [dq.input[0] for dq in list(before.values())[: 1 if has_weights else None]]
    types = set(map(values.element, (*activations, *(q.output[0] for q in after.values()))))
    return Unit(node, values, before, after) if len(types) == 1 else Unit(node, values)


def units_of(model: ModelProto) -> Iterator[Unit]:
    """In the model's order. A Q that stands alone takes in a DQ that stands alone before it."""
    values, edges = Values(model), (QUANTIZE, DEQUANTIZE)
    units = {n.name: _grouped(n, values) for n in model.graph.node if n.op_type not in edges}
    taken = {member.name for unit in units.values() for member in unit.members}
    for node in model.graph.node:
        if node.op_type == QUANTIZE and node.name not in taken:
            maker, name = values.makers.get(node.input[0]), node.input[0]
            is_paired = maker and maker.op_type == DEQUANTIZE and name not in values.outputs
            units[node.name] = Unit(node, values, {name: maker} if maker and is_paired else {})
            taken |= {member.name for member in units[node.name].members}
    for node in model.graph.node:
        if node.name in units or node.name not in taken:
            yield units.get(node.name) or Unit(node, values)
