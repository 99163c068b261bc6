"""Reading one tensor from a checkpoint's file."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import safe_open

from npuc.ir.arrays import Array


def read_stored(path: Path, name: str) -> Array:
    """The tensor `name` of the file at `path`, as float32."""
    with safe_open(path, "numpy") as file:
        return np.asarray(file.get_tensor(name), np.float32)
