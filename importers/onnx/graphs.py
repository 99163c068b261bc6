"""An ONNX model as one QNN graph, with its weights, and as a module of `qnn` ops."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import attrs
import numpy as np
from onnx import AttributeProto, ModelProto, helper
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.qnn.builder import Names, make_node, make_params
from npuc.dialects.qnn.convert import function_of
from npuc.dialects.qnn.graph import DataType, Graph, Node, Role, Scalar, Tensor, tensor_param
from npuc.dialects.qnn.nodes import Nodes
from npuc.dialects.qnn.shapes import is_elementwise
from npuc.importers.onnx import attributes, dequantizing, files, formulas
from npuc.importers.onnx.open_sizes import open_sizes
from npuc.importers.onnx.tensors import UnmodelledError, permuted, tensor_of
from npuc.importers.onnx.translation import Translation, translate
from npuc.importers.onnx.units import ComputedSettingError, Unit, Values, units_of
from npuc.importers.onnx.writer import names_in, replace_nodes
from npuc.ir import progress, remarks
from npuc.ir.diagnostics import Diagnostic, InputError

FOREIGN = "onnx"
"""The package of a `qnn.op` that keeps its ONNX type, operands and attributes."""
_MOST_ROUNDS = 6


def _exact(unit: Unit, with_data: bool = False) -> Translation | None:
    """`translate` leaves out a BatchNormalization's statistics, and offsets for each channel."""
    edges = (*unit.dequantizers.values(), unit.node)
    zeros = (unit.values.array("".join(e.input[2:3])) for e in edges if "quantizeL" in e.op_type)
    has_offsets = any(each is not None and each.size > 1 and each.any() for each in zeros)
    is_mixed = unit.node.op_type == "Pow" and len({*map(unit.values.element, unit.node.input)}) > 1
    if has_offsets or is_mixed or unit.node.op_type == "BatchNormalization" or _goes_wrong(unit):
        return None
    try:
        return translate(unit, with_data)
    except ComputedSettingError:
        return None


def _goes_wrong(unit: Unit) -> bool:
    """Qualcomm's compiler takes these, and its emulator then gives wrong results."""
    padding = (each.ints for each in unit.node.attribute if each.name == "output_padding")
    return unit.node.op_type == "IsNaN" or any(map(any, padding))


def _respell(model: ModelProto, costs: dict[str, None]) -> bool:
    """Write the nodes that QNN has no op for in ones that it has. False if there were none."""
    names, replacements, gone = names_in(model), {}, set[str]()
    for unit in units_of(model):
        ways = chain(attributes.ways(unit), formulas.ways(unit), dequantizing.to_floats(unit))
        for way in dequantizing.of_moves(unit) if _exact(unit) else ways:
            if unit.node.name not in gone and (writer := way.written(unit, names)):
                replacements[writer] = way.replaced
                gone.update(node.name for node in way.replaced)
                if way.cost != "exact":
                    costs[
                        f"to import {unit.node.op_type}, npuc had to {way.action}: {way.cost}"
                    ] = None
                break
    if replacements:
        replace_nodes(model, replacements)
    return bool(replacements)


def _foreign(unit: Unit) -> Node:
    """For a plugin's pass to replace."""
    node, params = unit.node, dict[str, Scalar | Tensor]()
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
            is_whole = attribute.type == AttributeProto.INTS
            value = tensor_param(value, DataType.I32 if is_whole else DataType.F32)
        elif attribute.type == AttributeProto.INT:
            value = Scalar(DataType.I32, value)
        elif attribute.type != AttributeProto.FLOAT:
            raise UnmodelledError
        params |= make_params("", **{attribute.name: value})
    absent = Tensor(f"{node.name}/absent", Role.ABSENT, DataType.F32, (1,))
    inputs, outputs = (
        tuple(tensor_of(unit, name, True) if name else absent for name in names)
        for names in (node.input, filter(None, node.output))
    )
    return Node(node.name, node.op_type, inputs, outputs, params, FOREIGN)


