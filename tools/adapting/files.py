"""From the adapters that users name to the files that libnpuc reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.adapters import SUFFIX, is_adapter_file, is_for
from npuc.targets.bundle.manifest import Bundle


def file_for(bundle: Bundle, adapter: str | Path) -> Path:
    """A file as it is, which libnpuc will check. A PEFT folder or a hub name is adapted first."""
    if is_adapter_file(path := Path(adapter).expanduser()):
        return path.absolute()
    from npuc.tools.adapting.adapt import adapted_in_cache  # a run does without the compiler

    return adapted_in_cache(bundle, adapter)


def files_for(bundles: Sequence[Bundle], adapter: str | Path) -> list[tuple[Bundle, Path]]:
    """Those of the bundles that it is for, each with its file. A folder is for all with room."""
    if is_adapter_file(path := Path(adapter).expanduser()):
        if not (own := [bundle for bundle in bundles if is_for(path, bundle)]):
            raise InputError(f"{adapter} is for another bundle", help="run `npuc adapt` again")
    else:
        own = [bundle for bundle in bundles if bundle.manifest.held] or [*bundles[:1]]
    return [(bundle, file_for(bundle, adapter)) for bundle in own]


def named(words: Iterable[str]) -> list[tuple[str, str]]:
    """From `[NAME=]PATH`. By default an adapter is called as its folder or its file is."""
    found = []
    for word in words:
        name, _, source = word.partition("=")
        if not (name and source) or Path(word).expanduser().exists():
            name, source = Path(word).expanduser().resolve().name.removesuffix(SUFFIX), word
        found.append((name, source))
    return found
