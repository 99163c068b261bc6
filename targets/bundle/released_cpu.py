"""The CPU's part of a bundle of format 1 or 2, which holds it as C. That C is never run.

The bundle's IR has the same calls, so their table is made from it, over the same weights.
"""

from __future__ import annotations

from pathlib import Path

from npuc.ir import cache, progress
from npuc.ir.files import read_text
from npuc.targets.bundle.manifest import IR_FILE, Bundle, damaged
from npuc.targets.cpu import folder


def table_for(bundle: Bundle) -> Path | None:
    """A table in the cache, if the bundle needs one and has none of its own."""
    if not bundle.manifest.cpu or folder.TABLE in bundle.manifest.files:
        return None
    bundle.check([IR_FILE])
    key = cache.key_of(cache.digest_of(bundle.path / IR_FILE), bundle.manifest.cpu["weight_bytes"])
    if not cache.has(path := cache.folder("cpu") / f"{key}.json"):
        with progress.stage("upgrade the bundle's CPU functions (once)"):
            cache.write(path, _table_text(bundle, bundle.manifest.cpu["weight_bytes"]))
    return path


def _table_text(bundle: Bundle, weight_bytes: int) -> str:
    from npuc.dialects.step.variants import graphs
    from npuc.ir.text import parse_module
    from npuc.targets.cpu.table import Table

    path = bundle.path / IR_FILE
    table = Table(graphs(parse_module(read_text(path), name=str(path), is_input=False), "cpu"))
    if table.weights.size != weight_bytes:
        raise damaged(bundle.path, f"{IR_FILE} does not describe {folder.WEIGHTS}")
    return table.text()
