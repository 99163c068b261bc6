"""From the adapters that users name to the files that libnpuc reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.adapters import carried_as, is_adapter_file, is_for, require_room
from npuc.targets.bundle.manifest import Bundle


def file_for(bundle: Bundle, adapter: str | Path) -> Path:
    """A file as it is, which libnpuc will check. A PEFT folder or a hub name is adapted first."""
    require_room(bundle)
    if not str(adapter).strip():
        raise InputError("the adapter's path is empty")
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


def carried_by(
    bundles: Sequence[Bundle], adapters: Iterable[tuple[str, str]]
) -> dict[Path, dict[str, Path]]:
    """By each bundle's folder, the files of these named adapters by their places in it."""
    found: dict[Path, dict[str, Path]] = {bundle.path: {} for bundle in bundles}
    for name, adapter in adapters:
        place = carried_as(name)
        for bundle, file in files_for(bundles, adapter):
            if found[bundle.path].setdefault(place, file) != file:
                message = f"two adapters would both be called '{name}'"
                raise InputError(message, help=f"give one a name of its own, as NAME={adapter}")
    return found
