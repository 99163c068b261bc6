import ctypes
import json
from pathlib import Path

import pytest

from npuc.runtime.device.build import INCLUDED_FOLDERS, SOURCES
from npuc.targets.cpu.build import Compiler
from npuc.targets.text.tables import text_tables


class Span(ctypes.Structure):
    _fields_ = (("items", ctypes.c_void_p), ("count", ctypes.c_int))

    def text(self):
        return ctypes.string_at(self.items, self.count).decode() if self.count else ""

    def tokens(self):
        return [*(ctypes.c_int32 * self.count).from_address(self.items)] if self.count else []


@pytest.fixture(scope="session")
def native_text(tmp_path_factory):
    """A class that does with a tokenizer's tables what the library would."""
    path = tmp_path_factory.mktemp("text") / "text.so"
    sources = [
        *SOURCES.glob("text/*.c"),
        *SOURCES.glob("system/*.c"),
    ]
    includes = [f"-I{folder}" for folder in INCLUDED_FOLDERS]
    driver = Path(__file__).with_name("driver.c")
    Compiler.of_host().write(
        path, "-shared", "-fPIC", "-Wl,-Bsymbolic", *includes, driver, *sources, "-lm"
    )
    library = ctypes.CDLL(str(path))

    class NativeText:
        def __init__(self, tokenizer):
            self.tables = text_tables(tokenizer, 0, with_format=False)

        def call(self, function, *arguments):
            function.restype = ctypes.c_char_p
            if error := function(self.tables, len(self.tables), *arguments):
                raise ValueError(error.decode())

        def encode(self, text):
            self.call(
                library.encode, text.encode(), len(text.encode()), ctypes.byref(ids := Span())
            )
            return ids.tokens()

        def frame(self, texts, longest):
            arrays = [(ctypes.c_int32 * len(text))(*text) for text in texts]
            spans = (Span * len(texts))(*(Span(ctypes.addressof(a), len(a)) for a in arrays))
            ids, types = Span(), Span()
            self.call(library.frame, spans, len(texts), longest, *map(ctypes.byref, (ids, types)))
            return ids.tokens(), types.tokens()

        def decode(self, tokens):
            array = (ctypes.c_int * len(tokens))(*tokens)
            self.call(library.decode, array, len(tokens), ctypes.byref(text := Span()))
            return text.text()

        def render(self, messages, **variables):
            given = json.dumps({"messages": messages, "add_generation_prompt": True, **variables})
            text, ids = Span(), Span()
            self.call(library.render, given.encode(), ctypes.byref(text), ctypes.byref(ids))
            return text.text(), ids.tokens()

    return NativeText
