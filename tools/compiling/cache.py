"""Looking at the user's cache, and emptying it."""

import re

import attrs

from npuc.ir import eviction
from npuc.ir.eviction import Entry
from npuc.ir.files import cache_root

PARTS = {
    "blobs": "quantized weights and tokenizers",
    "stages": "the IR after slow passes",
    "binaries": "context binaries",
    "bundles": "what `npuc run MODEL` compiled",
    "adapters": "what `--adapter FOLDER` made",
    "cpu": "the CPU's compiled code",
    "estimates": "the vendor's cycle estimates",
    "reduced": "graphs that `npuc explain` cut down",
    "digests": "hashes of checkpoint files",
    "receipts": "which bundles' files were checked",
    "reproducers": "IR on which a pass failed",
}
# These stay until cleared: files whose paths an error gave to the user, and libnpuc's receipts.
_KEPT = re.compile(r".+(-[0-9a-f]{8}|\.reduced)\.(mlir|json|weights)|[0-9a-f]{8}\.receipt")


@attrs.frozen
class Part:
    name: str
    holds: str
    entries: int
    bytes: int


def contents() -> list[Part]:
    return [_part(name, _entries(name)) for name in PARTS if (cache_root() / name).is_dir()]


def clear() -> list[Part]:
    """Remove all that no other process is using, and say what it was."""
    removed = []
    with eviction.held_entries(cache_root(), but_ours=True) as held:
        for name in (name for name in PARTS if (cache_root() / name).is_dir()):
            unused = [entry for entry in _entries(name) if entry.name not in held]
            for entry in unused:
                entry.remove()
            removed.append(_part(name, unused))
    return removed


def _entries(part: str) -> list[Entry]:
    folder = cache_root() / part
    kept = [Entry.of(path.name, [path]) for path in folder.iterdir() if _KEPT.fullmatch(path.name)]
    return [*kept, *(eviction.entries(folder) if part in eviction.PARTS else ())]


def _part(name: str, entries: list[Entry]) -> Part:
    return Part(name, PARTS[name], len(entries), sum(entry.size for entry in entries))
