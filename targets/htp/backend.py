"""Qualcomm's HTP compiler and emulator, behind a worker process.

with Backend("SM8650") as backend:
    backend.compile([prefill, decode], path, share_weights=False)
    backend.load(path)
    outputs = backend.run("decode", inputs)
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

import attrs

from npuc.dialects.qnn.graph import Graph, Node
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import Diagnostic, InputError, RefusalError, unknown_name
from npuc.ir.files import replacing
from npuc.targets.htp import vendor_log
from npuc.targets.htp.library import require_libraries
from npuc.targets.htp.metadata import not_a_binary
from npuc.targets.htp.records import (
    BinaryInfo,
    Compiled,
    Estimate,
    GraphInfo,
    GraphOptions,
    Stage,
    Verdict,
)
from npuc.targets.socs import SOCS, Soc, find_soc

_BUILD_SHARE = 0.1  # of a graph's time; the rest is finalizing it
_DEFAULT_OPTIONS = GraphOptions()
_BATCH = 256
# The library ends by other signals when a graph is too much for it.
_SENT_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGXCPU")
_Position = tuple[int, Stage, int | None]


@attrs.define
class _StoppedError(Exception):
    """The backend refused a request, or crashed (no `code`), at `position` if it was building."""

    how: str
    code: int | None
    log: tuple[str, ...]
    position: _Position | None

    def verdict(self, graphs: Sequence[Graph]) -> Verdict:
        assert self.position
        graph, stage, place = self.position
        node = None if place is None else graphs[graph].nodes[place].name
        return Verdict(stage, node, self.code, self.log, crashed=self.code is None)


class Backend:
    """The backend for one SoC. Its worker starts on first use, and again after a crash.

    On a few graphs finalize never ends. A request that takes over `cpu_seconds` counts as a crash.
    """

    def __init__(self, soc: Soc | str, cpu_seconds: float = 0) -> None:
        self.soc, self.cpu_seconds = find_soc(soc), cpu_seconds
        self._worker: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] | None = None
        self._loaded: dict[str, GraphInfo] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        self._loaded.clear()
        if worker and self._output:
            worker.kill()
            with suppress(BrokenPipeError), self._output, worker:
                pass

    def sdk(self) -> str:
        """The version of the vendor's libraries, such as `2.51.0`."""
        version: str = self._ask("start", "sdk")
        return version

    def check(
        self, graph: Graph, options: GraphOptions = _DEFAULT_OPTIONS, *, finalize: bool = True
    ) -> Verdict:
        """Whether the backend takes `graph`. Constants that lack data get seeded filler."""
        try:
            self._request("check", graph, self._checked(options), finalize)
        except _StoppedError as stop:
            if stop.position is None:
                raise self._failure("start", stop) from None
            return stop.verdict([graph])
        return Verdict()

    def validate(self, nodes: Sequence[Node]) -> list[bool]:
        """Whether each node passes the first of `check`'s stages, in bulk. A crash is a no."""
        answers: list[bool] = []
        while batch := nodes[len(answers) : len(answers) + _BATCH]:
            try:
                answers += self._request("validate", batch)
            except _StoppedError as stop:
                if stop.position is None:
                    raise self._failure("start", stop) from None
                answers += [*self.validate(batch[: stop.position[0]]), False]
        return answers

    def estimate(self, graph: Graph, options: GraphOptions = _DEFAULT_OPTIONS) -> Estimate:
        """The vendor's estimate for one run of `graph`, whose constants need no data."""
        if not self.soc.has_estimate:
            choices = ", ".join(str(soc) for soc in SOCS if soc.has_estimate)
            message = f"Qualcomm's compiler has no cycle estimate for {self.soc.name}"
            raise InputError(message, help=f"it has one for {choices}")
        try:
            estimate: Estimate = self._request("estimate", graph, self._checked(options))
        except _StoppedError as stop:
            raise self._refusal(stop, [graph]) from None
        return estimate

    def compile(
        self,
        graphs: Sequence[Graph],
        path: Path,
        options: GraphOptions | Sequence[GraphOptions] = _DEFAULT_OPTIONS,
        share_weights: bool = True,
    ) -> Compiled:
        """Write one context binary, whole or not at all.

        `options` are for all the graphs, or for each. With `share_weights`, a constant that several
        graphs have is stored once; a phone loads such a binary, but the emulator does not.
        """
        each = [options] * len(graphs) if isinstance(options, GraphOptions) else options
        each = [self._checked(choice) for choice in each]
        with replacing(path) as partial, ExitStack() as stage:

            def show(graph: int, step: Stage, place: int | None) -> None:
                if place is None:
                    stage.close()
                    if len(graphs) > 1:
                        progress.advance(graph + (step == "finalize") * _BUILD_SHARE, len(graphs))
                    verb = "finalize" if step == "finalize" else "build"
                    stage.enter_context(progress.stage(f"{verb} {graphs[graph].name}"))
                elif step == "addNode":
                    progress.advance(place + 1, len(graphs[graph].nodes))

            try:
                compiled: Compiled = self._request(
                    "compile", graphs, each, partial.absolute(), share_weights, watch=show
                )
            except _StoppedError as stop:
                raise self._refusal(stop, graphs) from None
        return compiled

    def read_metadata(self, path: Path, offset: int = 0, size: int | None = None) -> BinaryInfo:
        """What a context binary, which may be part of a file, says of itself, for any SoC."""
        self.sdk()  # so that a failure below is the file's fault
        try:
            info: BinaryInfo = self._request("read_metadata", path.absolute(), offset, size)
        except _StoppedError:
            raise not_a_binary(path) from None
        return info

    def load(self, path: Path) -> BinaryInfo:
        """Make a binary's graphs ready to `run`, beside those loaded before."""
        info = self.read_metadata(path)
        if info.shares_weights:
            raise InputError(
                f"Qualcomm's emulator cannot load {path}, as its graphs share weights",
                help="compile it with --no-share-weights",
            )
        self._ask(f"load {path}", "load", path.absolute())
        self._loaded |= {graph.name: graph for graph in info.graphs}
        return info

    def run(self, graph_name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run a loaded graph in the emulator. Inputs and outputs are stored codes, by name."""
        if graph_name not in self._loaded:
            raise unknown_name("graph", graph_name, self._loaded)
        arrays = {}
        for tensor in self._loaded[graph_name].inputs:
            given = inputs.get(tensor.name)
            if given is not None and given.dtype == bool:
                given = given.view("u1")
            if given is None or (given.dtype, given.size) != (tensor.dtype.numpy, tensor.size):
                found = "nothing" if given is None else f"{given.dtype} {list(given.shape)}"
                wanted = f"{tensor.dtype.numpy} {list(tensor.dims)}"
                raise InputError(f"{graph_name} needs '{tensor.name}' as {wanted}, and got {found}")
            arrays[tensor.name] = given
        outputs: dict[str, Array] = self._ask(f"run {graph_name}", "run", graph_name, arrays)
        return outputs

    def _checked(self, options: GraphOptions) -> GraphOptions:
        if options.optimization_level not in (1, 2, 3):
            raise InputError(
                f"the optimisation level is 1, 2 or 3, not {options.optimization_level}"
            )
        if options.vtcm_mb is not None and not 1 <= options.vtcm_mb <= self.soc.vtcm_mb:
            limit = f"{self.soc.name} has {self.soc.vtcm_mb} MB of VTCM"
            raise InputError(f"{limit}, so a graph cannot use {options.vtcm_mb} MB")
        if options.hvx_threads is not None and options.hvx_threads < 1:
            raise InputError(f"a graph needs at least one HVX thread, not {options.hvx_threads}")
        return options

    def _refusal(self, stop: _StoppedError, graphs: Sequence[Graph]) -> Exception:
        if stop.position is None:
            return self._failure("start", stop)
        graph = graphs[stop.position[0]]
        diagnostic = vendor_log.diagnose(stop.verdict(graphs), graph, self.soc)
        if stop.code is None:
            diagnostic = attrs.evolve(diagnostic, notes=(stop.how, *diagnostic.notes))
        return RefusalError(diagnostic)

    def _failure(self, task: str, stop: _StoppedError) -> InputError:
        message = f"Qualcomm's backend for {self.soc} could not {task}: {stop.how}"
        return InputError(Diagnostic(message, notes=vendor_log.reasons(stop.log)))

    def _ask(self, task: str, method: str, *arguments: Any) -> Any:
        try:
            return self._request(method, *arguments)
        except _StoppedError as stop:
            raise self._failure(task, stop) from None

    def _start(self) -> None:
        folders = filter(None, [str(require_libraries()), os.environ.get("LD_LIBRARY_PATH")])
        environment = {
            "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
            "LD_LIBRARY_PATH": os.pathsep.join(folders),
        }
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (see close)
        # In its own session, Ctrl-C reaches only us, and we end it.
        self._worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "npuc.targets.htp.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=os.environ | environment,
            start_new_session=True,
        )

    def _log(self) -> tuple[str, ...]:
        assert self._output
        self._output.seek(0)
        return vendor_log.lines(self._output.read().decode(errors="replace"))

    def _request(
        self, method: str, *arguments: Any, watch: Callable[..., None] | None = None
    ) -> Any:
        if self._worker is None:
            self._start()
        worker, position = self._worker, None
        assert worker and worker.stdin and worker.stdout and self._output  # noqa: PT018
        self._output.seek(0)
        self._output.truncate()
        try:
            request = (self.soc, self.cpu_seconds, method, arguments)
            pickle.dump(request, worker.stdin, pickle.HIGHEST_PROTOCOL)
            worker.stdin.flush()
            while (reply := pickle.load(worker.stdout))[0] == "at":
                position = reply[1]
                if watch:
                    watch(*position)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status, log = worker.wait(), self._log()
            self.close()
            raise _ending(status, log, position) from None
        except BaseException:
            self.close()
            raise
        kind, value = reply
        if kind == "refused":
            how = f"{value.function} returned error {value.code}"
            raise _StoppedError(how, value.code, self._log(), position)
        if kind == "raise":
            raise value
        return value


def _ending(status: int, log: tuple[str, ...], position: _Position | None) -> Exception:
    """Why the worker has gone. If it was killed, nothing has been learnt about the graph."""
    name = signal.Signals(-status).name if -status in set(signal.Signals) else None
    if name in _SENT_FROM_OUTSIDE:
        return InputError(
            f"the process of Qualcomm's backend was killed from outside, by {name}",
            help="run the command again; if memory ran out, lower --jobs or --max-shard-size",
        )
    how = f"its process died of {name}" if name else f"its process exited with status {status}"
    if name == "SIGPROF":
        how = "it was stopped for taking too long"
    return _StoppedError(how, None, log, position)


def read_metadata(path: Path) -> BinaryInfo:
    with Backend(SOCS[0]) as backend:
        return backend.read_metadata(path)
