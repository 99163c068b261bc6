"""Watching a reply's text for stop strings, by libnpuc's search."""

from collections.abc import Sequence
from ctypes import byref, c_bool, c_char_p, c_int

from npuc.runtime.binding import native


class Watch:
    """Passes text on until one of some strings comes, holding back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.held, self.has_found = "", False
        encoded = [*map(_encoded, strings)]
        self._strings = (c_char_p * len(encoded))(*encoded)
        self._lengths = (c_int * len(encoded))(*map(len, encoded))

    def push(self, text: str) -> str:
        if not (self._lengths or self.has_found):
            return text
        self.held = text = self.held + text
        if self.has_found:
            return ""
        whole, has_found = _encoded(text), c_bool()
        end = native().npuc_host_before_stop(
            whole, len(whole), self._strings, self._lengths, len(self._strings), byref(has_found)
        )
        text, self.has_found = whole[:end].decode("utf-8", "surrogatepass"), has_found.value
        self.held = self.held[len(text) :]
        return text


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
