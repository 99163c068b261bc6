"""Finding Qualcomm's libraries, and calling into them."""

import ctypes
import importlib.util
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npuc.ir.diagnostics import InputError
from npuc.targets.htp import capi

BACKEND_LIBRARY = "libQnnHtp.so"
SYSTEM_LIBRARY = "libQnnSystem.so"
_SDK_FOLDER = "lib/x86_64-linux-clang"


class CallError(Exception):
    """A QNN function returned an error."""

    def __init__(self, function: str, code: int) -> None:
        super().__init__(function, code)
        self.function, self.code = function, code


def find_libraries() -> Path | None:
    """The libraries' folder: under `QNN_SDK_ROOT`, or else the wheel's, if this host has one."""
    if root := os.environ.get("QNN_SDK_ROOT"):
        for folder in (Path(root) / _SDK_FOLDER, Path(root)):
            if (folder / BACKEND_LIBRARY).is_file():
                return folder.absolute()
        raise InputError(
            f"QNN_SDK_ROOT is {root}, which has no {_SDK_FOLDER}/{BACKEND_LIBRARY}",
            help="point it at an unpacked QAIRT SDK, or unset it to use the installed libraries",
        )
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    if platform.system() != "Linux" or wheel is None or wheel.origin is None:
        return None
    folder = Path(wheel.origin).parent
    return folder if (folder / BACKEND_LIBRARY).is_file() else None


def require_libraries() -> Path:
    if folder := find_libraries():
        return folder
    raise InputError(
        "Qualcomm's HTP libraries are not installed",
        help="on x86-64 Linux, set QNN_SDK_ROOT, or with glibc 2.35 or later and Python 3.14 or "
        "earlier run `pip install onnxruntime-qnn`; `npuc explain --offline` works without them",
    )


class Provider:
    """One library's function table. A call that fails raises `CallError`."""

    def __init__(
        self, path: Path, symbol: str, offset: int, functions: Mapping[str, capi.Function]
    ) -> None:
        providers, count = ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_uint32()
        try:
            self._library = ctypes.CDLL(str(path))
            self._library[symbol](ctypes.byref(providers), ctypes.byref(count))
        except (OSError, AttributeError) as error:
            raise InputError(
                f"cannot load Qualcomm's {path.name}: {error}", help=_remedy(str(error))
            ) from None
        table = ctypes.cast(providers[0] + offset, ctypes.POINTER(ctypes.c_void_p))
        self._functions = {
            name: ctypes.CFUNCTYPE(ctypes.c_uint64, *arguments)(table[slot])
            for name, (slot, arguments) in functions.items()
        }

    def call(self, function: str, *arguments: Any) -> None:
        if code := self._functions[function](*arguments) & capi.ERROR_MASK:
            raise CallError(function, code)

    def create(self, function: str, *arguments: Any) -> ctypes.c_void_p:
        """Call a function whose last argument receives a handle."""
        handle = ctypes.c_void_p()
        self.call(function, *arguments, ctypes.byref(handle))
        return handle


def _remedy(error: str) -> str:
    unset = "unset QNN_SDK_ROOT while you compile, to use the installed libraries"
    if "libc++" in error or "libunwind" in error:
        return (
            "the SDK's x86 libraries need LLVM's C++ runtime from the system: on Debian or Ubuntu, "
            f"run `sudo apt install libc++1 libc++abi1`; or {unset}"
        )
    if os.environ.get("QNN_SDK_ROOT"):
        return f"the SDK's libraries are for x86-64 Linux; unpack it again, or {unset}"
    return "run `pip install --force-reinstall onnxruntime-qnn`"


def open_backend() -> Provider:
    path, symbol = require_libraries() / BACKEND_LIBRARY, "QnnInterface_getProviders"
    return Provider(path, symbol, capi.BACKEND_TABLE_OFFSET, capi.BACKEND_FUNCTIONS)


def open_system() -> Provider:
    path, symbol = require_libraries() / SYSTEM_LIBRARY, "QnnSystemInterface_getProviders"
    return Provider(path, symbol, capi.SYSTEM_TABLE_OFFSET, capi.SYSTEM_FUNCTIONS)
