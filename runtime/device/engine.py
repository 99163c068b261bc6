"""llguidance as a library for programs on this machine, so that trying an app here needs no Rust.

Its Python module has its whole C API, which calls nothing of Python's. Only the loader minds that
Python's symbols are missing, and it does not once they are marked as weak.
"""

from __future__ import annotations

import importlib.metadata
import platform
import struct
from collections.abc import Iterator
from pathlib import Path

_ELF_OF_64_BITS = b"\x7fELF\x02\x01"
_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<IBxH16x")
_DYNAMIC_SYMBOLS, _WEAK = 11, 2


def engine_path() -> Path:
    from llguidance import _lib

    return Path(_lib.__file__)


def engine_files() -> Iterator[tuple[str, bytes]]:
    """By their places in an app's project, where CMake looks. There are none but on Linux."""
    if not (module := engine_path().read_bytes()).startswith(_ELF_OF_64_BITS):
        return
    folder = f"llguidance/{platform.system()}-{platform.machine()}"
    yield f"{folder}/libllguidance.so", _without_python(module)
    for file in importlib.metadata.files("llguidance") or ():
        if file.name == "LICENSE":
            yield f"{folder}/LICENSE", file.read_binary()


def _without_python(module: bytes) -> bytes:
    (table,), (count,) = struct.unpack_from("<Q", module, 40), struct.unpack_from("<H", module, 60)
    sections = [*_SECTION.iter_unpack(module[table : table + count * _SECTION.size])]
    _, start, size, link = next(each for each in sections if each[0] == _DYNAMIC_SYMBOLS)
    library, names = bytearray(module), sections[link][1]
    for place in range(start, start + size, _SYMBOL.size):
        name, kind, defined_in = _SYMBOL.unpack_from(module, place)
        if not defined_in and module.startswith((b"Py", b"_Py"), names + name):
            library[place + 4] = _WEAK << 4 | kind & 15
    return bytes(library)
