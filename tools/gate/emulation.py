"""Checking Qualcomm's own build of a bundle's parts: its emulator must give what the twin did."""

from __future__ import annotations

import functools
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from npuc.dialects.qnn.graph import Node, Tensor
from npuc.dialects.qnn.semantics.kernels import Context, per_tensor
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, RefusalError
from npuc.ir.weights import Weight
from npuc.runtime.executors import graph_loader
from npuc.runtime.twin import Watch, run_graph
from npuc.targets.bundle.binaries import BinaryJob
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.htp.backend import Backend
from npuc.targets.socs import find_soc
from npuc.tools.diff.against_emulator import FLOOR
from npuc.tools.diff.findings import signal_to_noise
from npuc.tools.gate.parts import GIVEN, Part, parts_of, sample

_MOST_WEIGHTS_LOADED = 10**7  # the worker frees them only by ending
_CODES_APART = 2  # the two round differently, which shows in a tensor of few codes


class EmulatorCheck:
    """Give the twin `load` for its graphs and this as its observer, run it, and then `run`."""

    def __init__(self, bundle: Bundle, jobs: Sequence[BinaryJob], extent: str) -> None:
        self._soc, self._held = str(bundle.manifest.soc), _held_inputs(bundle)
        self._options = {
            path.stem: options
            for job in jobs
            for path, options in zip(job.graphs, job.options, strict=True)
        }
        self.load = functools.cache(graph_loader(bundle))
        names = self._options if extent != "none" else ()
        encoders = {
            x for step in bundle.manifest.steps if step.kind == "encode" for x in step.graphs()
        }
        parts = [part for name in names for part in parts_of(self.load(name), name not in encoders)]
        self.parts = parts if extent == "all" else sample(parts)
        self._codes: dict[Part, dict[str, Array]] = {part: {} for part in self.parts}
        self._edges = defaultdict[int, list[tuple[Part, set[str]]]](list)
        for part in self.parts:
            unseen = {tensor.name for tensor in (*part.graph.inputs, *part.graph.outputs)}
            for node in part.nodes:
                if edges := unseen.intersection(t.name for t in (*node.inputs, *node.outputs)):
                    self._edges[id(node)].append((part, edges))
                    unseen -= edges

    def watch(self, node: Node) -> Watch:
        return Watch.ALWAYS if id(node) in self._edges else Watch.NEVER

    def __call__(self, node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Keep what went into each part and came out, when its graph last ran."""
        for part, edges in self._edges.get(id(node), ()):
            for tensor, codes in zip(
                (*node.inputs, *node.outputs), (*inputs, *outputs), strict=True
            ):
                if tensor.name in edges:
                    self._codes[part][tensor.name] = codes.copy()

    def run(self) -> dict[str, Any]:
        """The report for the manifest."""
        self.load.cache_clear()
        if not self.parts:
            return {"skipped": "--emulator-check is none"}
        checked, loaded = list[dict[str, Any]](), 0
        with progress.stage("check on the emulator"), Backend(self._soc) as backend:
            for part in progress.track([part for part in self.parts if self._codes[part]]):
                ratio = self._compare(backend, part, f"part{len(checked)}")
                checked.append({"graph": part.graph.name, "part": part.title, "ratio": ratio})
                if (loaded := loaded + part.weights) > _MOST_WEIGHTS_LOADED:
                    backend.close()
                    loaded = 0
        return {"checked": checked}

    def _compare(self, backend: Backend, part: Part, name: str) -> float:
        """The least signal-to-noise ratio of its outputs."""
        graph, codes = attrs.evolve(part.graph, name=name), self._codes.pop(part)
        if held := codes.keys() & self._held[part.graph.name]:
            # The gate ran with no adapter, and products of zeros would show nothing.
            codes |= {each: _scattered(codes[each]) for each in held}
            inputs = {tensor.name: codes[tensor.name] for tensor in graph.inputs}
            codes |= run_graph(graph, inputs, find_soc(self._soc).arch)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "part.bin")
            backend.compile([graph], path, self._options[part.graph.name], share_weights=False)
            backend.load(path)
        with progress.stage(f"run {part.title} of {part.graph.name}"):
            found = backend.run(
                name, {x.name: codes[x.name.removesuffix(GIVEN)] for x in graph.inputs}
            )
        ratios = []
        for tensor in graph.outputs:
            ratio, is_close = _agreement(tensor, codes[tensor.name], found[tensor.name])
            if ratio < FLOOR and not is_close:
                raise RefusalError(_miscompiled(part, tensor, ratio))
            ratios.append(ratio)
        return min(ratios)


def _held_inputs(bundle: Bundle) -> defaultdict[str, set[str]]:
    """By graph, the names of its inputs that are held tensors."""
    found = defaultdict[str, set[str]](set)
    for step in bundle.manifest.steps:
        held = {each.outputs[0] for each in step.instructions if each.op == "held"}
        for call in (each for each in step.instructions if each.op == "call"):
            graph = call.options["graph"]
            inputs = zip(bundle.manifest.graphs[graph].inputs, call.inputs, strict=True)
            found[graph] |= {name for name, slot in inputs if slot in held}
    return found


def _scattered(zeros: Array) -> Array:
    reach = np.iinfo(zeros.dtype).max // 8
    steps = np.random.default_rng(zeros.size).integers(-reach, reach + 1, zeros.shape)
    return np.asarray(zeros + steps, zeros.dtype)


def _agreement(tensor: Tensor, expected: Array, found: Array) -> tuple[float, bool]:
    """The signal-to-noise ratio, and whether no row is more than rounding apart."""
    decode = Context(None, Weight.read).decoder(tensor)
    width = tensor.dims[-1] if tensor.dims[-1] > 1 else tensor.size
    ours, theirs = (decode(x).astype(np.float32).reshape(-1, width) for x in (expected, found))
    step = encoding.scale if (encoding := per_tensor(tensor)) else 0
    apart = np.sqrt(np.square(ours - theirs).mean(axis=1)).max()
    return signal_to_noise(ours, theirs), bool(apart <= _CODES_APART * step)


def _miscompiled(part: Part, tensor: Tensor, ratio: float) -> Diagnostic:
    return Diagnostic(
        f"Qualcomm's build of {part.title} in {part.graph.name} does not compute what its graph "
        f"says: the emulator and the twin agree to {ratio:.1f} dB, and should to {FLOOR:.0f}",
        place=next(node.source for node in part.nodes if node.outputs[0].name == tensor.name),
        op=tensor.name,
        notes=("this is a fault in Qualcomm's compiler or in npuc's twin, and not in your model",),
        help=(
            "have the graphs written another way, with --lowering baseline or another --chunk",
            "`npuc diff` with --between twin emulator names the node; please report it",
            "to keep the bundle as it is, add --emulator-check none",
        ),
    )


def emulator_summary(report: Mapping[str, Any]) -> list[str]:
    """Lines on what `EmulatorCheck.run` returned."""
    if "skipped" in report:
        return [f"not checked: {report['skipped']}"]
    by_graph = defaultdict[str, list[str]](list)
    for each in report["checked"]:
        by_graph[each["graph"]].append(each["part"])
    least = min(each["ratio"] for each in report["checked"])
    return [
        f"Qualcomm's build of these parts agrees with the twin, to {least:.0f} dB or better",
        *(f"{graph}: {', '.join(parts)}" for graph, parts in by_graph.items()),
    ]
