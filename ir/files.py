"""Where npuc keeps things, and how it reads text and writes files whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from npuc.ir import progress
from npuc.ir.diagnostics import InputError


def cache_root() -> Path:
    """The user's npuc cache: `NPUC_CACHE`, or the platform's usual place."""
    return Path(os.environ.get("NPUC_CACHE") or platformdirs.user_cache_dir("npuc")).absolute()


def read_text(path: Path) -> str:
    """The contents of a UTF-8 file that a user named."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"{path} is not UTF-8 text (byte {error.start})"
        raise InputError(message, help="save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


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


@contextmanager
def locked(key: str) -> Iterator[None]:
    """Wait until no other process or thread holds `key`. A killed one holds nothing."""
    from filelock import FileLock, Timeout  # slow to import, and most commands never lock

    (cache_root() / "locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(cache_root() / "locks" / f"{key}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        with progress.stage("wait for another compile of the same thing"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
