"""The twin: QNN graphs run on the host in NumPy, with the NPU's integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import Graph, Node, Role, Tensor
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.weights import Weight, function_named

Observer: TypeAlias = Callable[[Node, Sequence[Array], Sequence[Array]], None]
"""Told each node that ran, with the codes of its inputs and outputs."""

# A constant that is read through only these stays a view of its mapped file.
_VIEWS = frozenset({"reshape", "slice", "transpose"})


class Constants:
    """Reads weights once for all graphs, mapping each blob once however many slices it gives."""

    def __init__(self) -> None:
        self._arrays: dict[Weight, Array] = {}

    def read(self, weight: Weight) -> Array:
        if (array := self._arrays.get(weight)) is None:
            source, *rest = weight.arguments
            if weight.function in _VIEWS and isinstance(source, Weight):
                array = function_named(weight.function)(self.read(source), *rest)
            else:
                array = weight.read()
            self._arrays[weight] = array
        return array

    def codes(self, tensor: Tensor) -> Array:
        if tensor.data is None:
            raise InputError(f"cannot simulate {tensor.name}: the graph leaves out its values")
        return self.read(tensor.data).astype(tensor.dtype.numpy, copy=False).reshape(tensor.dims)


@attrs.frozen
class _Instruction:
    node: Node
    kernel: semantics.Kernel
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    frees: tuple[str, ...]


class _Program:
    """One graph, ready to run."""

    def __init__(self, graph: Graph, htp_version: int | None, constants: Constants) -> None:
        self._graph = graph
        self._constants = {
            name: constants.codes(tensor)
            for name, tensor in graph.tensors().items()
            if tensor.role == Role.CONSTANT
        }
        needed = {tensor.name for tensor in graph.outputs}
        self._instructions: list[_Instruction] = []
        for node in reversed(graph.nodes):
            reads = tuple(tensor.name for tensor in node.inputs)
            writes = tuple(tensor.name for tensor in node.outputs)
            frees = tuple({*reads, *writes} - needed)
            needed.update(reads)
            kernel = semantics.prepare(node, htp_version, constants.read)
            self._instructions.append(_Instruction(node, kernel, reads, writes, frees))
        self._instructions.reverse()

    def run(self, inputs: Mapping[str, Array], observer: Observer | None) -> dict[str, Array]:
        values = self._constants | {t.name: self._input(t, inputs) for t in self._graph.inputs}
        # Overflow and division by zero saturate on the NPU, as they do here once encoded.
        with np.errstate(all="ignore"):
            for instruction in self._instructions:
                operands = [values[name] for name in instruction.reads]
                results = instruction.kernel(*operands)
                values.update(zip(instruction.writes, results, strict=True))
                if observer:
                    observer(instruction.node, operands, results)
                for name in instruction.frees:
                    del values[name]
        return {tensor.name: values[tensor.name] for tensor in self._graph.outputs}

    def _input(self, tensor: Tensor, inputs: Mapping[str, Array]) -> Array:
        given = inputs.get(tensor.name)
        if given is None or given.dtype != tensor.dtype.numpy or given.size != np.prod(tensor.dims):
            found = "nothing" if given is None else f"{given.dtype}{list(given.shape)}"
            raise InputError(
                f"the graph {self._graph.name} takes {tensor.name} as "
                f"{tensor.dtype.numpy}{list(tensor.dims)}, and was given {found}"
            )
        return given.reshape(tensor.dims)


class Twin:
    """Runs graphs by name, on stored codes. `load` is asked for each when it first runs.

    Without an HTP version, every op rounds to the nearest code.
    """

    def __init__(self, load: Callable[[str], Graph], htp_version: int | None = None) -> None:
        self.observer: Observer | None = None
        self._load, self._htp_version = load, htp_version
        self._constants = Constants()
        self._programs: dict[str, _Program] = {}

    def run(self, graph_name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if graph_name not in self._programs:
            graph = self._load(graph_name)
            self._programs[graph_name] = _Program(graph, self._htp_version, self._constants)
        return self._programs[graph_name].run(inputs, self.observer)


def run_graph(
    graph: Graph, inputs: Mapping[str, Array], htp_version: int | None = None
) -> dict[str, Array]:
    """Run one graph once."""
    return Twin(lambda _: graph, htp_version).run(graph.name, inputs)
