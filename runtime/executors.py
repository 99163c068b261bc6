"""What runs a bundle's graphs: the twin or the emulator for the NPU's, and the CPU's own code."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Protocol

from npuc.dialects.qnn.json_format import read_graph
from npuc.ir import blobs
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import unknown_name
from npuc.targets.bundle.manifest import WEIGHTS, Bundle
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
    return executors


def _twin(bundle: Bundle) -> Executor:
    from npuc.runtime.twin import Twin

    bundle.check(bundle.files_under("graphs", WEIGHTS))
    blobs.search_in(bundle.path / WEIGHTS)
    graphs = bundle.manifest.graphs
    version = find_soc(str(bundle.manifest.soc)).arch
    return Twin(lambda name: read_graph(bundle.path / str(graphs[name].file)), version)


def _emulator(bundle: Bundle, stack: ExitStack) -> Executor:
    from npuc.runtime.emulator import Emulator

    bundle.check(bundle.manifest.binaries)
    binaries = [bundle.path / name for name in bundle.manifest.binaries]
    return stack.enter_context(closing(Emulator(find_soc(str(bundle.manifest.soc)), binaries)))
