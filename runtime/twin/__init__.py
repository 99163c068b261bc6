"""The twin: QNN graphs run on the host, with the NPU's integer arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from npuc.dialects.qnn.graph import Graph
from npuc.dialects.qnn.slots import MUX
from npuc.ir.arrays import Array
from npuc.runtime.threads import default_threads
from npuc.runtime.twin.library import Machine
from npuc.runtime.twin.lowering import Shared
from npuc.runtime.twin.memory import Constants
from npuc.runtime.twin.program import Plan, Program
from npuc.runtime.twin.watching import Counting, Observer, Watch

__all__ = ["Constants", "Observer", "Twin", "Watch", "run_graph"]

_CALLS_AT_ONCE = 64


class Twin:
    """Runs graphs by name, on stored codes. `load` is asked for each when it first runs.

    Without an HTP version, every op rounds to the nearest code. Neither `threads` nor `variant`,
    the instruction set, changes a result. One thread at a time may use a twin.
    """

    def __init__(
        self,
        load: Callable[[str], Graph],
        htp_version: int | None = None,
        threads: int | None = None,
        variant: str | None = None,
    ) -> None:
        self.load, self._shared = load, Shared(htp_version)
        self._machine = functools.cache(lambda: Machine(threads or default_threads(), variant))
        self.observer: Observer | None = None
        self.keeps_weights = True
        """Switched off, only one graph's weights are resident at a time, at some cost in speed."""
        self._graphs: dict[str, Graph] = {}
        self._programs: dict[tuple[str, int], tuple[Observer | None, Program]] = {}

    def run(self, graph_name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.run_many(graph_name, [inputs])[0]

    def run_many(
        self, graph_name: str, calls: Sequence[Mapping[str, Array]]
    ) -> list[dict[str, Array]]:
        """What `run` gives for each set of inputs, with the weights read once for many."""
        results, at_once = [], _CALLS_AT_ONCE
        if calls[1:] and any(node.type == MUX for node in self._graph(graph_name).nodes):
            at_once = 1  # each call chooses its own weights
        for first in range(0, len(calls), at_once):
            some = calls[first : first + at_once]
            results += self._program(graph_name, _CALLS_AT_ONCE if some[1:] else 1).run(some)
        if not self.keeps_weights:
            self._shared.constants.release()
        if isinstance(self.observer, Counting) and calls:
            self.observer.ran(self._graphs[graph_name], len(calls))
        return results

    def _graph(self, name: str) -> Graph:
        if name not in self._graphs:
            self._graphs[name] = self.load(name)
        return self._graphs[name]

    def _program(self, name: str, calls: int) -> Program:
        known = self._programs.get((name, calls))
        if known is None or known[0] != self.observer:
            plan = Plan(self._graph(name), self._shared, calls, self.observer)
            known = self._programs[name, calls] = self.observer, Program(plan, self._machine())
        return known[1]


def run_graph(
    graph: Graph, inputs: Mapping[str, Array], htp_version: int | None = None
) -> dict[str, Array]:
    """Run one graph once."""
    return Twin(lambda _: graph, htp_version).run(graph.name, inputs)
