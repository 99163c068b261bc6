"""Options that are both a field of a Python class and a flag of `npuc compile`."""

from collections.abc import Collection
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, get_args, get_origin

import attrs

from npuc.ir.diagnostics import InputError, unknown_name

_ALSO_TAKES: dict[type, Any] = {
    bool: Integral,
    int: Integral,
    float: Real,
    Path: (str, PathLike),
    str: (str, PathLike, Integral),  # a recipe's file, or a size in bytes
}


def flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def flag(
    default: Any,
    help: str,
    *,
    choices: Collection[Any] | None = None,
    metavar: str | None = None,
    least: int | None = None,
    most: int | None = None,
) -> Any:
    """A field whose annotation gives the flag's type: int, float, str, Path, bool or a tuple.

    A tuple makes a flag that can be repeated, and a bool that is true by default makes `--no-NAME`.
    """

    def check(options: object, field: "attrs.Attribute[Any]", value: Any) -> None:
        if value is None:
            return
        wanted = flags_of(type(options))[field.name].type
        if not _fits(value, wanted):
            named = wanted.__name__ if isinstance(wanted, type) else wanted
            raise InputError(f"the option {field.name} must be {named}, not {value!r}")
        if choices is not None and value not in choices:
            raise unknown_name(flag_name(field.name), str(value), map(str, choices))
        if least is not None and value < least:
            raise InputError(f"{flag_name(field.name)} must be at least {least}, not {value}")
        if most is not None and value > most:
            raise InputError(f"{flag_name(field.name)} must be at most {most}, not {value}")

    metadata = {"help": help, "choices": choices, "metavar": metavar}
    return attrs.field(default=default, validator=check, metadata=metadata)


def _fits(value: object, wanted: Any) -> bool:
    """Whether a caller in Python gave what the command line would have made."""
    if get_origin(wanted) is tuple:
        if isinstance(value, str) or not isinstance(value, Collection):
            return False
        return all(_fits(item, get_args(wanted)[0]) for item in value)
    if options := get_args(wanted):
        return any(_fits(value, option) for option in options)
    return isinstance(value, _ALSO_TAKES.get(wanted, wanted))


def flags_of(kind: type) -> dict[str, "attrs.Attribute[Any]"]:
    """The fields of an options class that are flags."""
    fields = attrs.fields_dict(attrs.resolve_types(kind))
    return {name: field for name, field in fields.items() if "help" in field.metadata}
