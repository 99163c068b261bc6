"""Writing a bundle's folder whole or not at all, and removing only what npuc wrote.

A file is npuc's if the manifest or `RECEIPT` lists it, and it still has that size and checksum.
"""

import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.files import FileCheck, file_lock, is_locked, replacing
from npuc.targets.bundle.manifest import MANIFEST, VERSIONS, has_manifest

RECEIPT = ".npuc-added.json"
"""Lists what later commands added, such as `deploy.sh`. A run needs none of it."""
_RECEIPT_VERSION = 1
_MOVE_IT = "move that away, or name a new or an empty folder"


def check_destination(path: Path) -> None:
    """Refuse a place where writing a bundle would fail, or would destroy something else."""
    if path.exists() and (cause := _why_not_replaceable(path)):
        raise InputError(f"{path} {cause}, so it will not be replaced", help=_MOVE_IT)
    if path.is_mount() or Path.cwd().is_relative_to(path.resolve()):
        raise InputError(
            f"{path} is the current folder or a mount point, so a bundle cannot take its place",
            help=f"name a folder inside it, such as -o {path / 'bundle'}",
        )
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {path}: {parent} is not a folder that you may write to")


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `path` only if the block succeeds.

    Each writer has a folder of its own, so of two at once, the later to finish replaces the other.
    """
    target = path.resolve()
    work = _Workplace(target, target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial"))
    try:
        for abandoned in _Workplace.abandoned(target):
            abandoned.clear()
        check_destination(path)
        try:
            with file_lock(work.lock):
                try:
                    work.new.mkdir()
                    yield work.new
                    check_destination(path)
                    work.publish()
                finally:
                    work.empty()
        finally:
            work.remove()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def add_files(bundle: Path, files: Mapping[str, bytes | Path]) -> None:
    """Put these contents, or copies of these files, in place of those added before."""
    earlier = _listed_in(bundle / RECEIPT) or {}
    for name, contents in files.items():
        path = bundle / name
        is_same = path.is_file() and _holds(path, contents)
        if os.path.lexists(path) and not is_same and not _is_as_listed(path, earlier.get(name)):
            raise InputError(
                f"{path} is not as npuc wrote it, so it will not be replaced", help="move it away"
            )
    for name in _files_in(bundle) & earlier.keys() - files.keys():
        if _is_as_listed(bundle / name, earlier[name]):
            (bundle / name).unlink()
    for name, contents in files.items():
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(bundle / name) as partial:
            if isinstance(contents, Path):
                shutil.copyfile(contents, partial)
            else:
                partial.write_bytes(contents)
    checks = {name: attrs.asdict(FileCheck.of(bundle / name)) for name in files}
    with replacing(bundle / RECEIPT) as partial:
        partial.write_text(json.dumps({"format_version": _RECEIPT_VERSION, "files": checks}))


def _holds(path: Path, contents: bytes | Path) -> bool:
    if isinstance(contents, Path):
        return FileCheck.of(path) == FileCheck.of(contents)
    return path.read_bytes() == contents


@attrs.frozen
class _Workplace:
    """A hidden folder beside `target`, with the new bundle, and for a moment the earlier one."""

    target: Path
    path: Path

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def new(self) -> Path:
        return self.path / "new"

    @staticmethod
    def abandoned(target: Path) -> list["_Workplace"]:
        """Those of writers that were killed. One with only a lock may be just starting."""
        pattern = re.compile(rf"\.{re.escape(target.name)}\.[0-9a-f]{{8}}\.partial")
        paths = target.parent.iterdir() if target.parent.is_dir() else ()
        found = (_Workplace(target, path) for path in paths if pattern.fullmatch(path.name))
        return [w for w in found if (w.new.is_dir() or w._earlier()) and not is_locked(w.lock)]

    def publish(self) -> None:
        for attempt in itertools.count():
            with suppress(FileNotFoundError):
                self.target.rename(self.path / f"earlier-{attempt}")
            try:
                self.new.rename(self.target)
                return
            except OSError:
                if not self.target.exists():  # or else another writer came in between
                    raise

    def clear(self) -> None:
        with suppress(FileNotFoundError):  # another writer is clearing it too
            self.empty()
        self.remove()

    def empty(self) -> None:
        shutil.rmtree(self.new, ignore_errors=True)
        for earlier in self._earlier():
            if self.target.exists():
                _discard(earlier, self.target)
            else:
                earlier.rename(self.target)  # the writer stopped between its two renames

    def remove(self) -> None:
        with suppress(OSError):
            self.lock.unlink(missing_ok=True)
            self.path.rmdir()

    def _earlier(self) -> list[Path]:
        return sorted(self.path.glob("earlier-*"))


def _why_not_replaceable(path: Path) -> str | None:
    if path.is_dir() and not _files_in(path):
        return None
    if not has_manifest(path):
        return "exists and is not a bundle"
    if (listed := _listed(path)) is None:
        return f"has a {MANIFEST} that this npuc cannot read, and may hold files of yours"
    strangers = _files_in(path) - {*listed, MANIFEST, RECEIPT}
    return f"holds {min(strangers)}, which npuc did not write" if strangers else None


def _discard(folder: Path, target: Path) -> None:
    """Remove a bundle that has been replaced, but for files that were edited or just added."""
    listed = _listed(folder) or {}
    names = _files_in(folder) - ({MANIFEST, RECEIPT} if listed else set())
    changed = {name for name in names if not _is_as_listed(folder / name, listed.get(name))}
    if changed:
        places = (target.with_name(f"{target.name}.kept-{n}") for n in itertools.count(1))
        kept = next(place for place in places if not os.path.lexists(place))
        for name in changed:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(kept / name)
        others = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        remarks.warn(f"{target} had changes, to {min(changed)}{others}, which are kept in {kept}")
    shutil.rmtree(folder)


def _files_in(folder: Path) -> set[str]:
    """Links count as files and are not followed. The notes that macOS leaves don't count."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in paths if path.name != ".DS_Store"}


def _listed(bundle: Path) -> dict[str, FileCheck] | None:
    own = _listed_in(bundle / MANIFEST)
    return None if own is None else own | (_listed_in(bundle / RECEIPT) or {})


def _listed_in(path: Path) -> dict[str, FileCheck] | None:
    """The rest of a manifest may be damaged: each entry is borne out by its file, or not."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        document = json.loads(path.read_bytes())
        if document["format_version"] in VERSIONS:
            return {name: FileCheck(**check) for name, check in document["files"].items()}
    return None


def _is_as_listed(path: Path, check: FileCheck | None) -> bool:
    return bool(check) and path.is_file() and not path.is_symlink() and FileCheck.of(path) == check
