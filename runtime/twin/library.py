"""Building and loading the twin's C. Only the instruction set that is used gets built."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path

import numpy as np

from npuc.ir.diagnostics import InputError, unknown_name
from npuc.targets.cpu.build import KERNEL_SOURCES, Compiler

SOURCES = Path(__file__).with_name("native")
ENGINE, KERNELS = (SOURCES / "engine.c", KERNEL_SOURCES / "pool.c"), (SOURCES / "kernels.c",)
_FLAGS = ("-ftree-vectorize", "-fno-trapping-math", f"-I{KERNEL_SOURCES}")
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
VARIANT_FLAGS = {
    "avx512-vnni": (*_AVX512, "-mavx512vnni"),
    "avx512": _AVX512,
    "avx2": ("-mavx2",),
    "neon": (),
    "portable": ("-DTWIN_PORTABLE",),
}


class Tables(ctypes.Structure):
    """twin.h's `program`."""

    _fields_ = (
        *((name, c_void_p) for name in ("instructions", "operands", "tasks", "waves", "buffers")),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("widest", c_int64),
        ("exp", c_void_p),
        ("exp_data", c_void_p),
        ("calls", c_int64),
        ("has_probed", c_int),
    )


def objects(compiler: Compiler, sources: Sequence[Path], *flags: str) -> list[Path]:
    headers = [x for folder in (SOURCES, KERNEL_SOURCES) for x in folder.glob("*.[hi]*")]
    return compiler.objects([*sources, *headers], "the twin", *_FLAGS, *flags)


def _load(sources: Sequence[Path], *flags: str) -> ctypes.CDLL:
    compiler = Compiler.of_host()
    return compiler.load(objects(compiler, sources, *flags), "twin")


@functools.cache
def _engine() -> ctypes.CDLL:
    engine = _load(ENGINE)
    engine.twin_variant.restype = ctypes.c_char_p
    engine.twin_start.restype = c_void_p
    engine.twin_stop.argtypes = [c_void_p]
    engine.twin_run.argtypes = [c_void_p, c_void_p, ctypes.POINTER(Tables), c_int, c_int]
    return engine


@functools.cache
def _kernels(variant: str) -> ctypes.CDLL:
    kernels = _load(KERNELS, *VARIANT_FLAGS[variant])
    kernels.twin_scratch_bytes.argtypes, kernels.twin_scratch_bytes.restype = [c_int64], c_int64
    return kernels


def variants() -> list[str]:
    """The instruction sets that this CPU has, fastest first."""
    names = map(_engine().twin_variant, range(len(VARIANT_FLAGS)))
    return [name.decode() for name in names if name]


class Machine:
    """The kernels for one instruction set, and threads to run them on."""

    def __init__(self, threads: int, variant: str | None) -> None:
        if variant not in (None, *variants()):
            raise unknown_name("instruction set of this CPU", str(variant), variants())
        kernels = _kernels(variant or variants()[0])
        self.threads, self.scratch_bytes = threads, kernels.twin_scratch_bytes
        if threads < 1 or not (pool := _engine().twin_start(threads)):
            raise InputError(f"cannot start {threads} threads for the twin")
        # At exit, a thread of a server may still be in a step.
        weakref.finalize(self, _engine().twin_stop, pool).atexit = False
        self.run = functools.partial(_engine().twin_run, pool, kernels.twin_run_task)


class _Ufunc(ctypes.Structure):
    """`PyUFuncObject` of NumPy's C API, from the end of Python's own header."""

    _fields_ = (
        *((name, c_int) for name in ("nin", "nout", "nargs", "identity")),
        ("functions", ctypes.POINTER(c_void_p)),
        ("data", ctypes.POINTER(c_void_p)),
        ("ntypes", c_int),
    )


@functools.cache
def numpy_exp() -> tuple[int, int | None] | None:
    """The C function behind `np.exp` on float32, and its last argument, if this NumPy shows them.

    Its last bit depends on the CPU and on NumPy's version, and softmax's codes on that bit.
    """
    ufunc = _Ufunc.from_address(id(np.exp) + object.__basicsize__)
    if (ufunc.nin, ufunc.nout, ufunc.ntypes) != (1, 1, np.exp.ntypes) or "f->f" not in np.exp.types:
        return None
    index = np.exp.types.index("f->f")
    function = ufunc.functions and ufunc.functions[index]
    return (function, ufunc.data[index] if ufunc.data else None) if function else None
