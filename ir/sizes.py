"""Sizes in bytes, as people write and read them."""

import re

from npuc.ir.diagnostics import InputError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str, what: str) -> int:
    """`500MB`, `1.5 GiB`, `2g` or a count of bytes."""
    if not (match := _SIZE.fullmatch(text.strip())) or float(match[1]) == 0:
        raise InputError(f"{what} is not a size: '{text}'", help="write it like 500MB or 1.5GiB")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def size_text(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.{0 if size >= 100 * scale else 1}f} {unit}"
    return f"{size:.0f} bytes"
