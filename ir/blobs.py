"""Arrays stored as files that are named by their content.

A name means the same array wherever it is found, so one search path serves the whole process:
the cache, and the folders beside the IR files and bundles that were opened.
"""

import hashlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.files import cache_root, replacing

_NAME = re.compile(r"[0-9a-f]{24}")
_search_path: list[Path] = []


def search_in(folder: Path) -> None:
    """Look for blobs in `folder` before anywhere else."""
    folder = folder.absolute()
    _search_path[:] = [folder, *(other for other in _search_path if other != folder)]


def search_path() -> list[Path]:
    return [*_search_path, cache_root() / "blobs"]


def name_of(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:24]


def store(array: Array) -> str:
    """Keep `array` in the cache, and return its name."""
    array = np.asarray(array, order="C")
    name = name_of(array)
    path = cache_root() / "blobs" / f"{name}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            np.save(file, array)
    return name


def find(name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise InputError(f"'{name}' is not a blob's name: expected 24 hexadecimal digits")
    for folder in search_path():
        if (path := folder / f"{name}.npy").is_file():
            return path
    raise InputError(
        f"the weights {name}.npy are missing",
        help="keep an IR file's .weights folder beside it, and a bundle's folder whole",
    )


def load(name: str) -> Array:
    """A read-only view of the blob, mapped from its file."""
    path = find(name)
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError) as error:
        message = f"{path} is damaged: {error}"
        raise InputError(message, help="delete it and compile the model again") from None


def export(names: Iterable[str], folder: Path) -> None:
    """Put the blobs in `folder`, so that they outlive the cache."""
    for name in names:
        target = folder / f"{name}.npy"
        if not target.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                shutil.copyfile(find(name), partial)
