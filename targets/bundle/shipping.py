"""What goes to a device in place of a bundle's own files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import attrs

from npuc.ir import cache
from npuc.ir.files import FileCheck, replacing
from npuc.targets.bundle.adapters import identity_of
from npuc.targets.bundle.manifest import MANIFEST, Bundle, sealed
from npuc.targets.bundle.released_cpu import table_for
from npuc.targets.cpu import folder

_FOR_THE_HOST = ("model", "reports")
"""The manifest's fields that may name the host's files, and that no device reads."""


def upgraded_files(bundle: Bundle) -> dict[str, Path]:
    """What the library needs in order to open a bundle whose CPU functions are C, in the cache."""
    if (table := table_for(bundle)) is None:
        return {}
    text = shipped_manifest(bundle)
    if not cache.has(manifest := cache.folder("cpu") / f"{cache.key_of(text)}.json"):
        with replacing(manifest) as partial:
            partial.write_bytes(text)
        cache.seal(manifest)
    return {MANIFEST: manifest, folder.TABLE: table}


def shipped_manifest(bundle: Bundle, adapters: Mapping[str, Path] = {}) -> bytes:
    """It keeps the identity of the bundle's own, so that the caches saved with that still fit."""
    document = json.loads((bundle.path / MANIFEST).read_bytes())
    for key in (*_FOR_THE_HOST, "checksum"):
        document.pop(key, None)
    document["identity"] = identity_of(bundle)
    added = {**adapters, **({folder.TABLE: table} if (table := table_for(bundle)) else {})}
    document["files"] |= {name: attrs.asdict(FileCheck.of(path)) for name, path in added.items()}
    return sealed(json.dumps(document))
