"""Arrays stored as files that are named by their content.

A name means the same array wherever it is found: near the file that names it, or in the cache. A
file is checked against its name before its first use, and again only if it has changed.
"""

import hashlib
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from npuc.ir import cache, eviction, remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.files import cache_root, replacing

_NAME = re.compile(r"[0-9a-f]{24}")
_reading_a_header = threading.Lock()
_verdicts: dict[tuple[object, ...], bool] = {}


class Name(str):
    """A blob's name that remembers the file it was read from, and is otherwise like any other."""

    source: Path

    def __str__(self) -> str:
        return self


def named_in(source: Path, name: str) -> Name:
    found = Name(name)
    found.source = source.absolute()
    return found


def folder_beside(path: Path) -> Path:
    """Where the blobs of the IR or JSON file at `path` are kept."""
    return path.parent / f"{path.stem}.weights"


def _folders(name: str) -> Iterator[Path]:
    if isinstance(name, Name):
        yield from (folder_beside(name.source), name.source.parent)
        if name.source.suffix == ".json":  # a bundle's graphs are a folder down
            yield from name.source.parent.parent.glob("*.weights")
    yield cache_root() / "blobs"


def name_of(array: Array) -> str:
    digest = hashlib.sha256(_heading(array))
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:24]


def store(array: Array) -> str:
    """Keep `array` in the cache, and return its name."""
    array = np.asarray(array, order="C")
    name = name_of(array)
    path = cache.folder("blobs") / f"{name}.npy"
    if not _is_sound(path):
        with replacing(path) as partial, partial.open("wb") as file:
            np.save(file, array)
        _verdicts[_stamp(path)] = True
    return name


def find(name: str) -> Path:
    """A file that does hold this blob."""
    if not _NAME.fullmatch(name):
        raise InputError(f"'{name}' is not a blob's name: expected 24 hexadecimal digits")
    places = [folder / f"{name}.npy" for folder in _folders(name)]
    if path := next(filter(_is_sound, places), None):
        return path
    if path := next(filter(Path.is_file, places), None):
        raise InputError(
            f"{path} is damaged: its contents are not those that it is named for",
            help="copy it again, or compile the model again",
        )
    raise InputError(
        f"the weights {name}.npy are missing",
        help="keep an IR file's .weights folder beside it, and a bundle's folder whole",
    )


def load(name: str) -> Array:
    """A read-only view of the blob, mapped from its file."""
    return np.asarray(_mapped(find(name)))


def _mapped(path: Path) -> "np.memmap[Any, Any]":
    # NumPy reads the header with `ast`, which in Python 3.11 fails if two threads are in it.
    with _reading_a_header:
        return np.lib.format.open_memmap(path, mode="r")


def export(names: Iterable[str], folder: Path) -> None:
    """Put the blobs in `folder`, so that they outlive the cache."""
    for name in names:
        if not _is_sound(target := folder / f"{name}.npy"):
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                shutil.copyfile(find(name), partial)
            _verdicts[_stamp(target)] = True


def _is_sound(path: Path) -> bool:
    eviction.hold(path)
    if not path.is_file():
        return False
    if (stamp := _stamp(path)) not in _verdicts:
        _verdicts[stamp] = _name_of_file(path) == path.stem
        if not _verdicts[stamp] and path.parent == cache_root() / "blobs":
            cache.warn_of_damage(path)
        elif not _verdicts[stamp]:
            remarks.warn(f"{path} is damaged, so it is not used")
    return _verdicts[stamp]


def _stamp(path: Path) -> tuple[object, ...]:
    status = path.stat()
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _heading(array: Array) -> bytes:
    return f"{array.dtype.str}{array.shape}".encode()


def _name_of_file(path: Path) -> str | None:
    """It reads the values in pieces: through the mapping, they would count as our memory."""
    with path.open("rb") as file:
        try:
            array = _mapped(path)
        except Exception:  # NumPy's header is Python source, which fails to parse in many ways
            return None
        file.seek(array.offset)
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(_heading(array)))
    return digest.hexdigest()[:24] if array.flags.c_contiguous else None
