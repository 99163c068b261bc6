"""Reading a context binary's metadata through the vendor's system library, in the worker."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from npuc.dialects.encodings import PerTensor
from npuc.dialects.qnn.graph import DataType, EncodingKind, Role, Tensor
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.targets.htp import capi
from npuc.targets.htp.library import CallError, open_system
from npuc.targets.htp.records import BinaryInfo, GraphInfo

HTP_BACKEND = 6
_FIRST_WITH_SETTINGS = 3
_MEMORY_PARTS = ("io", "op_data", "constant", "ddr_tensor", "shared_weight")


def not_a_binary(path: Path) -> InputError:
    return InputError(
        f"{path} is not a QNN context binary, or it is damaged or cut short",
        help="copy it again, or compile it again",
    )


def map_binary(path: Path) -> Array:
    try:
        return np.memmap(path, np.uint8, mode="c")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise not_a_binary(path) from None


@contextmanager
def raw_metadata(path: Path, contents: Array) -> Iterator[Any]:
    """The vendor's structure, which lasts as long as the block."""
    system = open_system()
    reader = system.create("systemContextCreate")
    info = ctypes.POINTER(capi.BinaryInfo)()
    try:
        try:
            system.call(
                "getMetadata", reader, contents.ctypes.data, contents.size, ctypes.byref(info)
            )
        except CallError:
            raise not_a_binary(path) from None
        is_early = info[0].version < _FIRST_WITH_SETTINGS
        found = ctypes.cast(info, ctypes.POINTER(capi.EarlyBinaryInfo))[0] if is_early else info[0]
        if found.context_size > contents.size:
            raise not_a_binary(path)
        yield found
    finally:
        system.call("systemContextFree", reader)


def describe(info: Any, size: int) -> BinaryInfo:
    is_htp = info.backend == HTP_BACKEND
    has_settings = is_htp and isinstance(info, capi.BinaryInfo)
    return BinaryInfo(
        size=size,
        sdk=sdk_version(info.build),
        backend=info.backend,
        soc_model=(info.soc_model or None) if has_settings else None,
        arch=info.settings[0].arch if has_settings and info.settings else None,
        graphs=tuple(_graph(graph, is_htp) for graph in info.graphs[: info.graph_count]),
    )


def sdk_version(build: bytes | None) -> str:
    """`2.51.0`, from a build's name such as `v2.51.0.260930`."""
    name = (build or b"unknown").decode(errors="replace")
    version = re.search(r"\d+\.\d+\.\d+", name)
    return version[0] if version else name


def _graph(graph: capi.GraphInfo, is_htp: bool) -> GraphInfo:
    name = graph.name.decode(errors="replace")
    inputs = tuple(map(_tensor, graph.inputs[: graph.input_count]))
    outputs = tuple(map(_tensor, graph.outputs[: graph.output_count]))
    if not is_htp or graph.version < _FIRST_WITH_SETTINGS or not graph.settings:
        return GraphInfo(name, inputs, outputs)
    settings = capi.GraphSettings.from_address(graph.settings)
    memory = {"spill_fill": settings.spill_fill_bytes}
    if graph.settings_size >= ctypes.sizeof(settings) + ctypes.sizeof(capi.GraphMemory):
        sizes = capi.GraphMemory.from_address(graph.settings + ctypes.sizeof(settings))
        memory |= {part: getattr(sizes, f"{part}_bytes") for part in _MEMORY_PARTS}
    level, threads = settings.optimization_level, settings.hvx_threads
    # Some SDKs record megabytes here, and others bytes.
    vtcm_mb = settings.vtcm >> 20 or settings.vtcm
    return GraphInfo(name, inputs, outputs, vtcm_mb, level, threads, memory)


def _tensor(tensor: capi.Tensor) -> Tensor:
    dtype, quantization = DataType(tensor.dtype), tensor.quantization
    encoding = None
    if dtype.is_quantized and quantization.kind == EncodingKind.PER_TENSOR:
        encoding = PerTensor(quantization.per_tensor.scale, quantization.per_tensor.offset)
    name, dims = tensor.name.decode(errors="replace"), tuple(tensor.dims[: tensor.rank])
    return Tensor(name, Role(tensor.role), dtype, dims, encoding)
