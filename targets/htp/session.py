"""The vendor's backend, opened for one SoC. This runs only in the worker process."""

import ctypes
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from npuc.dialects.qnn.graph import DataType, Graph, Node, Role, Tensor
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.targets.htp import capi, marshal, metadata
from npuc.targets.htp.library import CallError, open_backend
from npuc.targets.htp.marshal import CTensor
from npuc.targets.htp.records import BinaryInfo, Compiled, Estimate, GraphOptions, Stage
from npuc.targets.socs import Soc

Report = Callable[[int, Stage, int | None], None]
"""Told the index of the graph, the stage and the index of the node, before each is tried."""

_LONGEST_LOG_LINE = 8192


@attrs.frozen
class _LoadedGraph:
    handle: ctypes.c_void_p
    inputs: list[CTensor]
    outputs: list[CTensor]
    signature: tuple[tuple[Tensor, ...], tuple[Tensor, ...]]


class Session:
    """Each public method is a request that `Backend` can send. The log goes to standard error."""

    def __init__(self, soc: Soc, report: Report) -> None:
        self._soc, self._report = soc, report
        self._is_quiet = False
        self._qnn = open_backend()
        self._format = ctypes.CDLL(None).vsnprintf
        self._on_log = capi.LogCallback(self._log)
        logger = self._qnn.create("logCreate", self._on_log, capi.LOG_WARNINGS)
        self._backend = self._qnn.create("backendCreate", logger, None)
        choice = capi.CustomConfig(capi.DeviceOption.SOC, soc.model, soc.model)
        self._device = self._qnn.create("deviceCreate", logger, marshal.config_list(choice))
        self._loaded: dict[str, _LoadedGraph] = {}
        self._tensors: list[dict[str, CTensor]] = []
        self._mapped: list[Array] = []

    def _log(self, template: bytes, level: int, stamp: int, arguments: int) -> None:
        if self._is_quiet:
            return
        line = ctypes.create_string_buffer(_LONGEST_LOG_LINE)
        self._format(line, ctypes.c_size_t(len(line)), template, ctypes.c_void_p(arguments))
        sys.stderr.buffer.write(line.value.rstrip() + b"\n")
        sys.stderr.buffer.flush()

    def sdk(self) -> str:
        build = ctypes.c_char_p()
        self._qnn.call("getBuildId", ctypes.byref(build))
        return metadata.sdk_version(build.value)

    def check(self, graph: Graph, options: GraphOptions, finalize: bool) -> None:
        with self._context() as context:
            handle = self._build(context, graph, options, fill=True)
            if finalize:
                self._finalize(handle)

    def validate(self, nodes: Sequence[Node]) -> list[bool]:
        """Whether each node passes the first stage, which needs no graph and is fast."""
        self._is_quiet = True
        try:
            return [self._validates(node, index) for index, node in enumerate(nodes)]
        finally:
            self._is_quiet = False

    def _validates(self, node: Node, index: int) -> bool:
        self._report(index, "validate", None)
        made: list[CTensor] = []

        def create(tensor: Tensor, name: str) -> CTensor:
            made.append(CTensor(tensor, name, fill=True))
            made[-1].struct.id = len(made)
            return made[-1]

        try:
            self._qnn.call("validateOpConfig", self._backend, marshal.op_config(node, create))
        except CallError:
            return False
        return True

    def estimate(self, graph: Graph, options: GraphOptions) -> Estimate:
        with self._context() as context:
            estimate = self._finalize(self._build(context, graph, options, fill=True))
        if estimate is None:
            raise InputError(f"Qualcomm's compiler {self.sdk()} gave no estimate for {self._soc}")
        return estimate

    def compile(
        self, graphs: Sequence[Graph], options: Sequence[GraphOptions], path: Path, share: bool
    ) -> Compiled:
        start, finalize_seconds, estimates = time.perf_counter(), 0.0, {}
        with self._context(share_weights=share and len(graphs) > 1) as context:
            for index, graph in enumerate(graphs):
                handle = self._build(context, graph, options[index], fill=False, index=index)
                built = time.perf_counter()
                if estimate := self._finalize(handle, index):
                    estimates[graph.name] = estimate
                finalize_seconds += time.perf_counter() - built
            size = ctypes.c_uint64()
            self._qnn.call("getBinarySize", context, ctypes.byref(size))
            binary = np.empty(size.value, np.uint8)
            self._qnn.call("getBinary", context, binary.ctypes.data, size, ctypes.byref(size))
            path.write_bytes(binary[: size.value].data)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        seconds = time.perf_counter() - start
        return Compiled(size.value, self.sdk(), seconds, finalize_seconds, peak, estimates)

    def read_metadata(self, path: Path, offset: int, size: int | None) -> BinaryInfo:
        contents = metadata.map_binary(path)[offset:][:size]
        with metadata.raw_metadata(path, contents) as raw:
            return metadata.describe(raw, contents.size)

    def load(self, path: Path) -> None:
        contents, context = metadata.map_binary(path), ctypes.c_void_p()
        with metadata.raw_metadata(path, contents) as raw:
            info = metadata.describe(raw, contents.size)
            where = (contents.ctypes.data, contents.size, ctypes.byref(context))
            self._qnn.call("createFromBinary", self._backend, self._device, None, *where, None)
            for index, graph in enumerate(info.graphs):
                self._loaded[graph.name] = _LoadedGraph(
                    self._qnn.create("graphRetrieve", context, graph.name.encode()),
                    _with_ids(graph.inputs, raw.graphs[index].inputs),
                    _with_ids(graph.outputs, raw.graphs[index].outputs),
                    (graph.inputs, graph.outputs),
                )
        self._mapped.append(contents)

    def run(self, name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        graph = self._loaded[name]
        given = [np.ascontiguousarray(inputs[tensor.name]) for tensor in graph.signature[0]]
        results = {t.name: np.zeros(t.dims, t.dtype.numpy) for t in graph.signature[1]}
        sources, sinks = _bound(graph.inputs, given), _bound(graph.outputs, [*results.values()])
        self._qnn.call(
            "execute", graph.handle, sources, len(sources), sinks, len(sinks), None, None
        )
        return results

    @contextmanager
    def _context(self, share_weights: bool = False) -> Iterator[ctypes.c_void_p]:
        sharing = capi.CustomConfig(capi.ContextOption.SHARE_WEIGHTS, 1, 1)
        configs = marshal.config_list(sharing) if share_weights else None
        context = self._qnn.create("contextCreate", self._backend, self._device, configs)
        try:
            yield context
        finally:
            self._qnn.call("contextFree", context, None)
            self._tensors.clear()

    def _graph_configs(self, options: GraphOptions) -> Any:
        option, level = capi.GraphOption, options.optimization_level
        configs: list[ctypes.Structure] = [
            capi.CustomConfig(option.VTCM_MB, value=options.vtcm_mb or self._soc.vtcm_mb),
            capi.CustomConfig(option.OPTIMIZATION, value=capi.FINALIZE_LEVEL, amount=level),
        ]
        if options.hvx_threads:
            configs.append(capi.CustomConfig(option.HVX_THREADS, value=options.hvx_threads))
        if options.schedule is not None:
            point = capi.Scalar(DataType.U32, options.schedule)
            configs.append(capi.FinalizeSetting(option.FINALIZE_SETTING, b"P", point))
        return marshal.config_list(*configs)

    def _build(
        self, context: Any, graph: Graph, options: GraphOptions, fill: bool, index: int = 0
    ) -> ctypes.c_void_p:
        """Add every node. QNN copies a constant's values, so ours go after their last use.

        Scales stay until the context goes: a graph with a Mux fails in finalize if any is freed.
        """
        self._report(index, "addNode", None)
        configs = self._graph_configs(options)
        handle = self._qnn.create("graphCreate", context, graph.name.encode(), configs)
        live: dict[str, CTensor] = {}
        self._tensors.append(live)

        def created(tensor: Tensor, name: str) -> CTensor:
            if name not in live:
                live[name] = CTensor(tensor, name, fill)
                if tensor.role in (Role.INPUT, Role.OUTPUT):
                    # Or else a device keeps a buffer to copy each into, the KV cache included.
                    live[name].struct.memory_kind = capi.REGISTERED_MEMORY
                self._qnn.call("createGraphTensor", handle, ctypes.byref(live[name].struct))
            return live[name]

        last_use = {t.name: place for place, n in enumerate(graph.nodes) for t in n.inputs}
        for tensor in (*graph.inputs, *graph.outputs):
            created(tensor, tensor.name)
        for place, node in enumerate(graph.nodes):
            self._report(index, "validate", place)
            config = marshal.op_config(node, created)
            self._qnn.call("validateOpConfig", self._backend, config)
            self._report(index, "addNode", place)
            self._qnn.call("addNode", handle, config)
            for tensor in node.inputs:
                if last_use[tensor.name] == place:
                    live[tensor.name].drop_values()
        return handle

    def _finalize(self, handle: Any, index: int = 0) -> Estimate | None:
        self._report(index, "finalize", None)
        if not self._soc.has_estimate:
            self._qnn.call("finalize", handle, None, None)
            return None
        profile = self._qnn.create("profileCreate", self._backend, capi.PROFILE_DETAILED)
        try:
            self._qnn.call("finalize", handle, profile, None)
            return _estimate(self._events("getEvents", profile))
        finally:
            self._qnn.call("profileFree", profile)

    def _events(self, function: str, parent: Any) -> Iterator[capi.EventData]:
        ids, count = ctypes.POINTER(ctypes.c_uint64)(), ctypes.c_uint32()
        self._qnn.call(function, parent, ctypes.byref(ids), ctypes.byref(count))
        for event_id in ids[: count.value]:
            event = capi.EventData()
            self._qnn.call("getEventData", event_id, ctypes.byref(event))
            yield event
            yield from self._events("getSubEvents", event_id)


def _estimate(events: Iterator[capi.EventData]) -> Estimate | None:
    totals: Counter[int] = Counter()
    for event in events:
        totals[event.type] += event.value
    if capi.Event.CYCLES not in totals:
        return None
    return Estimate(**{event.name.lower(): totals[event] for event in capi.Event})


def _with_ids(tensors: Sequence[Tensor], recorded: Any) -> list[CTensor]:
    """Our own structures for a binary's inputs or outputs. The backend knows them by id."""
    copies = [CTensor(tensor, tensor.name, fill=False) for tensor in tensors]
    for index, copy in enumerate(copies):
        copy.struct.id, copy.struct.layout = recorded[index].id, recorded[index].layout
    return copies


def _bound(tensors: Sequence[CTensor], buffers: Sequence[Array]) -> Any:
    structs = (capi.Tensor * len(tensors))(*(tensor.struct for tensor in tensors))
    for struct, buffer in zip(structs, buffers, strict=True):
        struct.data, struct.size = buffer.ctypes.data, buffer.nbytes
    return structs
