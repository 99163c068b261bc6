"""One graph, planned once and then run in C. Python does only the nodes that the kernels lack."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import Graph, Node, Tensor
from npuc.dialects.qnn.semantics import products
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.twin import instructions
from npuc.runtime.twin.attention import Attention, find_attention
from npuc.runtime.twin.instructions import RAW, Op, UnsupportedError
from npuc.runtime.twin.library import Machine, Tables, numpy_exp
from npuc.runtime.twin.lowering import Lowering, Shared
from npuc.runtime.twin.memory import Buffer, View, address, aligned_zeros, dense_strides, place
from npuc.runtime.twin.products import lower_product
from npuc.runtime.twin.schedule import Schedule
from npuc.runtime.twin.watching import Observer, Selective, Watch

_See = Callable[[View], Array]


class Plan:
    """A schedule for so many calls of a graph at once."""

    def __init__(self, graph: Graph, shared: Shared, calls: int, observer: Observer | None) -> None:
        self.graph, self.schedule = graph, Schedule(calls)
        self.in_numpy: list[Node] = []
        self._to, self._observer, self._last_told = Lowering(self.schedule, shared), observer, 0
        self.inputs = [self._input(tensor) for tensor in graph.inputs]
        for node, attention, watch in self._needed():
            try:
                self._lower(node, attention)
            except (ValueError, IndexError, TypeError) as error:
                raise InputError(f"cannot simulate {node.name}: {error}") from error
            if observer and watch is not Watch.NEVER:
                self._tell(observer, node, watch)
        self.outputs = {tensor.name: self._to.view(tensor) for tensor in graph.outputs}
        for view in self.outputs.values():
            view.buffer.last = self.schedule.end

    def _input(self, tensor: Tensor) -> Buffer:
        """Its array is replaced for each run."""
        dims, dtype = (self.schedule.calls, *tensor.dims), tensor.dtype.numpy
        buffer = self.schedule.fixed(np.empty(0, dtype)).buffer
        buffer.size = self.schedule.calls * tensor.nbytes
        self._to.views[tensor.name] = View(
            buffer, 0, dims, dense_strides(dims, dtype.itemsize), dtype
        )
        return buffer

    def _needed(self) -> list[tuple[Node, Attention | None, Watch]]:
        """The nodes that lead to an output or are watched. One may stand for a whole attention."""
        nodes, shared, observer = self.graph.nodes, self._to.shared, self._observer
        if isinstance(observer, Selective):
            watches = [observer.watch(node) for node in nodes]
        else:
            watches = [Watch.ALWAYS if observer else Watch.NEVER] * len(nodes)
        pairs = list(zip(nodes, watches, strict=True))
        makers = {
            t.name: node for node, watch in pairs if watch is Watch.NEVER for t in node.outputs
        }
        fuses = self.schedule.calls == 1 and shared.context.htp_version is not None
        wanted, found = {tensor.name for tensor in self.graph.outputs}, []
        for node, watch in reversed(pairs):
            if watch is not Watch.NEVER or any(tensor.name in wanted for tensor in node.outputs):
                attention = find_attention(node, makers) if fuses else None
                wanted.update([tensor.name for tensor in (attention or node).inputs])
                found.append((node, attention, watch))
        return found[::-1]

    def _lower(self, node: Node, attention: Attention | None) -> None:
        if attention:
            attention.lower(self._to)
            return
        try:
            if not semantics.is_known(node):
                raise UnsupportedError
            if node.type in products.BUILDERS:
                lower_product(self._to, node)
            else:
                self._to.lower(node)
        except UnsupportedError:
            self._leave_to_numpy(node)

    def _leave_to_numpy(self, node: Node) -> None:
        kernel = self._to.shared.kernel(node)
        reads, writes = [*map(self._to.view, node.inputs)], [*map(self._to.new, node.outputs)]
        if node.inputs[1:] and (mux := self._to.muxes.get(node.inputs[1].name)):
            choose, product = self._to.shared.kernel(mux), kernel
            choices = [*map(self._to.shared.constants.codes, mux.inputs[1:])]
            reads[1] = self._to.view(mux.inputs[0])
            kernel = lambda x, at, *bias: product(x, *choose(at, *choices), *bias)  # noqa: E731

        def compute(see: _See, calls: int) -> None:
            inputs, outputs = [*map(see, reads)], [*map(see, writes)]
            for call in range(len(outputs[0])):
                results = kernel(*(codes[call, ...] for codes in inputs))
                for output, result in zip(outputs, results, strict=True):
                    output[call] = result

        self.in_numpy.append(node)
        self.schedule.act(compute, reads, writes)

    def _tell(self, observer: Observer, node: Node, watch: Watch) -> None:
        views = [self._to.view(tensor) for tensor in (*node.inputs, *node.outputs)]
        found = np.zeros(1, np.uint8)
        probe = None if watch is Watch.ALWAYS else self._probe(node.outputs[0], watch, found)

        def tell(see: _See, calls: int) -> None:
            if probe is not None and not found[0]:
                return
            found[0] = 0
            # The observer may keep what it is given, and the arena is soon written over.
            arrays = [see(v).copy() if v.buffer.array is None else see(v) for v in views]
            for call in range(calls):
                codes = [array[call, ...] for array in arrays]
                observer(node, codes[: len(node.inputs)], codes[len(node.inputs) :])

        if probe is None:
            self._last_told = self.schedule.act(tell, views, after=self._last_told)
        else:
            self.schedule.act(tell, views, after=probe + 1, is_probed=True)

    def _probe(self, tensor: Tensor, watch: Watch, found: Array) -> int | None:
        """The wave of an instruction that sets `found`, if the kernels can read the tensor."""
        try:
            x = (self._to.rows(self._to.view(tensor)), instructions.reading(tensor))
            probe = instructions.over(Op.PROBE, [(self.schedule.fixed(found), RAW), x], x[0].dims)
        except (UnsupportedError, ValueError):
            return None
        flags = instructions.IGNORES_LOWEST * (watch is Watch.AT_THE_TOP)
        return self.schedule.add(probe._replace(flags=flags))


class Program:
    """A plan with its memory."""

    def __init__(self, plan: Plan, machine: Machine) -> None:
        schedule, self._machine = plan.schedule, machine
        self._graph, self._inputs, self._outputs = plan.graph, plan.inputs, plan.outputs
        self._calls, self._actions = schedule.calls, dict(schedule.actions)
        self._switches = dict(schedule.switches)
        self._stops = sorted({*schedule.stops, schedule.end})
        self._places, size = place(
            [b for b in schedule.buffers if b.array is None and b.first >= 0]
        )
        self._buffers, self._arena = schedule.buffers, aligned_zeros(size)
        start = address(self._arena)
        self.addresses = np.array(
            [
                start + self._places.get(each, 0) if each.array is None else address(each.array)
                for each in schedule.buffers
            ],
            np.uintp,
        )
        tasks, waves = list[int](), []
        for wave in range(schedule.end):
            first = len(tasks) // 2
            for number, count in schedule.tasks[wave]:
                for part in range(count):
                    tasks += number, part
            waves.append((first, len(tasks) // 2 - first, schedule.is_shared(wave)))
        self.tables: list[Array] = [
            np.frombuffer(b"".join(schedule.instructions), np.uint8).copy(),
            np.frombuffer(b"".join(schedule.operands), np.uint8).copy(),
            np.array(tasks, np.int32),
            np.array(waves, np.int32),
        ]
        each = machine.scratch_bytes(schedule.widest)
        self._scratch = aligned_zeros(each * machine.threads)
        pointers = map(address, [*self.tables, self.addresses, self._scratch])
        self._program = Tables(*pointers, each, schedule.widest, *(numpy_exp() or ()))

    def run(self, calls: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
        """There may be fewer calls than were planned for. The last is then repeated."""
        for tensor, buffer in zip(self._graph.inputs, self._inputs, strict=True):
            given = [self._checked(tensor, inputs) for inputs in calls]
            given += given[-1:] * (self._calls - len(calls))
            buffer.array = np.stack(given) if given[1:] else np.require(given[0], None, ["C", "A"])
            self.addresses[buffer.number] = address(buffer.array)
        wave = 0
        # Overflow and division by zero saturate on the NPU, as they do here once encoded.
        with np.errstate(all="ignore"):
            for stop in self._stops:
                while True:
                    wave = self._machine.run(self._program, wave, stop)
                    for action in self._actions.get(wave, ()):
                        action(self._see, len(calls))
                    for buffer in self._switches.get(wave, ()):
                        assert buffer.array is not None
                        self.addresses[buffer.number] = address(buffer.array)
                    if wave == stop:
                        break
        outputs = {name: self._see(view) for name, view in self._outputs.items()}
        results = [
            {n: x[call, ...].copy() for n, x in outputs.items()} for call in range(len(calls))
        ]
        for buffer in self._inputs:
            buffer.array = self._arena[:0]  # the caller may free what it gave
        return results

    def _see(self, view: View) -> Array:
        buffer, offset, dims, strides, dtype = view
        if buffer.array is None:
            return np.ndarray(dims, dtype, self._arena, self._places[buffer] + offset, strides)
        memory = np.lib.stride_tricks.as_strided(
            buffer.array, (buffer.size // dtype.itemsize,), (dtype.itemsize,)
        )
        return np.ndarray(dims, dtype, memory, offset, strides)

    def _checked(self, tensor: Tensor, inputs: Mapping[str, Array]) -> Array:
        given = inputs.get(tensor.name)
        if given is None or given.dtype != tensor.dtype.numpy or given.size != tensor.size:
            found = "nothing" if given is None else f"{given.dtype}{list(given.shape)}"
            raise InputError(
                f"the graph {self._graph.name} takes {tensor.name} as "
                f"{tensor.dtype.numpy}{list(tensor.dims)}, and was given {found}"
            )
        return given.reshape(tensor.dims)
