"""Running context binaries in Qualcomm's x86 emulator of the HTP."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self

from npuc.dialects.qnn.graph import Graph
from npuc.ir.arrays import Array
from npuc.ir.remarks import warn
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.records import GraphInfo, GraphOptions
from npuc.targets.socs import Soc


class Emulator:
    """An executor of the graphs in one or more context binaries.

    Qualcomm's emulator cannot load a binary whose graphs share weights. Given `load_graph`, each
    graph of such a binary is compiled again on its own when it first runs, with the same settings.
    """

    def __init__(
        self,
        soc: Soc | str,
        binaries: Iterable[Path],
        load_graph: Callable[[str], Graph] | None = None,
    ) -> None:
        self._backend, self._load_graph = Backend(soc), load_graph
        self._uncompiled: dict[str, GraphInfo] = {}
        try:
            for path in binaries:
                info = self._backend.read_metadata(path)
                if info.shares_weights and load_graph:
                    self._uncompiled |= {graph.name: graph for graph in info.graphs}
                else:
                    self._backend.load(path)
        except BaseException:
            self.close()
            raise
        if self._uncompiled:
            warn(
                "Qualcomm's emulator cannot load a binary whose graphs share weights, "
                "so each graph is compiled again on its own",
                help="to run the very binary, compile with --no-share-weights",
            )

    def run(self, graph_name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A graph's outputs by name. Both they and the inputs are stored codes."""
        if self._load_graph and (info := self._uncompiled.pop(graph_name, None)):
            level, threads = info.optimization_level or 3, info.hvx_threads or None
            with tempfile.TemporaryDirectory() as folder:
                path, graph = Path(folder, "graph.bin"), self._load_graph(graph_name)
                self._backend.compile([graph], path, GraphOptions(level, info.vtcm_mb, threads))
                self._backend.load(path)
        return self._backend.run(graph_name, inputs)

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
