"""Looking at the user's cache, and emptying it."""

import shutil
from pathlib import Path

import attrs

from npuc.ir.files import cache_root

# Only these are ever removed, whatever else NPUC_CACHE may hold.
PARTS = {
    "blobs": "quantized weights and tokenizers",
    "stages": "the IR after slow passes",
    "binaries": "context binaries",
    "bundles": "what `npuc run MODEL` compiled",
    "cpu": "the CPU's compiled code",
    "estimates": "the vendor's cycle estimates",
    "reduced": "graphs that `npuc explain` cut down",
    "digests": "hashes of checkpoint files",
    "reproducers": "IR on which a pass failed",
}


@attrs.frozen
class Part:
    name: str
    holds: str
    entries: int
    bytes: int


def contents() -> list[Part]:
    return [
        Part(name, holds, len(list(folder.iterdir())), _size(folder))
        for name, holds in PARTS.items()
        if (folder := cache_root() / name).is_dir()
    ]


def clear() -> list[Part]:
    """Remove everything, and say what it was. Saved IR and bundles hold their own weights."""
    parts = contents()
    for part in parts:
        shutil.rmtree(cache_root() / part.name)
    return parts


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
