"""The file from which the native library reads and writes text. `tables.h` gives its layout."""

import json
import zlib
from typing import Any

from npuc.importers.tokenizers.formats import format_of
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.targets.text.template import template_tree
from npuc.targets.text.tokenizer import tokenizer_tables
from npuc.targets.text.words import Words

TEXT_TABLES = "text.tables"
_VERSION = 1


def text_tables(
    tokenizer: Tokenizer, made_from: int, *, with_text: bool = True, with_format: bool = True
) -> bytes:
    """Raises `NotReproducibleError`. The stop tokens are there even without text.

    `made_from` is the checksum that the bundle's manifest has for its tokenizer.
    """
    words = Words()
    header: dict[str, Any] = {
        "version": _VERSION,
        "made_from": made_from,
        "stop_tokens": words.add(sorted(tokenizer.stop_tokens)),
    }
    if with_text:
        header["tokenizer"] = tokenizer_tables(tokenizer, words)
    if with_text and tokenizer.chat_template is not None:
        header["template"] = template_tree(tokenizer.chat_template)
        header["variables"] = {**tokenizer.special_tokens, "tools": None, "documents": None}
        if with_format:
            header["format"] = format_of(tokenizer)
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)
    contents = len(text).to_bytes(4, "little") + text + words.data
    return contents + zlib.crc32(contents).to_bytes(4, "little")
