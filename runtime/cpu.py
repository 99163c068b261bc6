"""Running a bundle's CPU functions: each is one native call."""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.targets.cpu import build, folder

MOST_THREADS = 256
VARIANT_VARIABLE = "NPUC_CPU_KERNELS"
# Decoding is bound by memory long before this, and spare threads only add waiting.
_MOST_DEFAULT_THREADS = 8
_COMPILE_AGAIN = "copy the bundle's whole folder, or compile the model again"
_FAILURES = {
    1: "there is not enough memory",
    2: "a token, a position or a wanted row is out of range",
    3: "it was given more rows or cached tokens than it has room for",
    4: "a row's parent does not come before it",
}


class _Entry(ctypes.Structure):
    """`npuc_entry`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("call", ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)),
        ("arena_bytes", ctypes.c_size_t),
        ("inputs", ctypes.c_int),
        ("outputs", ctypes.c_int),
    )


def default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_DEFAULT_THREADS)


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= MOST_THREADS:
        raise InputError(f"--threads must be from 1 to {MOST_THREADS}, not {threads}")


def _aligned(shape: tuple[int, ...], dtype: str) -> Array:
    """Zeros that start on a cache line, and take no memory until they are written."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def _map_weights(path: Path, size: int) -> Array:
    found = path.stat().st_size if path.is_file() else None
    if found != size:
        state = "is missing" if found is None else f"has {found} bytes, not {size}"
        raise InputError(f"{path} {state}", help=_COMPILE_AGAIN)
    if size == 0:
        return np.zeros(0, np.uint8)
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


class _Function:
    """A function's buffers. Their addresses are found again only when an input is another array."""

    def __init__(self, entry: _Entry, signature: Mapping[str, Any]) -> None:
        self.call = entry.call
        self._ports = signature["inputs"]
        self._names = [port["name"] for port in self._ports]
        self._given: list[Array | None] = [None] * entry.inputs
        self._held = list(self._given)
        self.outputs = {
            p["name"]: _aligned(tuple(p["shape"]), p["dtype"]) for p in signature["outputs"]
        }
        self.buffers = (ctypes.c_void_p * (entry.inputs + entry.outputs))()
        for index, array in enumerate(self.outputs.values(), entry.inputs):
            self.buffers[index] = array.ctypes.data

    def bind(self, inputs: Mapping[str, Array]) -> None:
        for index, (name, before) in enumerate(zip(self._names, self._given, strict=True)):
            if (array := inputs[name]) is not before:
                port = self._ports[index]
                if array.dtype != port["dtype"] or array.size != math.prod(port["shape"]):
                    wanted = f"{port['dtype']} {port['shape']}"
                    raise InputError(
                        f"'{name}' must be {wanted}, not {array.dtype} {[*array.shape]}"
                    )
                self._held[index] = dense = array if array.flags.c_contiguous else array.copy()
                self._given[index] = array if dense is array else None
                self.buffers[index] = dense.ctypes.data


class CpuExecutor:
    """Builds the bundle's C for this machine, maps its weights, and calls it.

    `variant` names an instruction set, and is by default the fastest that this CPU has.
    """

    def __init__(
        self,
        bundle: Path,
        description: Mapping[str, Any],
        threads: int | None = None,
        variant: str | None = None,
    ) -> None:
        self.threads = default_threads() if threads is None else threads
        check_threads(threads)
        code = bundle / folder.NAME
        for part in (code / folder.MODEL, code / folder.KERNELS):
            if not part.exists():
                raise InputError(f"{part} is missing", help=_COMPILE_AGAIN)
        library = _load(build.shared_library(code))
        size = ctypes.c_uint64.in_dll(library, "npuc_weight_bytes").value
        self._weights = _map_weights(code / folder.WEIGHTS, size)
        self._signatures = {each["name"]: each for each in description["functions"]}
        self._entries = _entries(library)
        self._functions: dict[str, _Function] = {}
        largest = max((entry.arena_bytes for entry in self._entries.values()), default=0)
        self._arena = _aligned((largest,), "uint8")

        names = map(library.npuc_variant_name, itertools.count())
        self.variants = [name.decode() for name in itertools.takewhile(bool, names)]
        self.variant = variant or os.environ.get(VARIANT_VARIABLE) or self.variants[0]
        if self.variant not in self.variants:
            raise unknown_name("kernels for this CPU", self.variant, self.variants)
        context = library.npuc_context_create(self.threads, self.variant.encode())
        if not context:
            raise InputError(f"cannot start {self.threads} threads", help="lower --threads")
        self._stop = weakref.finalize(self, library.npuc_context_destroy, context)
        self._shared = (context, self._weights.ctypes.data, self._arena.ctypes.data)

    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs, in arrays that the next call of this function writes over."""
        function = self._functions.get(graph) or self._prepare(graph)
        if not self._stop.alive:
            raise ValueError("the executor is closed")
        function.bind(inputs)
        if status := function.call(*self._shared, function.buffers):
            raise InputError(f"the CPU function {graph} cannot run: {_FAILURES[status]}")
        return function.outputs

    def close(self) -> None:
        self._stop()

    def _prepare(self, graph: str) -> _Function:
        entry, signature = self._entries.get(graph), self._signatures.get(graph)
        counts = signature and (len(signature["inputs"]), len(signature["outputs"]))
        if entry is None or signature is None or counts != (entry.inputs, entry.outputs):
            message = f"the bundle's manifest and its C disagree about the function {graph}"
            raise InputError(message, help=_COMPILE_AGAIN)
        return self._functions.setdefault(graph, _Function(entry, signature))


def load_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        remedy = f"check that CC builds for this machine, and delete {path.parent}"
        raise InputError(f"cannot load the model's CPU code: {error}", help=remedy) from None


def _load(path: Path) -> ctypes.CDLL:
    library = load_library(path)
    library.npuc_variant_name.restype = ctypes.c_char_p
    library.npuc_context_create.restype = ctypes.c_void_p
    library.npuc_context_destroy.argtypes = (ctypes.c_void_p,)
    return library


def _entries(library: ctypes.CDLL) -> dict[str, _Entry]:
    table = ctypes.pointer(_Entry.in_dll(library, "npuc_functions"))
    entries = (table[index] for index in itertools.count())
    return {entry.name.decode(): entry for entry in itertools.takewhile(lambda e: e.name, entries)}
