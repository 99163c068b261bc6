"""Writing a bundle's folder whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npuc.ir.diagnostics import InputError
from npuc.ir.files import locked
from npuc.targets.bundle.manifest import is_bundle


def check_destination(path: Path) -> None:
    """Refuse a place where writing a bundle would fail, or would destroy something else."""
    if path.exists() and not is_bundle(path) and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} exists and is not a bundle, so it will not be replaced",
            help="name a new folder, an empty one or an earlier bundle",
        )
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {path}: {parent} is not a folder that you may write to")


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
