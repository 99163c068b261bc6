"""libnpuc's declarations, from `native/npuc.h` and `native/host/host.h`."""

from __future__ import annotations

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_double, c_int, c_int32, c_void_p
from typing import Any

from npuc.ir.diagnostics import InputError
from npuc.runtime.device.build import build_library
from npuc.targets.cpu.build import Compiler


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Piece(ctypes.Structure):
    _fields_ = (
        ("token", c_int32),
        ("logit", ctypes.c_float),
        ("text", c_void_p),
        ("length", ctypes.c_size_t),
        ("ending", c_int),
    )


class Text(ctypes.Structure):
    _fields_ = (("tokens", POINTER(c_int32)), ("count", c_int))


class Draft(ctypes.Structure):
    _fields_ = (
        ("count", c_int),
        *_fields(POINTER(c_int32), "tokens parents"),
        ("chances", POINTER(c_double)),
    )


class Errand(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("is_done", c_bool),
        ("line", c_char_p),
        *_fields(c_int, "done total step instruction of_draft rows"),
        ("text", Text),
        ("allowed", c_void_p),
        ("draft", POINTER(Draft)),
        ("gives_chances", c_bool),
    )


class Outline(ctypes.Structure):
    _fields_ = (
        *_fields(c_int, "kind rows past context on_npu cost_count"),
        ("costs", POINTER(c_double)),
    )


class Image(ctypes.Structure):
    _fields_ = (
        ("pixels", c_void_p),
        *_fields(c_int, "width height"),
        ("stride", ctypes.c_size_t),
        ("message", c_int),
        ("offset", ctypes.c_size_t),
    )


class Hearing(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("language", c_char_p),
        ("prompt", POINTER(c_int32)),
        ("prompt_count", c_int),
        *_fields(c_bool, "translate timestamps"),
    )


class Segment(ctypes.Structure):
    _fields_ = (
        *_fields(c_double, "start end"),
        ("text", c_char_p),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_int),
    )


class Transcript(ctypes.Structure):
    _fields_ = (("language", c_char_p), ("segments", POINTER(Segment)), ("count", c_int))


Serve = CFUNCTYPE(None, POINTER(Errand))


@functools.cache
def native() -> ctypes.CDLL:
    """The library, which is built the first time that an installation needs it."""
    path = build_library(Compiler.of_host())
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        remedy = f"check that CC builds for this machine, and delete {path.parent}"
        raise InputError(f"cannot load npuc's runtime: {error}", help=remedy) from None
    library.npuc_error.restype = c_char_p
    library.npuc_host_buffer.restype = c_void_p
    return library


def last_error() -> str:
    return str(native().npuc_error().decode(errors="replace"))
