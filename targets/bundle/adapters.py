"""The file that holds one adapter for one bundle. docs/reference/bundles.md describes it."""

from __future__ import annotations

import json
import re
import struct
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.manifest import MANIFEST, Bundle

SUFFIX = ".adapter"
MOST_STRENGTH = 2
_MAGIC = b"npuc-ad1"
_WORD = struct.Struct("<I")


def identity_of(bundle: Bundle) -> int:
    """What libnpuc knows a bundle by. A copy for a device keeps its original's."""
    text = (bundle.path / MANIFEST).read_bytes()
    return int(json.loads(text).get("identity", zlib.crc32(text)))


def adapter_bytes(
    bundle: Bundle, values: Mapping[str, Array], scaled: Collection[str], most_strength: float
) -> bytes:
    """`values` are real, and the first rows and columns of the held tensors that they name."""
    codes = {k: np.atleast_2d(bundle.manifest.held[k].holding(x)) for k, x in values.items()}
    tensors = [
        {"name": name, "rows": x.shape[0], "columns": x.shape[1], "scaled": name in scaled}
        for name, x in codes.items()
    ]
    fields = {"bundle": identity_of(bundle), "most_strength": most_strength, "tensors": tensors}
    header = json.dumps(fields, separators=(",", ":")).encode()
    body = b"".join(
        [_MAGIC, _WORD.pack(len(header)), header, *(x.tobytes() for x in codes.values())]
    )
    return body + _WORD.pack(zlib.crc32(body))


def require_room(bundle: Bundle) -> None:
    if not bundle.manifest.held:
        remedy = "compile it with, say, --adapter-rank 16"
        raise InputError(f"the bundle {bundle.path} has no room for an adapter", help=remedy)


def is_adapter_file(path: Path) -> bool:
    """Whether it stands for such a file, rather than for what PEFT saved."""
    return path.suffix not in (".json", ".safetensors") and (
        path.is_file() or (path.suffix == SUFFIX and not path.exists())
    )


def is_for(path: Path, bundle: Bundle) -> bool:
    """A file that is damaged, or is no adapter, is refused."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not data.startswith(_MAGIC):
        raise InputError(f"{path} is not a file that this release of `npuc adapt` writes")
    try:
        (size,), start = _WORD.unpack_from(data, len(_MAGIC)), len(_MAGIC) + _WORD.size
        if data.endswith(_WORD.pack(zlib.crc32(data[: -_WORD.size]))):
            return bool(json.loads(data[start : start + size])["bundle"] == identity_of(bundle))
    except (struct.error, ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{path} is damaged: it does not match its checksum")


def carried_as(name: str) -> str:
    """Its place in a bundle's copy for a device, where libnpuc finds it by that name."""
    if not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", name, re.ASCII):
        remedy = "give it a name of letters, digits, '-' and '_', as NAME=PATH"
        raise InputError(f"'{name}' cannot name an adapter's file", help=remedy)
    return f"adapters/{name}{SUFFIX}"
