"""Keys for the user's cache, which holds each stage's result under a hash of what made it."""

import functools
import hashlib
import importlib.util
from pathlib import Path

import npuc
from npuc.ir.diagnostics import InputError
from npuc.ir.files import cache_root, replacing

_SOURCES = (".py", ".c", ".h", ".inc", ".txt", ".toml", ".json")
_LAYERS = ("ir", "dialects", "importers", "targets", "passes", "tools")


def key_of(*parts: object) -> str:
    """A key that changes with any of the parts, and with npuc's own code."""
    digest = hashlib.sha256(_code_digest())
    for part in parts:
        digest.update(
            hashlib.sha256(part if isinstance(part, bytes) else str(part).encode()).digest()
        )
    return digest.hexdigest()[:24]


def folder(name: str) -> Path:
    path = cache_root() / name
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot make the cache folder {path}: {error.strerror}"
        raise InputError(message, help="set NPUC_CACHE to a folder that you can write to") from None
    return path


def digest_of(path: Path) -> str:
    """A file's SHA-256. It is remembered until the file changes, since weights are large."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    stamp = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = folder("digests") / hashlib.sha256(repr(stamp).encode()).hexdigest()[:24]
    if not note.is_file():
        with path.open("rb") as file, replacing(note) as partial:
            partial.write_text(hashlib.file_digest(file, "sha256").hexdigest())
    return note.read_text()


@functools.cache
def _code_digest() -> bytes:
    # The version alone would keep stale results for those who install from git.
    digest = hashlib.sha256(npuc.__version__.encode())
    for layer in _LAYERS:
        spec = importlib.util.find_spec(f"npuc.{layer}")
        assert spec is not None and spec.origin is not None  # noqa: PT018
        for path in sorted(Path(spec.origin).parent.rglob("*")):
            if path.suffix in _SOURCES:
                digest.update(path.read_bytes())
    return digest.digest()
