"""Use `npuc.ir.options`."""

from collections.abc import Collection
from typing import Any

from npuc.ir.diagnostics import unknown_name
from npuc.ir.options import declared as flags_of
from npuc.ir.options import option

__all__ = ["flag", "flags_of"]


def flag(default: Any, help: str, *, choices: Collection[Any] = (), **more: Any) -> Any:
    def chosen(value: Any) -> Any:
        if choices and value is not None and value not in choices:
            raise unknown_name("choice", str(value), map(str, choices))
        return value

    return option(default, help, converter=chosen, **more)
