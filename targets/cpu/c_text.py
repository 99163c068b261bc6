"""Pieces of C. Names and comments come from users' files, and must stay names and comments."""

import re

import numpy as np

_WIDEST_LINE = 100


def comment(text: str) -> str:
    return f"/* {re.sub(r'[^A-Za-z0-9 _.,:@%=+()-]', '_', text)} */"


def string(text: str) -> str:
    plain = re.compile(rb"[A-Za-z0-9_. -]")
    pieces = (chr(b) if plain.match(bytes([b])) else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(pieces)}"'


def number(value: float) -> str:
    """The shortest literal for this float32."""
    text = str(np.float32(value))
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text, f"{text}f")


def call(function: str, *arguments: object) -> list[str]:
    """The lines of a call statement, for the body of a function."""
    lines = [f"{function}("]
    for index, argument in enumerate(arguments, 1):
        piece = f"{argument}{');' if index == len(arguments) else ', '}"
        if index > 1 and len(lines[-1]) + len(piece) > _WIDEST_LINE - 4:
            lines[-1:] = [lines[-1].rstrip(), " " * (len(function) + 1)]
        lines[-1] += piece
    return lines


class Names:
    """Unique identifiers. Their prefix keeps them from C's keywords, macros and our own names."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._counts: dict[str, int] = {}

    def new(self, hint: str) -> str:
        name = stem = self._prefix + re.sub(r"[^A-Za-z0-9]+", "_", hint)[-80:].strip("_")
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 1
        return name