class _Assembly(Nodes):
    """Joins the translated nodes, with the Transposes and Reshapes that they leave out.

    An image keeps its channels last from one op to the next, through elementwise ops too.
    """

    def __init__(self, model: ModelProto) -> None:
        super().__init__(names_in(model))
        self._values = Values(model)
        self.plain: dict[str, Tensor] = {}
        self._turned: dict[str, tuple[Sequence[int], Tensor]] = {}
        self._constants: dict[Tensor, Tensor] = {}
        self._constant_names = Names()

    def _as_in_onnx(self, tensor: Tensor) -> Tensor:
        return attrs.evolve(tensor, dims=self._values.shape(tensor.name) or (1,))

    def _operand(self, wanted: Tensor, order: Sequence[int] | None) -> Tensor:
        if wanted.role in (Role.CONSTANT, Role.ABSENT):
            if wanted not in self._constants:
                is_first = self._constant_names.fresh(wanted.name) == wanted.name
                name = wanted.name if is_first else self._names.fresh(wanted.name)
                data = wanted.data and wanted.data.reshape(wanted.dims)
                self._constants[wanted] = attrs.evolve(wanted, name=name, data=data)
            return self._constants[wanted]
        x = self.plain.setdefault(wanted.name, self._as_in_onnx(wanted))
        if order and self._turned.get(x.name, (None,))[0] == order:
            x = self._turned[x.name][1]
        elif order:
            x = self.compute("Transpose", [x], perm=list(order))
        # A Cast keeps the codes, and so gives them another meaning.
        if (x.dtype, x.encoding) != (wanted.dtype, wanted.encoding):
            name = self._names.fresh(f"{x.name}.codes")
            x = self.add("Cast", [x], attrs.evolve(wanted, name=name, role=Role.INNER, dims=x.dims))
        return self.reshape(x, wanted.dims)

    def _channels_last(self, node: Node) -> tuple[Node, Mapping[str, Sequence[int]]]:
        """The elementwise node on the turned forms of its operands, if all have the same one."""
        computed = [tensor for tensor in node.inputs if tensor.role is not Role.CONSTANT]
        orders = {tuple(self._turned.get(tensor.name, ((),))[0]) for tensor in computed}
        if len(orders) != 1 or len(order := [*orders.pop()]) != len(node.outputs[0].dims):
            return node, {}

        def turned(tensor: Tensor) -> Tensor:
            if tensor.role is Role.CONSTANT and tensor.size == 1 and len(tensor.dims) == 1:
                return tensor
            spare = len(order) - len(tensor.dims)
            if spare and hasattr(tensor.encoding, "axis"):
                raise UnmodelledError
            return permuted(attrs.evolve(tensor, dims=(1,) * spare + tensor.dims), order)

        try:
            inputs, outputs = (tuple(map(turned, each)) for each in (node.inputs, node.outputs))
        except UnmodelledError:
            return node, {}
        names = (tensor.name for tensor in (*computed, *outputs))
        return attrs.evolve(node, inputs=inputs, outputs=outputs), dict.fromkeys(names, order)

    def place(self, node: Node, orders: Mapping[str, Sequence[int]]) -> None:
        if not orders and node.package != FOREIGN and is_elementwise(node):
            node, orders = self._channels_last(node)
        first = len(self.nodes)
        inputs = tuple(self._operand(each, orders.get(each.name)) for each in node.inputs)
        results = [self._as_in_onnx(each) for each in node.outputs]
        outputs = tuple(
            made
            if made == result and made.name not in orders
            else attrs.evolve(made, name=self._names.fresh(f"{made.name}.qnn"), role=Role.INNER)
            for made, result in zip(node.outputs, results, strict=True)
        )
        self.append(attrs.evolve(node, inputs=inputs, outputs=outputs))
        for made, result in zip(outputs, results, strict=True):
            self.plain[result.name] = result
            if order := orders.get(result.name):
                turned = self.reshape(made, [result.dims[axis] for axis in order])
                self._turned[result.name] = order, turned
                self.add("Transpose", [turned], result, perm=np.argsort(order).tolist())
            elif made.name != result.name:
                self.append(make_node("Reshape", [made], result))
        self.nodes[first:] = [attrs.evolve(each, source=node.name) for each in self.nodes[first:]]


def _live(nodes: Sequence[Node], outputs: Sequence[Tensor]) -> Iterator[Node]:
    """The last first."""
    needed = {tensor.name for tensor in outputs}
    for node in reversed(nodes):
        if any(tensor.name in needed for tensor in node.outputs):
            needed.update(tensor.name for tensor in node.inputs)
            yield node


def _assembled(model: ModelProto, path: Path) -> Graph:
    assembly, foreign = _Assembly(model), dict[str, None]()
    refused: dict[str, Diagnostic] = {}
    remedy = f"`npuc explain {path} --soc SOC` says what ONNX Runtime's QNN provider makes of it"
    for unit in units_of(model):
        op = unit.node.op_type
        try:
            if translation := _exact(unit, with_data=True):
                assembly.place(translation.node, translation.orders)
            else:
                assembly.place(_foreign(unit), {})
                foreign[op] = None
        except UnmodelledError:
            message, place = f"npuc cannot write this {op} as IR", unit.node.name
            refused.setdefault(op, Diagnostic(message, place=place, help=(remedy,)))
    if refused:
        raise InputError(*refused.values())
    if foreign:
        remarks.warn(
            f"npuc has no QNN form for this model's {', '.join(foreign)}",
            help=f"each stays a `qnn.op` of the package '{FOREIGN}', for a pass to replace",
        )
    if unmade := [each.name for each in model.graph.output if each.name not in assembly.plain]:
        raise InputError(f"no node computes the output '{unmade[0]}' of {path}", help="remove it")
    outputs = tuple(assembly.plain[value.name] for value in model.graph.output)
    inputs = (assembly.plain.get(value.name) for value in files.inputs_of(model))
    nodes = tuple(_live(assembly.nodes, outputs))[::-1]
    return Graph(path.stem, tuple(filter(None, inputs)), outputs, nodes)


def read_graph(path: Path, dims: files.Dims) -> Graph:
    """Inputs and outputs keep their names and axes; 64-bit integers become 32-bit."""
    costs: dict[str, None] = {}
    with tempfile.TemporaryDirectory(prefix="npuc-") as scratch, progress.stage("fold constants"):
        model = files.simplified(files.read_model(path, dims), Path(scratch), path)
        if opened := open_sizes(model, Values(model)):
            message = "this node's result has an open size, and QNN needs it fixed"
            remedy = f"`npuc explain {path} --soc SOC` says what to change"
            raise InputError(Diagnostic(message, place=next(iter(opened)), help=(remedy,)))
        for _ in range(_MOST_ROUNDS):
            if not _respell(model, costs):
                break
            model = files.simplified(model, Path(scratch), path)
    graph = _assembled(model, path)
    for cost in costs:
        remarks.warn(cost)
    return graph


def import_onnx(path: Path, dims: files.Dims) -> ModuleOp:
    return ModuleOp([function_of(read_graph(path, dims))])
