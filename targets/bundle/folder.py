"""Writing a bundle's folder whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npuc.ir.diagnostics import InputError
from npuc.ir.files import locked
from npuc.targets.bundle.manifest import GRAPHS, IR_FILE, MANIFEST, WEIGHTS, Bundle, has_manifest

_ADDED_BY_DEPLOY = ("deploy.sh", "runner")


def check_destination(path: Path) -> None:
    """Refuse a place where writing a bundle would fail, or would destroy something else."""
    if path.exists() and (strangers := _not_ours(path)):
        cause = (
            f"holds {strangers[0]}, which npuc did not write"
            if has_manifest(path)
            else "exists and is not a bundle"
        )
        raise InputError(
            f"{path} {cause}, so it will not be replaced",
            help="move that away, or name a new or an empty folder",
        )
    if path.is_mount() or Path.cwd().is_relative_to(path.resolve()):
        raise InputError(
            f"{path} is the current folder or a mount point, so a bundle cannot take its place",
            help=f"name a folder inside it, such as -o {path / 'bundle'}",
        )
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {path}: {parent} is not a folder that you may write to")


def _not_ours(path: Path) -> list[str]:
    """What replacing `path` would destroy, other than an earlier bundle and macOS's notes."""
    if not path.is_dir():
        return [path.name]
    names = sorted(entry.name for entry in path.iterdir() if entry.name != ".DS_Store")
    if not has_manifest(path):
        return names
    try:
        ours = {name.partition("/")[0] for name in Bundle.open(path).manifest.files}
    except InputError:
        ours = {name for name in names if name.endswith((".bin", ".json"))} | {
            "cpu",
            GRAPHS,
            IR_FILE,
        }
    return [name for name in names if name not in (*ours, MANIFEST, WEIGHTS, *_ADDED_BY_DEPLOY)]


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `path` only if the block succeeds."""
    target = path.resolve()
    partial, earlier = (target.with_name(f".{target.name}.{end}") for end in ("partial", "earlier"))
    with locked(hashlib.sha256(bytes(target)).hexdigest()[:24]):
        try:
            if earlier.exists() and not target.exists():
                earlier.rename(target)  # a kill came between the two renames below
            check_destination(path)
            for leftover in (partial, earlier):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
            if target.exists():
                target.rename(earlier)
            partial.rename(target)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror or error}") from None
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)
            for leftover in (partial, earlier):
                shutil.rmtree(leftover, ignore_errors=True)
