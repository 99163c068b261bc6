"""The twin: QNN graphs run on the host in NumPy, with the NPU's integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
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

_Codes: TypeAlias = Mapping[str, Array]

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


class _Values(dict[str, Array]):
    """A run's live values. A constant that is not among them is read afresh at each use."""

    constants: Mapping[str, Tensor]

    def __missing__(self, name: str) -> Array:
        return Constants().codes(self.constants[name])


class _Program:
    """One graph, ready to run."""

    def __init__(
        self, graph: Graph, version: int | None, constants: Constants, keeps: bool
    ) -> None:
        self._graph, self._version, self._read = graph, version, constants.read
        self._constants = {n: t for n, t in graph.tensors().items() if t.role == Role.CONSTANT}
        self._kept = {name: constants.codes(t) for name, t in self._constants.items() if keeps}
        needed = {*self._constants, *(tensor.name for tensor in graph.outputs)}
        self._instructions: list[_Instruction] = []
        for node in reversed(graph.nodes):
            reads = tuple(tensor.name for tensor in node.inputs)
            writes = tuple(tensor.name for tensor in node.outputs)
            frees = tuple({*reads, *writes} - needed)
            needed.update(reads)
            kernel = semantics.prepare(node, version, constants.read)
            self._instructions.append(_Instruction(node, kernel, reads, writes, frees))
        self._instructions.reverse()

    def run(self, calls: Sequence[_Codes], observer: Observer | None) -> list[dict[str, Array]]:
        """The calls go through the graph together, a node at a time."""
        runs = [self._start(inputs) for inputs in calls]
        # Overflow and division by zero saturate on the NPU, as they do here once encoded.
        with np.errstate(all="ignore"):
            for instruction in self._instructions:
                shared = self._convolve_together(instruction, runs) if len(runs) > 1 else None
                for values in runs:
                    if shared:
                        operands, results = next(shared)
                    else:
                        operands = [values[name] for name in instruction.reads]
                        results = instruction.kernel(*operands)
                    values.update(zip(instruction.writes, results, strict=True))
                    if observer:
                        observer(instruction.node, operands, results)
                    for name in instruction.frees:
                        del values[name]
        return [{t.name: values[t.name] for t in self._graph.outputs} for values in runs]

    def _start(self, inputs: _Codes) -> _Values:
        values = _Values(self._kept)
        values.constants = self._constants
        values.update((tensor.name, self._input(tensor, inputs)) for tensor in self._graph.inputs)
        return values

    def _convolve_together(
        self, instruction: _Instruction, runs: Sequence[_Values]
    ) -> Iterator[tuple[list[Array], tuple[Array, ...]]] | None:
        """Each run's operands and results, from one batch that reads the weights once."""
        node = instruction.node
        if node.type != "Conv2d" or any(t.role != Role.CONSTANT for t in node.inputs[1:]):
            return None
        x, y = (
            attrs.evolve(tensor, dims=(len(runs) * tensor.dims[0], *tensor.dims[1:]))
            for tensor in (node.inputs[0], node.outputs[0])
        )
        batched = attrs.evolve(node, inputs=(x, *node.inputs[1:]), outputs=(y,))
        inputs, weights = [run[x.name] for run in runs], [runs[0][n] for n in instruction.reads[1:]]
        kernel = semantics.prepare(batched, self._version, self._read)
        results = np.split(kernel(np.concatenate(inputs), *weights)[0], len(runs))
        return (([each, *weights], (out,)) for each, out in zip(inputs, results, strict=True))

    def _input(self, tensor: Tensor, inputs: _Codes) -> Array:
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

    Without an HTP version, every op rounds to the nearest code. With `keeps_weights` switched off
    before the first run, only one node's weights are mapped at a time.
    """

    def __init__(self, load: Callable[[str], Graph], htp_version: int | None = None) -> None:
        self.observer: Observer | None = None
        self.keeps_weights = True
        self.load, self._htp_version = load, htp_version
        self._constants = Constants()
        self._programs: dict[str, _Program] = {}

    def run(self, graph_name: str, inputs: _Codes) -> dict[str, Array]:
        return self.run_many(graph_name, [inputs])[0]

    def run_many(self, graph_name: str, calls: Sequence[_Codes]) -> list[dict[str, Array]]:
        """What `run` gives for each set of inputs, but sooner."""
        if graph_name not in self._programs:
            self._programs[graph_name] = _Program(
                self.load(graph_name), self._htp_version, self._constants, self.keeps_weights
            )
        return self._programs[graph_name].run(calls, self.observer)


def run_graph(
    graph: Graph, inputs: Mapping[str, Array], htp_version: int | None = None
) -> dict[str, Array]:
    """Run one graph once."""
    return Twin(lambda _: graph, htp_version).run(graph.name, inputs)
