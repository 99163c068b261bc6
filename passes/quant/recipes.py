"""What `--quant` names: a built-in recipe, or a TOML file that adjusts one."""

from __future__ import annotations

import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import attrs

from npuc.ir.diagnostics import InputError, NpucError, unknown_name
from npuc.ir.files import read_text
from npuc.passes.quant.precision import DEFAULT, PRECISIONS, Precision, precision_named

AUTO, FAST = "auto", "fast"
_BUDGETED = {AUTO: "w4a16", FAST: "w4a16-pc"}
"""The recipes that choose each precision themselves, and what they start from."""
NAMES = (*PRECISIONS, *_BUDGETED)
_KEYS = ("base", "kv_bits", "modules")
_LARGEST_FILE = 1 << 20


@attrs.frozen
class Recipe:
    """A precision for every projection, then `overrides` of (module pattern, precision) in turn."""

    base: str
    overrides: tuple[tuple[str, str], ...] = ()
    kv_bits: int | None = None

    @property
    def start(self) -> str:
        """The base's precision, before any budget is spent."""
        return _BUDGETED.get(self.base, self.base)

    @property
    def precisions(self) -> list[Precision]:
        names = (self.start, *(name for _, name in self.overrides))
        return [precision_named(name) for name in names]

    @property
    def has_4_bit_weights(self) -> bool:
        return any(each.weight_bits == 4 for each in self.precisions)

    def precision_at(self, path: str) -> Precision:
        """Where a budget decides and no override does, it is the one before any is spent."""
        names = [name for pattern, name in self.overrides if matches(path, pattern)]
        return precision_named(names[-1] if names else self.start)

    def embedding_bytes(self, shape: tuple[int, int]) -> int:
        precision = DEFAULT if self.base == FAST else self.precision_at("model.embed_tokens")
        return precision.for_table(shape[1]).size_in_bytes(shape)


def matches(path: str, pattern: str) -> bool:
    """Whether the pattern matches a module's path, or a run of its dotted parts."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def find_recipe(name: str) -> Recipe:
    if name.lower() in NAMES:
        return Recipe(name.lower())
    if name.lower().endswith(".toml") or Path(name).is_file():
        return _read(Path(name))
    raise unknown_name("recipe", name, NAMES)


def _read(path: Path) -> Recipe:
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path} is larger than a recipe can be, which is 1 MB")
    if not (text := read_text(path)).strip():
        raise InputError(f"the recipe {path} is empty", help='it needs at least base = "w8a16"')
    try:
        return _from_document(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        example = 'a recipe reads: base = "w4a16", then under [modules], "lm_head" = "w8a16"'
        raise InputError(f"{path} is not valid TOML: {error}", help=example) from None
    except NpucError as error:
        raise InputError(*(attrs.evolve(d, place=str(path)) for d in error.diagnostics)) from None


def _from_document(document: dict[str, Any]) -> Recipe:
    settings = {key.replace("-", "_"): value for key, value in document.items()}
    for key in settings.keys() - _KEYS:
        raise unknown_name("recipe setting", key, _KEYS)
    base, kv_bits = str(settings.get("base", "w8a16")).lower(), settings.get("kv_bits")
    if base not in NAMES:
        raise unknown_name("base recipe", base, NAMES)
    if kv_bits is not None and (type(kv_bits) is not int or kv_bits not in (8, 16)):
        raise InputError(f"kv_bits must be the number 8 or 16, not {kv_bits!r}")
    if not isinstance(modules := settings.get("modules", {}), dict):
        raise InputError('modules must be a table: [modules], then "PATTERN" = "PRECISION"')
    return Recipe(base, tuple(_overrides(modules)), kv_bits)


def _overrides(table: dict[str, Any]) -> list[tuple[str, str]]:
    """TOML reads an unquoted `mlp.down_proj` as a table within a table."""
    found = []
    for key, value in table.items():
        if isinstance(value, dict):
            found += [(f"{key}.{rest}", name) for rest, name in _overrides(value)]
        elif key.replace("-", "_") in _KEYS:
            raise InputError(f"{key} is under [modules]", help="move it above that line")
        else:
            found.append((key, precision_named(str(value)).name))
    return found
