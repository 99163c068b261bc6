"""New ONNX nodes that take the place of a unit's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from npuc.dialects.qnn.builder import Names
from npuc.importers.onnx.tensors import UnmodelledError
from npuc.importers.onnx.units import CONTRIB, ComputedSettingError, Unit


def names_in(model: ModelProto) -> Names:
    graph = model.graph
    written = (name for node in graph.node for name in (node.name, *node.output))
    return Names((*written, *(each.name for each in (*graph.initializer, *graph.input))))


class Writer:
    """Whatever it names begins with the name of the unit's node, so it can be traced to that."""

    def __init__(self, unit: Unit, names: Names) -> None:
        self.unit, self.opset, self._names = unit, unit.values.opset, names
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def fresh(self, suffix: str) -> str:
        return self._names.fresh(f"{self.unit.node.name}/{suffix}")

    def constant(self, values: Any, dtype: Any = None) -> str:
        self.constants.append(
            numpy_helper.from_array(np.asarray(values, dtype), self.fresh("value"))
        )
        return self.constants[-1].name

    def dtype_of(self, name: str) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.unit.values.element(name))

    def number(self, value: object) -> str:
        """A constant with the type of the node's result."""
        return self.constant(value, self.dtype_of(self.unit.node.output[0]))

    def many(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self.fresh(f"{op}_output") for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, self.fresh(op), **attributes))
        return outputs

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.many(op, inputs, 1, **attributes)[0]

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self("Reshape", x, self.constant(shape, np.int64))

    def like(self, node: NodeProto, *inputs: str, op: str | None = None) -> str:
        """The first result of a node with that one's attributes, and these operands."""
        result = self(op or node.op_type, *inputs, domain=node.domain)
        self.nodes[-1].attribute.extend(node.attribute)
        return result

    def spell(self, formula: Callable[..., str | None]) -> bool:
        """Have the node's one result be what the formula writes from its operands, if anything."""
        first, *others = filter(None, self.unit.node.output)
        if others or not (result := formula(self, *self.unit.node.input)):
            return False
        self.rename(result, first)
        return True

    def rename(self, old: str, new: str) -> None:
        """Have the value that is called `old` here be the model's `new`."""
        if not any(old in node.output for node in self.nodes):
            old = self("Identity", old)
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]


@attrs.frozen
class Way:
    """One way to write a unit otherwise. `write` says if it could, and `replaced` then go."""

    action: str
    cost: str
    write: Callable[[Writer], bool]
    replaced: Sequence[NodeProto]

    def written(self, unit: Unit, names: Names) -> Writer | None:
        writer = Writer(unit, names)
        try:
            return writer if not unit.open_sized and self.write(writer) else None
        except (UnmodelledError, ComputedSettingError):
            return None


def _without_dead(nodes: Sequence[NodeProto], outputs: set[str]) -> Sequence[NodeProto]:
    if any(each.HasField("g") for node in nodes for each in node.attribute):
        return nodes  # a subgraph may read anything
    needed, alive = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(filter(None, node.input))
            alive.append(node)
    return alive[::-1]


def replace_nodes(model: ModelProto, replacements: Mapping[Writer, Sequence[NodeProto]]) -> None:
    """Put each writer's nodes where its unit's node was, and drop what is then unread."""
    graph = model.graph
    gone = {node.name for nodes in replacements.values() for node in nodes}
    places = {writer.unit.node.name: writer for writer in replacements}
    nodes: list[NodeProto] = []
    for node in graph.node:
        nodes += (
            places[node.name].nodes if node.name in places else [node] * (node.name not in gone)
        )
    live = _without_dead(nodes, {value.name for value in graph.output})
    copies = [NodeProto.FromString(node.SerializeToString()) for node in live]
    del graph.node[:]
    graph.node.extend(copies)
    graph.initializer.extend(tensor for writer in replacements for tensor in writer.constants)
    if any(node.domain == CONTRIB for node in copies) and all(
        each.domain != CONTRIB for each in model.opset_import
    ):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
