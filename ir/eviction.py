"""Keeping the cache within its size limit, without taking anything from work that is under way.

An entry is all that a part of the cache holds under one key. Whoever uses one first adds it to a
lease: a list in `leases/`, which counts for as long as its owner holds the lock beside it.
"""

from __future__ import annotations

import atexit
import functools
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from npuc.ir.files import cache_root, file_lock, is_locked
from npuc.ir.sizes import parse_size

if TYPE_CHECKING:
    from filelock import BaseFileLock

LIMIT_VARIABLE = "NPUC_CACHE_LIMIT"
DEFAULT_LIMIT = "20GB"
PARTS = ("blobs", "stages", "binaries", "bundles", "adapters", "cpu", "estimates", "digests")
# NPUC_CACHE may name a folder that holds other things, so only names like these are ever removed.
_ENTRY = re.compile(r"\.?([0-9a-f]{24})(\..+)?")
# Marking a file as used makes other processes check it again, so it is done only now and then.
_RECENT_NS = 60 * 10**9


@attrs.frozen
class Entry:
    name: str
    paths: tuple[Path, ...]
    size: int
    last_used: int

    @staticmethod
    def of(name: str, paths: Iterable[Path]) -> Entry:
        paths, size, last_used = tuple(paths), 0, 0
        for path in paths:
            with suppress(OSError):  # its writer may be renaming it
                for status in (file.lstat() for file in _files(path)):
                    size += status.st_size
                    last_used = max(last_used, status.st_atime_ns, status.st_mtime_ns)
        return Entry(name, paths, size, last_used)

    def remove(self) -> None:
        for path in self.paths:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def size_limit() -> int:
    return parse_size(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT, LIMIT_VARIABLE)


def entries(folder: Path) -> list[Entry]:
    """What npuc has written in one of the cache's parts."""
    by_name: dict[str, list[Path]] = {}
    for path in folder.iterdir() if folder.is_dir() else ():
        if name := _entry_name(path):
            by_name.setdefault(name, []).append(path)
    return [Entry.of(name, paths) for name, paths in by_name.items()]


def hold(path: Path) -> None:
    """Keep the entry that `path` belongs to, whether or not it is there yet, and mark it used."""
    root = cache_root()
    if path.is_relative_to(root) and len(parts := path.relative_to(root).parts) > 1:
        lease = _lease.get() or _process_lease(root)
        with suppress(OSError):  # a cache that is read-only can still be read
            lease.add(root.joinpath(*parts[:2]), path)


@contextmanager
def leasing() -> Iterator[None]:
    """Hold what the block uses only until it ends, and not until the process does."""
    lease = _Lease(cache_root(), size_limit())
    token = _lease.set(lease)
    try:
        yield
    finally:
        _lease.reset(token)
        lease.release()
        lease.trim()


@contextmanager
def held_entries(root: Path, but_ours: bool = False) -> Iterator[set[str]]:
    """Gives the names of the entries that are held. Until the block ends, no other can be."""
    with _turn(root):
        ours = _process_lease(root).path if but_ours else None
        held: set[str] = set()
        for path in (root / "leases").glob("*.held"):
            if not is_locked(path.with_suffix(".lock")):
                _drop(path)
            elif path != ours:
                held.update(path.read_text(encoding="utf-8", errors="replace").split())
        yield held


@attrs.define
class _Lease:
    root: Path
    limit: int
    path: Path = attrs.field()
    _lock: BaseFileLock | None = None
    _names: set[str] = attrs.Factory(set)
    _has_grown: bool = False

    @path.default
    def _new_path(self) -> Path:
        return self.root / "leases" / f"{secrets.token_hex(12)}.held"

    def add(self, entry: Path, path: Path) -> None:
        self._has_grown = self._has_grown or not path.exists()
        if (name := _entry_name(entry)) is None or name in self._names:
            return
        with _turn(self.root):
            if self._lock is None:
                self._lock = file_lock(self.path.with_suffix(".lock"))
                self._lock.acquire()
            with self.path.open("a", encoding="utf-8") as file:
                print(name, file=file)
        self._names.add(name)
        for used in _files(path):
            status, now = used.stat(), time.time_ns()
            if now - status.st_atime_ns > _RECENT_NS:
                os.utime(used, ns=(now, status.st_mtime_ns))

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            _drop(self.path)

    def trim(self) -> None:
        """Remove the entries that have gone unused the longest, until the rest fit."""
        if not (self._has_grown and self.root.is_dir()):
            return
        with suppress(OSError), held_entries(self.root) as held:
            found = [entry for part in PARTS for entry in entries(self.root / part)]
            excess = sum(entry.size for entry in found) - self.limit
            for entry in sorted(found, key=lambda entry: entry.last_used):
                if excess > 0 and entry.name not in held:
                    entry.remove()
                    excess -= entry.size


_lease = ContextVar[_Lease | None]("lease", default=None)


@functools.cache
def _process_lease(root: Path) -> _Lease:
    lease = _Lease(root, size_limit())
    # It trims first, and so spares its own: the next command of a pipe may need them.
    atexit.register(lease.release)
    atexit.register(lease.trim)
    return lease


def _turn(root: Path) -> BaseFileLock:
    return file_lock(root / "leases" / "turn.lock")


def _drop(lease: Path) -> None:
    with suppress(OSError):
        lease.unlink(missing_ok=True)
        lease.with_suffix(".lock").unlink()


def _entry_name(path: Path) -> str | None:
    match = _ENTRY.fullmatch(path.name)
    return f"{path.parent.name}/{match[1]}" if match else None


def _files(path: Path) -> list[Path]:
    return [each for each in (path, *path.rglob("*")) if each.is_file()]
