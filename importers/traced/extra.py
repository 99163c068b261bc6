"""When the extra `npuc[torch]` is used. Nothing here imports torch until it is needed."""

from __future__ import annotations

import importlib.metadata
import operator
import re
from pathlib import Path

from npuc.importers.contents import Checkpoint
from npuc.importers.family import families, multimodal_families
from npuc.importers.settings import Settings
from npuc.importers.traced.trust import is_trusted
from npuc.ir import cache, remarks
from npuc.ir.diagnostics import InputError

INSTALL = "pip install 'npuc[torch]'"
CODE_FILES = "*.py"
_OLDEST = {"torch": (2, 13), "transformers": (5, 27)}


def versions() -> list[str]:
    """Those of torch and transformers, or none unless both are as new as the extra asks."""
    try:
        found = [*map(importlib.metadata.version, _OLDEST)]
    except importlib.metadata.PackageNotFoundError:
        return []
    numbers = (tuple(map(int, re.findall(r"\d+", each)[:2])) for each in found)
    return found if all(map(operator.ge, numbers, _OLDEST.values())) else []


def require_torch(what: str) -> None:
    if not versions():
        wanted = " and ".join(f"{name} {major}.{minor}" for name, (major, minor) in _OLDEST.items())
        raise InputError(f"{what} needs {wanted}, or later ones", help=INSTALL)
    try:
        importlib.import_module("npuc.importers.traced.loading")
    except (ImportError, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch or transformers cannot be imported: {cause}", help=INSTALL
        ) from None


def has_own_code(saved: Settings) -> bool:
    return any(key.startswith("AutoModel") for key in saved.section("auto_map").values)


def lacks_code(folder: Path) -> bool:
    """Whether an earlier download left out code that is now to run."""
    if not is_trusted() or next(folder.glob(CODE_FILES), None):
        return False
    return has_own_code(Settings.read_if_present(folder / "config.json"))


def is_traced(saved: Settings) -> bool:
    """Its own code, once trusted, goes before a family of the same name."""
    is_unknown = saved.text("model_type") not in families() | multimodal_families()
    if not ((is_trusted() and has_own_code(saved)) or (is_unknown and versions())):
        return False
    require_torch("--trust-remote-code")
    return True


def compare_with_torch(checkpoint: Checkpoint) -> None:
    """Refuse an import that does not compute what its PyTorch module does, if that is at hand."""

    def compare() -> None:
        require_torch("the comparison")
        from npuc.importers.traced import check

        (check.check_traced if checkpoint.traced else check.check_family)(checkpoint)

    if checkpoint.traced and not checkpoint.files:
        compare()  # the code of a model in memory can change where no trace sees it
    elif versions() and [file.name for file in checkpoint.files[:1]] == ["config.json"]:
        digests = map(cache.digest_of, checkpoint.files)
        try:
            cache.unless_passed(
                compare, *digests, checkpoint.weights, checkpoint.config, *versions()
            )
        except InputError as error:  # a difference is a RefusalError
            if checkpoint.traced:
                raise
            remarks.warn(f"the import is not compared with PyTorch: {error.diagnostics[0].message}")
