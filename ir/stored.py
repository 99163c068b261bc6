"""Reading one tensor from a checkpoint's file. Nothing else of the file stays in memory."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

import attrs
import numpy as np
from safetensors import SafetensorError, safe_open

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, nearest

_LFS_POINTER = b"version https://git-lfs"
# bfloat16 is read as the top half of a float32, because ml_dtypes is slow to import.
FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


@attrs.frozen
class StoredTensor:
    """Where a tensor lies in its file. `type` is the file format's name for its elements."""

    type: str
    shape: tuple[int, ...]
    offset: int


def read_stored(path: Path | str, name: str, start: int = 0, stop: int | None = None) -> Array:
    """The tensor `name` of the file at `path`, or its rows from `start` to `stop`, as float32."""
    path = Path(path)
    tensor = _find(path, name)
    if tensor.type not in FLOAT_TYPES:
        raise InputError(f"the tensor {name} in {path} has the type {tensor.type}, not a float's")
    values = _read_rows(path, tensor, np.dtype(FLOAT_TYPES[tensor.type]), tensor.shape, start, stop)
    if tensor.type == "BF16":
        return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
    return np.asarray(values, np.float32)


def stored_tensors(path: Path) -> Mapping[str, StoredTensor]:
    """The file's tensors by name. Its header has been checked against its length."""
    try:
        status = path.stat()
        return _read_header(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"cannot read the weights file {path}: {error.strerror}") from None


def _find(path: Path, name: str) -> StoredTensor:
    tensors = stored_tensors(path)
    if name not in tensors:
        match = nearest(name, tensors)
        raise InputError(f"{path} has no tensor {name}", help=match and f"did you mean {match}?")
    return tensors[name]


def _read_rows(
    path: Path,
    tensor: StoredTensor,
    dtype: np.dtype,
    shape: tuple[int, ...],
    start: int,
    stop: int | None,
) -> Array:
    rows, row_size = range(shape[0] if shape else 1)[start:stop], math.prod(shape[1:])
    offset = tensor.offset + rows.start * row_size * dtype.itemsize
    values = np.fromfile(path, dtype, len(rows) * row_size, offset=offset)
    return values.reshape((len(rows), *shape[1:]) if shape else ())


@functools.lru_cache(maxsize=256)
def _read_header(path: Path, size: int, modified: int) -> Mapping[str, StoredTensor]:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            message = f"{path} is a Git LFS pointer, not the weights"
            raise InputError(message, help="run `git lfs pull` in its folder")
        try:
            # The library checks the header. It would also keep the whole file mapped, so we read.
            safe_open(path, "numpy")
        except SafetensorError as error:
            message = f"{path} is truncated or damaged ({error})"
            raise InputError(message, help="download or copy it again") from None
        file.seek(0)
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(entry["dtype"], tuple(entry["shape"]), data + entry["data_offsets"][0])
        for name, entry in header.items()
    }
