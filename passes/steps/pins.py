"""A user's demands that some ops run on one target: `rms_norm=cpu`, `layers.3.mlp=cpu`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import attrs
from xdsl.ir import Operation

from npuc.dialects import llm
from npuc.ir.diagnostics import InputError, nearest, unknown_name
from npuc.ir.locations import module_path
from npuc.targets.parts import NAMES


def kind_of(op: Operation) -> str:
    """The op's name without its dialect. Attention has one kind, with a cache or without."""
    return "attention" if isinstance(op, llm.AttendingOp) else op.name.partition(".")[2]


@attrs.frozen
class Pin:
    """`what` is a kind of op, or a pattern for a module's path or any dotted part of it."""

    what: str
    target: str

    def __str__(self) -> str:
        return f"{self.what}={self.target}"

    def matches(self, op: Operation) -> bool:
        kind, path = kind_of(op), module_path(op)
        if self.what in (kind, op.name, f"{op.dialect_name()}.{kind}"):
            return True
        return fnmatchcase(f".{path or ''}.", f"*.{self.what}.*")

    def check_matches_any(self, ops: Sequence[Operation]) -> None:
        if not any(map(self.matches, ops)):
            kinds, paths = sorted({*map(kind_of, ops)}), {*filter(None, map(module_path, ops))}
            match = nearest(self.what, [*kinds, *paths, *(path.split(".")[-1] for path in paths)])
            raise InputError(
                f"the pin '{self}' matches no kind of op and no module",
                help=f"did you mean '{match}'?" if match else f"the kinds are {', '.join(kinds)}",
            )


def parse_pin(text: str) -> Pin:
    what, _, target = (part.strip() for part in text.rpartition("="))
    if not what:
        raise InputError(f"'{text}' is not a pin", help="write WHAT=TARGET, such as rms_norm=cpu")
    if target.lower() not in NAMES:
        raise unknown_name("target", target, NAMES)
    return Pin(what, target.lower())
