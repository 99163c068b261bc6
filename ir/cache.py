"""The user's cache, which holds each result under a hash of what made it.

Nothing in it is trusted. A file counts only with its seal, which is its size and checksum.
"""

import functools
import hashlib
import importlib.util
from collections.abc import Callable
from pathlib import Path

import npuc
from npuc.ir import eviction, remarks
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.files import FileCheck, cache_root, replacing

_SOURCES = (".py", ".c", ".h", ".inc", ".txt", ".toml", ".json")
_LAYERS = ("ir", "dialects", "importers", "targets", "passes", "tools")
_QUICKER_TO_HASH = 1 << 20


class DamageWarning(Diagnostic):
    """It is about the cache and not the model, so it is never kept with a result."""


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


def has(path: Path) -> bool:
    """Whether the file is there as it was sealed. Ask before making it, too: this holds it."""
    eviction.hold(path)
    try:
        is_sound = _seal_of(path).read_bytes() == _seal_text(path)
    except FileNotFoundError:
        return False
    if not is_sound:
        warn_of_damage(path)
        _seal_of(path).unlink(missing_ok=True)
    return is_sound


def seal(path: Path) -> None:
    with replacing(_seal_of(path)) as partial:
        partial.write_bytes(_seal_text(path))


def read(path: Path) -> str | None:
    return path.read_text(encoding="utf-8") if has(path) else None


def write(path: Path, text: str) -> None:
    eviction.hold(path)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
    seal(path)


def unless_passed(check: Callable[[], None], *inputs: object) -> None:
    """Run a check that raises if it fails, unless it has passed on these inputs."""
    note = folder("digests") / f"{key_of(*inputs)}.passed"
    eviction.hold(note)
    if not note.exists():
        check()
        note.touch()


def warn_of_damage(path: Path) -> None:
    remarks.report(DamageWarning(f"the cached {path} is damaged, so it is made again", "warning"))


def digest_of(path: Path) -> str:
    """A file's SHA-256. A large one's is remembered until the file changes."""
    try:
        status = path.stat()
        if status.st_size <= _QUICKER_TO_HASH:
            return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    stamp = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = folder("digests") / hashlib.sha256(repr(stamp).encode()).hexdigest()[:24]
    if (digest := read(note)) is None:
        with path.open("rb") as file:
            write(note, digest := hashlib.file_digest(file, "sha256").hexdigest())
    return digest


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")


def _seal_text(path: Path) -> bytes:
    check = FileCheck.of(path)
    return f"{check.size} {check.crc32:08x}".encode()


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
