"""Reading one tensor from a checkpoint's file. Nothing else of the file stays in memory."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from safetensors import SafetensorError, safe_open

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, nearest
from npuc.ir.weights import Weight, stored

_ROWS_AT_ONCE, _ELEMENTS_AT_ONCE = 1024, 1 << 18
_LFS_POINTER = b"version https://git-lfs"
# bfloat16 is read as the top half of a float32, because ml_dtypes is slow to import.
FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


@attrs.frozen
class StoredTensor:
    """Where a tensor lies in its file. `type` is the file format's name for its elements."""

    type: str
    shape: tuple[int, ...]
    offset: int


@attrs.frozen
class StoredFile:
    tensors: Mapping[str, StoredTensor]
    settings: Mapping[str, Any] | None = None
    """A GGUF file's metadata. Safetensors have none."""


@attrs.frozen
class Place:
    """A tensor of some file."""

    file: Path
    name: str
    type: str
    shape: tuple[int, ...]

    @property
    def floats(self) -> Weight:
        require_dequantizable(self.file, self.name)
        return stored(self.file, self.name)

    @property
    def codes(self) -> Weight:
        return Weight("stored", (self.file, self.name, "codes"))

    @property
    def bytes(self) -> Weight:
        return Weight("stored", (self.file, self.name, "bytes"))


def places_in(path: Path) -> list[Place]:
    return [Place(path, name, t.type, t.shape) for name, t in open_stored(path).tensors.items()]


def read_stored(
    path: Path | str,
    name: str,
    start: int | str = 0,
    stop: int | None = None,
    *,
    run: tuple[int, int, int] | None = None,
) -> Array:
    """The tensor `name` of a safetensors or GGUF file, or its rows `start` to `stop`, as float32.

    With "blocks" for `start`, it gives a quantized tensor's own bytes, a row for each of its rows.
    With "codes", it gives a tensor of integers or of 8-bit floats in that type.
    With "bytes", it gives the bytes of a tensor whose type is only a container for them.
    `run` takes a slice of the whole: an axis, and where to start and stop along it.
    """
    path = Path(path)
    tensor = _find(path, name)
    if start == "codes":
        return _read_codes(path, tensor, {})
    if start == "bytes":
        return _read_codes(path, tensor, FLOAT_TYPES).view(np.uint8)
    if isinstance(start, str) and start != "blocks":
        raise ValueError(f'expected a first row, "blocks", "codes" or "bytes", not "{start}"')
    read = functools.partial(_read_blocks if start == "blocks" else _read_floats, path, name)
    if run is None:
        return read(0, None) if isinstance(start, str) else read(start, stop)
    axis, first, last = run
    if axis == 0:
        return read(first, last)
    index, starts = (
        (*[slice(None)] * axis, slice(first, last)),
        range(0, tensor.shape[0], _ROWS_AT_ONCE),
    )
    return np.concatenate([read(row, row + _ROWS_AT_ONCE)[index].copy() for row in starts])


def _read_codes(path: Path, tensor: StoredTensor, others: Mapping[str, str]) -> Array:
    import ml_dtypes

    types = {"U8": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8", **others}
    types |= {
        "F8_E4M3": ml_dtypes.float8_e4m3fn.__name__,
        "F8_E5M2": ml_dtypes.float8_e5m2.__name__,
    }
    if tensor.type not in types:
        raise ValueError(f"{path} holds {tensor.type} where codes of {', '.join(types)} belong")
    return _read_rows(path, tensor, np.dtype(types[tensor.type]), tensor.shape, 0, None)


def _read_floats(path: Path, name: str, start: int, stop: int | None) -> Array:
    tensor = _find(path, name)
    if tensor.type not in FLOAT_TYPES:
        require_dequantizable(path, name)
        return _dequantized(_read_blocks(path, name, start, stop), tensor.type)
    dtype, shape = np.dtype(FLOAT_TYPES[tensor.type]), tensor.shape or (1,)
    if dtype == np.float32:
        return _read_rows(path, tensor, dtype, tensor.shape, start, stop)
    # A few rows at a time, which stay in the processor's cache until they are widened.
    rows, step = range(shape[0])[start:stop], _ELEMENTS_AT_ONCE // max(1, math.prod(shape[1:])) + 1
    result = np.empty((len(rows), *shape[1:]), np.float32)
    for done in range(0, len(rows), step):
        part = result[done : done + step]
        values = _read_rows(path, tensor, dtype, shape, rows[done], rows[done] + len(part))
        if tensor.type == "BF16":
            np.left_shift(values, 16, out=part.view(np.uint32), dtype=np.uint32)
        else:
            part[:] = values
    return result if tensor.shape else result.reshape(())


def open_stored(path: Path) -> StoredFile:
    """The file's header, which has been checked against the file's length."""
    try:
        status = path.stat()
        return _read_header(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"cannot read the weights file {path}: {error.strerror}") from None


def stored_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in a safetensors or GGUF file, by name."""
    return {name: tensor.shape for name, tensor in open_stored(path).tensors.items()}


def is_gguf(path: Path) -> bool:
    """By its first bytes, since Ollama and others store such files under any name."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def require_dequantizable(path: Path, name: str) -> None:
    kind = _find(path, name).type
    if kind not in FLOAT_TYPES and not (open_stored(path).settings and _can_dequantize(kind)):
        raise InputError(
            f"the tensor {name} in {path} has the type {kind}, which npuc cannot read",
            help="use float32, float16 or bfloat16 weights, or a GGUF file such as Q8_0 or Q4_K_M",
        )


@functools.cache
def _can_dequantize(kind: str) -> bool:
    import gguf

    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    try:
        _dequantized(np.zeros((1, block_bytes), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _dequantized(blocks: Array, kind: str) -> Array:
    import gguf

    # Its loop over rows builds the whole twice over, so it gets a slice of them at a time.
    number, rows = gguf.GGMLQuantizationType[kind], blocks.reshape(-1, blocks.shape[-1])
    values = np.empty(gguf.quant_shape_from_byte_shape(rows.shape, number), np.float32)
    with np.errstate(invalid="ignore"):
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            values[part] = gguf.dequantize(rows[part], number)
    return values.reshape(*blocks.shape[:-1], -1)


def _read_blocks(path: Path, name: str, start: int, stop: int | None) -> Array:
    from npuc.importers.gguf.header import row_bytes

    if open_stored(path).settings is None:
        raise ValueError("only a GGUF file holds blocks")
    tensor = _find(path, name)
    shape = (*tensor.shape[:-1], row_bytes(tensor.type, tensor.shape[-1]))
    return _read_rows(path, tensor, np.dtype(np.uint8), shape, start, stop)


def _find(path: Path, name: str) -> StoredTensor:
    tensors = open_stored(path).tensors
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
def _read_header(path: Path, size: int, modified: int) -> StoredFile:
    if is_gguf(path):
        from npuc.importers.gguf.header import read_header

        found = read_header(path)
        tensors = {name: StoredTensor(*entry) for name, entry in found.tensors.items()}
        return StoredFile(tensors, found.settings)
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            message = f"{path} is a Git LFS pointer, not the weights"
            raise InputError(message, help="run `git lfs pull` in its folder")
        if path.suffix == ".gguf":
            raise InputError(f"{path} is not a GGUF file: it doesn't begin with the bytes GGUF")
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
    return StoredFile(
        {
            name: StoredTensor(
                entry["dtype"], tuple(entry["shape"]), data + entry["data_offsets"][0]
            )
            for name, entry in header.items()
        }
    )
