"""What runs a bundle's graphs: the twin or the emulator for the NPU's, and the CPU's own code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Protocol

from npuc.dialects.qnn.graph import Graph
from npuc.dialects.qnn.json_format import read_graph
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import unknown_name
from npuc.targets.bundle.manifest import GRAPHS, WEIGHTS, Bundle
from npuc.targets.bundle.released_cpu import table_for
from npuc.targets.htp.socs import find_soc

NPU_EXECUTORS = ("twin", "emulator")


class Executor(Protocol):
    def run(self, graph: str, inputs: Mapping[str, Array], /) -> Mapping[str, Array]:
        """The graph's outputs by name. Quantized tensors go in and out as codes."""


def open_executors(
    bundle: Bundle, on: str, threads: int | None, stack: ExitStack
) -> dict[str, Executor]:
    """An executor for each target that the bundle uses. `stack` closes them."""
    if on not in NPU_EXECUTORS:
        raise unknown_name("place to run", on, NPU_EXECUTORS)
    bundle.check(bundle.manifest.files, contents=False)
    executors: dict[str, Executor] = {}
    if bundle.manifest.binaries:
        executors["npu"] = _twin(bundle) if on == "twin" else _emulator(bundle, stack)
    if bundle.manifest.cpu:
        executors["cpu"] = _cpu(bundle, threads, stack)
    return executors


def graph_loader(bundle: Bundle) -> Callable[[str], Graph]:
    """Reads the bundle's NPU graphs by name."""
    bundle.check(bundle.files_under(GRAPHS, WEIGHTS))

    def load(name: str) -> Graph:
        graph = read_graph(bundle.path / (file := str(bundle.manifest.graphs[name].file)))
        bundle.check([file])  # again, since a compile may have replaced the bundle meanwhile
        return graph

    return load


def _twin(bundle: Bundle) -> Executor:
    from npuc.runtime.twin import Twin

    return Twin(graph_loader(bundle), find_soc(str(bundle.manifest.soc)).arch)


def _emulator(bundle: Bundle, stack: ExitStack) -> Executor:
    from npuc.runtime.emulator import Emulator

    bundle.check(bundle.manifest.binaries)
    binaries = [bundle.path / name for name in bundle.manifest.binaries]
    return stack.enter_context(Emulator(str(bundle.manifest.soc), binaries, graph_loader(bundle)))


def _cpu(bundle: Bundle, threads: int | None, stack: ExitStack) -> Executor:
    from npuc.runtime.cpu import CpuExecutor

    bundle.check(bundle.files_under("cpu"))
    return stack.enter_context(closing(CpuExecutor(bundle.path, table_for(bundle), threads)))
