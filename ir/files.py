"""Where npuc keeps things, and how it reads text and writes files whole."""

from __future__ import annotations

import itertools
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import platformdirs

from npuc.ir import progress
from npuc.ir.diagnostics import InputError

if TYPE_CHECKING:
    from filelock import BaseFileLock


@attrs.frozen
class FileCheck:
    size: int
    crc32: int

    @staticmethod
    def of(path: Path) -> FileCheck:
        crc = 0
        with path.open("rb") as file:
            while piece := file.read(1 << 22):
                crc = zlib.crc32(piece, crc)
            return FileCheck(file.tell(), crc)


def cache_root() -> Path:
    """The user's npuc cache: `NPUC_CACHE`, or the platform's usual place."""
    return Path(os.environ.get("NPUC_CACHE") or platformdirs.user_cache_dir("npuc")).absolute()


def read_text(path: Path) -> str:
    """The contents of a UTF-8 file that a user named."""
    try:
        return checked_text(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        message = f"{path} is not UTF-8 text (byte {error.start})"
        raise InputError(message, help="save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def checked_text(text: str, source: str) -> str:
    """Refuses UTF-16 that has no byte order mark, and binary data, which can pass for UTF-8."""
    if "\0" in text:
        message = f"{source} is not UTF-8 text: it holds NUL bytes, as UTF-16 does"
        raise InputError(message, help="save it as UTF-8")
    return text


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def numbered(path: Path) -> Iterator[Path]:
    """`a.b`, `a.2.b`, and so on: places for a file that the user didn't name, so replaces none."""
    yield path
    yield from (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(2))


def file_lock(path: Path) -> BaseFileLock:
    """A lock among processes and threads. A killed one holds nothing."""
    from filelock import FileLock  # slow to import, and most commands never lock

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path, thread_local=False)


def is_locked(path: Path) -> bool:
    try:
        with file_lock(path).acquire(blocking=False):
            return False
    except TimeoutError:
        return True


@contextmanager
def locked(key: str) -> Iterator[None]:
    """Wait until no other user of the cache holds `key`."""
    lock = file_lock(cache_root() / "locks" / f"{key}.lock")
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        with progress.stage("wait for another compile of the same thing"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
