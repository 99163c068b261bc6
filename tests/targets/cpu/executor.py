"""Calls CPU functions one at a time, outside any step."""

from __future__ import annotations

import ctypes
import itertools
import json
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
from npuc.runtime.device.build import build_program
from npuc.runtime.library import VARIANT_VARIABLE
from npuc.runtime.threads import check_threads, default_threads
from npuc.targets.cpu import folder
from npuc.targets.cpu.build import Compiler


def _aligned(shape: tuple[int, ...], dtype: str) -> Array:
    """Zeros that start on a cache line, and take no memory until they are written."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype, count).reshape(shape)


class _Function:
    """A function's buffers. Their addresses are found again only when an input is another array."""

    def __init__(self, number: int, signature: Mapping[str, Any]) -> None:
        self.number, self._ports = number, signature["inputs"]
        self._names = [port["name"] for port in self._ports]
        self._given: list[Array | None] = [None] * len(self._ports)
        self._held = list(self._given)
        self.outputs = {
            p["name"]: _aligned(tuple(p["shape"]), p["dtype"]) for p in signature["outputs"]
        }
        self.buffers = (ctypes.c_void_p * (len(self._ports) + len(self.outputs)))()
        for index, array in enumerate(self.outputs.values(), len(self._ports)):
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
    """Calls a bundle's CPU functions one at a time, through libnpuc.

    `variant` names an instruction set, and is by default the fastest that this CPU has.
    """

    def __init__(
        self,
        bundle: Path,
        table: Path | None = None,
        threads: int | None = None,
        variant: str | None = None,
    ) -> None:
        self.threads = default_threads() if threads is None else threads
        check_threads(threads)
        source = Path(__file__).with_name("direct.c")
        built = build_program(Compiler.of_host(), source, "direct.so", "-shared")
        self._library = library = ctypes.CDLL(str(built))
        library.npuc_direct_create.restype = ctypes.c_void_p
        for name in ("variant", "open", "call"):
            getattr(library, f"npuc_direct_{name}").restype = ctypes.c_char_p
        names = map(library.npuc_direct_variant, itertools.count())
        self.variants = [name.decode() for name in itertools.takewhile(bool, names)]
        self.variant = variant or os.environ.get(VARIANT_VARIABLE) or self.variants[0]
        if self.variant not in self.variants:
            raise unknown_name("kernels for this CPU", self.variant, self.variants)
        self._direct = ctypes.c_void_p(library.npuc_direct_create())
        self._stop = weakref.finalize(self, library.npuc_direct_destroy, self._direct)
        table = table or bundle / folder.TABLE
        files = map(os.fsencode, (table, bundle / folder.WEIGHTS))
        _check(library.npuc_direct_open(self._direct, *files, self.threads, self.variant.encode()))
        listed = enumerate(json.loads(table.read_bytes())["functions"])
        self._functions = {each["name"]: _Function(number, each) for number, each in listed}

    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs, in arrays that the next call of this function writes over."""
        if not self._stop.alive:
            raise ValueError("the executor is closed")
        function = self._functions[graph]
        function.bind(inputs)
        _check(self._library.npuc_direct_call(self._direct, function.number, function.buffers))
        return function.outputs

    def close(self) -> None:
        self._stop()


def _check(failure: bytes | None) -> None:
    if failure:
        raise InputError(failure.decode(errors="replace"))
