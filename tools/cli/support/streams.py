"""Text into and out of a command is UTF-8, whatever the platform or the locale would choose."""

import argparse
import io
import sys
from collections.abc import Callable

from npuc.ir.diagnostics import InputError
from npuc.ir.files import checked_text


def use_utf8() -> None:
    for stream, encoding, errors in (
        (sys.stdin, "utf-8-sig", "strict"),
        (sys.stdout, "utf-8", "surrogateescape"),  # a path goes out as the bytes that it came as
        (sys.stderr, "utf-8", "backslashreplace"),
    ):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors=errors)


def read_input(read: Callable[[], str]) -> str:
    """What `read` takes from standard input."""
    try:
        return checked_text(read(), "standard input")
    except UnicodeDecodeError as error:
        message = (
            f"standard input is not UTF-8 text: it has the byte {error.object[error.start]:#x}"
        )
        raise InputError(message, help="convert it to UTF-8") from None


def text_argument(word: str) -> str:
    """A flag's text, which may have come from a file, as in `--prompt "$(cat FILE)"`."""
    try:
        return word.encode().decode("utf-8-sig")
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not UTF-8 text") from None
