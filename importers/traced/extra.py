"""When the extra `npuc[torch]` is used. Nothing here imports torch until it is needed."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from pathlib import Path

from npuc.importers.contents import Checkpoint
from npuc.importers.family import families, multimodal_families
from npuc.importers.settings import Settings
from npuc.importers.traced.trust import is_trusted
from npuc.ir import cache
from npuc.ir.diagnostics import InputError

INSTALL = "pip install 'npuc[torch]'"
CODE_FILES = "*.py"
_PACKAGES = ("torch", "transformers")


def versions() -> list[str]:
    """Those of torch and transformers, or none unless both are installed."""
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        return []
    return [*map(importlib.metadata.version, _PACKAGES)]


def require_torch(what: str) -> None:
    if not versions():
        raise InputError(f"{what} needs torch and transformers", help=INSTALL)


def has_own_code(saved: Settings) -> bool:
    return any(key.startswith("AutoModel") for key in saved.section("auto_map").values)


def lacks_code(folder: Path) -> bool:
    """Whether an earlier download left out code that is now to run."""
    if not is_trusted() or next(folder.glob(CODE_FILES), None):
        return False
    return has_own_code(Settings.read_if_present(folder / "config.json"))


def is_traced(saved: Settings) -> bool:
    """Its own code, once trusted, goes before a family of the same name."""
    if is_trusted() and has_own_code(saved):
        require_torch("--trust-remote-code")
        return True
    return saved.text("model_type") not in families() | multimodal_families() and bool(versions())


def compare_with_torch(checkpoint: Checkpoint) -> None:
    """Refuse an import that does not compute what its PyTorch module does, if that is at hand."""

    def compare() -> None:
        from npuc.importers.traced import check

        (check.check_traced if checkpoint.traced else check.check_family)(checkpoint)

    if checkpoint.traced and not checkpoint.files:
        compare()  # the code of a model in memory can change where no trace sees it
    elif versions() and [file.name for file in checkpoint.files[:1]] == ["config.json"]:
        digests = map(cache.digest_of, checkpoint.files)
        cache.unless_passed(compare, *digests, checkpoint.weights, checkpoint.config, *versions())
