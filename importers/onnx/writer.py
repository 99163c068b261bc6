"""New ONNX nodes that take the place of a unit's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from npuc.dialects.qnn.builder import Names
from npuc.importers.onnx.units import DEQUANTIZE, Unit

CONTRIB = "com.microsoft"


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

    def many(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self.fresh(f"{op}_output") for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, self.fresh(op), **attributes))
        return outputs

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.many(op, inputs, 1, **attributes)[0]

    def rename(self, old: str, new: str) -> None:
        """Have the value that is called `old` here be the model's `new`."""
        if not any(old in node.output for node in self.nodes):
            old = self("Identity", old)
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]


def replace_nodes(model: ModelProto, replacements: Mapping[Writer, Sequence[NodeProto]]) -> None:
    """Put each writer's nodes where the last of the nodes that it replaces was."""
    graph = model.graph
    gone = {node.name for nodes in replacements.values() for node in nodes}
    places = {writer.unit.node.name: writer for writer in replacements}
    nodes: list[NodeProto] = []
    for node in graph.node:
        nodes += (
            places[node.name].nodes if node.name in places else [node] * (node.name not in gone)
        )
    read = {name for node in nodes for name in node.input} | {value.name for value in graph.output}
    has_subgraphs = any(each.HasField("g") for node in nodes for each in node.attribute)
    live = (n for n in nodes if has_subgraphs or n.op_type != DEQUANTIZE or n.output[0] in read)
    copies = [NodeProto.FromString(node.SerializeToString()) for node in live]
    del graph.node[:]
    graph.node.extend(copies)
    graph.initializer.extend(tensor for writer in replacements for tensor in writer.constants)
    if any(node.domain == CONTRIB for node in copies) and all(
        each.domain != CONTRIB for each in model.opset_import
    ):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
