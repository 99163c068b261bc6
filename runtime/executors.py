"""What stands in for the NPU on this machine: the twin, or the emulator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Protocol

from npuc.dialects.qnn.graph import Graph
from npuc.dialects.qnn.json_format import read_graph
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import unknown_name
from npuc.runtime.threads import check_threads
from npuc.targets.bundle.manifest import GRAPHS, WEIGHTS, Bundle
from npuc.targets.parts import part

NPU_EXECUTORS = ("twin", "emulator")


class Executor(Protocol):
    def run(self, graph: str, inputs: Mapping[str, Array], /) -> Mapping[str, Array]:
        """The graph's outputs by name. Quantized tensors go in and out as codes."""


def open_npu(
    bundle: Bundle, on: str, stack: ExitStack, threads: int | None = None
) -> Executor | None:
    """None for a bundle that is wholly on the CPU. `stack` closes it."""
    if on not in NPU_EXECUTORS:
        raise unknown_name("place to run", on, NPU_EXECUTORS)
    check_threads(threads)
    bundle.check(bundle.manifest.files, contents=False)
    if not bundle.manifest.binaries:
        return None
    found: Executor = part("npu", "runtime", "executor").open_executor(bundle, on, stack, threads)
    return found


def graph_loader(bundle: Bundle) -> Callable[[str], Graph]:
    """Reads the bundle's NPU graphs by name."""
    bundle.check(bundle.files_under(GRAPHS, WEIGHTS))

    def load(name: str) -> Graph:
        graph = read_graph(bundle.path / (file := str(bundle.manifest.graphs[name].file)))
        bundle.check([file])  # again, since a compile may have replaced the bundle meanwhile
        return graph

    return load
