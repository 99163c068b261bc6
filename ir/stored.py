"""Reading one tensor from a checkpoint's file. Nothing else of the file stays in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError

_LFS_POINTER = b"version https://git-lfs"


def read_stored(path: Path | str, name: str, start: int = 0, stop: int | None = None) -> Array:
    """The tensor `name` of the file at `path`, or its rows from `start` to `stop`, as float32."""
    with open_safetensors(Path(path)) as file:
        whole = start == 0 and stop is None
        values = file.get_tensor(name) if whole else file.get_slice(name)[start:stop]
    return np.asarray(values, np.float32)


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """The open file. Its header has been checked against its length."""
    require_weights_file(path)
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        if "does not contain tensor" in str(error):
            raise InputError(f"{path}: {error}") from None
        message = f"{path} is truncated or damaged ({error})"
        raise InputError(message, help="download or copy it again") from None


def require_weights_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise InputError(f"cannot read the weights file {path}: {error.strerror}") from None
    if start == _LFS_POINTER:
        message = f"{path} is a Git LFS pointer, not the weights"
        raise InputError(message, help="run `git lfs pull` in its folder")
