"""Running a prompt through a bundle with every QNN node watched, on the twin or the emulator."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import attrs
import numpy as np

from npuc.dialects.model.ports import Added, Entry, Logits, Pixels, Text
from npuc.dialects.qnn import semantics
from npuc.dialects.qnn.graph import Graph, Role, Tensor
from npuc.dialects.qnn.slots import within_slots
from npuc.dialects.step.program import Program
from npuc.ir.arrays import Array
from npuc.runtime.executors import open_npu
from npuc.runtime.stepper import Stepper
from npuc.runtime.twin import Constants, Observer, Twin
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.htp.backend import Backend
from npuc.tools.diff.visits import Visit, run_visits


def open_stepper(
    bundle: Bundle,
    on: str,
    observer: Observer,
    stack: ExitStack,
    load: Callable[[str], Graph] | None = None,
) -> Stepper:
    """A stepper that shows `observer` each node."""
    npu = open_npu(bundle, "twin", stack)
    if isinstance(twin := npu, Twin):
        twin.observer, twin.keeps_weights, twin.load = observer, False, load or twin.load
        if on == "emulator":
            backend = stack.enter_context(Backend(str(bundle.manifest.soc)))
            npu = _OpenEmulator(backend, twin.load, observer)
    return stack.enter_context(Stepper(bundle, npu))


def run_whole(stepper: Stepper, step: Program, texts: Sequence[Text]) -> Array:
    """A row for each text, from this one step, or a view's rows with their parts side by side."""
    if step.instructions[-1].op == Added.kind:
        return np.concatenate([np.hstack(stepper.see(view, step)) for view in texts])
    fields = ("tokens", "token_types", "features")
    samples = [{k: v for k in fields if (v := getattr(text, k)) is not None} for text in texts]
    return stepper.run(step.entry, samples, step)


@attrs.frozen
class Source:
    """What an entry that serves the traced one reads, before that."""

    entry: Entry
    text: Text
    visit: Visit


def shown(reader: Entry, text: Text, sources: Sequence[Source], rows: Array | None = None) -> Text:
    """The text with its one view, if it has one, for which `run_whole` gave these rows."""
    for source in sources:
        if port := source.entry.port(Pixels):
            count, parts = len(source.text.tokens) // port.merge**2, len(source.entry.outputs)
            given = np.hsplit(np.zeros((count, parts)) if rows is None else rows, parts)
            return reader.showing(port, text.tokens, [(source.text, given)])
    return text


def trace(
    bundle: Bundle,
    on: str,
    text: Text,
    visits: Sequence[Visit],
    observer: Observer,
    after_step: Callable[[Visit, Stepper], None] = lambda visit, stepper: None,
    sources: Sequence[Source] = (),
) -> Array:
    """The logits of every token that the visits take, or the row of a text that is read whole."""
    with ExitStack() as stack:
        stepper, pieces = open_stepper(bundle, on, observer, stack), []
        for source in sources:
            rows = run_whole(stepper, source.visit.program, [source.text])
            text = shown(bundle.manifest.entry_giving(Logits) or source.entry, text, [source], rows)
            after_step(source.visit, stepper)
        if (whole := visits[0]).program.kind == "encode":
            row = run_whole(stepper, whole.program, [text])
            after_step(whole, stepper)
            return row
        for visit, logits in run_visits(stepper, visits, text):
            pieces.append(logits)
            after_step(visit, stepper)
    return np.concatenate(pieces)


class _OpenEmulator:
    """Runs each graph in the emulator with all its tensors made outputs, and replays its nodes."""

    def __init__(self, backend: Backend, load: Callable[[str], Graph], observer: Observer) -> None:
        self._backend, self._load, self._observer = backend, load, observer
        self._graphs: dict[str, Graph] = {}
        self._constants = Constants()

    def run(self, name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if name not in self._graphs:
            self._graphs[name] = self._load(name)
            with tempfile.TemporaryDirectory() as folder:
                self._backend.compile([_opened(self._graphs[name])], Path(folder, "open.bin"))
                self._backend.load(Path(folder, "open.bin"))
        graph, values = self._graphs[name], {**inputs, **self._backend.run(name, inputs)}

        def codes(tensor: Tensor) -> Array:
            if tensor.role == Role.CONSTANT:
                return self._constants.codes(tensor)
            found = values[tensor.name]
            return found if found.shape == tensor.dims else found.reshape(tensor.dims)

        with np.errstate(all="ignore"):
            for node in graph.nodes:
                operands = [*map(codes, node.inputs)]
                if node.outputs[0].name not in values:  # its slots' sum answers for it
                    results = semantics.prepare(node, self._backend.soc.arch)(*operands)
                    values.update(zip((x.name for x in node.outputs), results, strict=True))
                self._observer(node, operands, [*map(codes, node.outputs)])
        return {tensor.name: codes(tensor) for tensor in graph.outputs}


def _opened(graph: Graph) -> Graph:
    closed = within_slots(graph.nodes)

    def shown(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(
            attrs.evolve(x, role=Role.OUTPUT)
            if x.role == Role.INNER and x.name not in closed
            else x
            for x in tensors
        )

    nodes = [attrs.evolve(n, inputs=shown(n.inputs), outputs=shown(n.outputs)) for n in graph.nodes]
    outputs = tuple(
        tensor for node in nodes for tensor in node.outputs if tensor.name not in closed
    )
    return Graph(graph.name, graph.inputs, outputs, tuple(nodes))
