"""Facts about characters, as `tokenizers` has them.

Python's own Unicode version is seldom the library's, so each fact is found by having the library
normalize a text, and reading the result back through a vocabulary of bytes.
"""

import functools
import itertools
import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.targets.text.words import Words

_END = 0x110000
_MOST_PARTS = 4
_LOWEST_MARK, _HIGHEST_MARK = "\u0334", "\u0345"
_spare = itertools.count(256)
BYTE_SYMBOLS = "".join(
    chr(b if b > 32 and chr(b).isprintable() else next(_spare)) for b in range(256)
)
"""The character that stands for each byte in a byte-level vocabulary."""


@functools.cache
def _asked() -> Array:
    """The characters to ask about. Each stands for those up to the next: the planes that are
    empty or private are alike throughout."""
    ranges = ((0, 0xD800), (0xE000, 0x34000), (0xE0000, 0xE0201))
    private = [0xF0000, 0xFFFFE, 0x100000, 0x10FFFE]
    return np.concatenate([*(np.arange(*ends) for ends in ranges), private]).astype("<u4")


@functools.cache
def characters() -> str:
    return _asked().tobytes().decode("utf-32-le")


def normalized(text: str, *splitters: dict[str, Any], **normalizer: Any) -> str:
    """What a normalizer leaves of the text, and then any pre-tokenizers."""
    as_bytes = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    ids = {symbol: byte for byte, symbol in enumerate(BYTE_SYMBOLS)}
    definition: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": normalizer or None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splitters, {"type": "ByteLevel", **as_bytes}],
        },
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    }
    return bytes(Tokenizer(json.dumps(definition)).encode(text)).decode()


@functools.cache
def members(atom: str) -> tuple[int, ...]:
    """Where the characters that a one-character pattern matches alternately begin and end."""
    return _all_but(normalized(characters(), type="Replace", pattern={"Regex": atom}, content=""))


@functools.cache
def punctuation() -> tuple[int, ...]:
    return _all_but(normalized(characters(), {"type": "Punctuation", "behavior": "Removed"}))


def edges(members: Collection[str]) -> tuple[int, ...]:
    return _all_but("".join(each for each in characters() if each not in members))


def _all_but(others: str) -> tuple[int, ...]:
    matches = np.ones(_END, bool)
    matches[np.frombuffer(others.encode("utf-32-le"), "<u4")] = False
    return tuple(_asked()[np.diff(matches[_asked()], prepend=False)].tolist())


def each_normalized(texts: Sequence[str], **normalizer: Any) -> list[str]:
    return normalized("\0".join(texts), **normalizer).split("\0")


def each_character(**normalizer: Any) -> dict[str, str]:
    """What a normalizer makes of each. It may remove NUL, so another mark parts them."""
    between = "[~]"
    results = normalized(between.join(characters()), **normalizer).split(between)
    return dict(zip(characters(), results, strict=True))


def nfc_tables(words: Words) -> dict[str, list[int]]:
    return {name: words.add_rows(rows) for name, rows in _nfc_rows().items()}


def _each(form: str, texts: Sequence[str]) -> list[str]:
    return each_normalized(texts, type=form)


@functools.cache
def _nfc_rows() -> dict[str, list[list[int]]]:
    every = characters()[1:]
    spelt = dict(zip(every, _each("NFD", every), strict=True))
    parts = {whole: each for whole, each in spelt.items() if whole != each}
    again = zip(parts, _each("NFC", [*parts]), strict=True)
    composed = [whole for whole, result in again if whole == result]
    heads = _each("NFC", [parts[whole][:-1] for whole in composed])
    return {
        "decompositions": [[*map(ord, w + p.ljust(_MOST_PARTS, "\0"))] for w, p in parts.items()],
        "pairs": [[*map(ord, h + parts[w][-1] + w)] for h, w in zip(heads, composed, strict=True)],
        "ranks": _ranks([whole for whole in every if whole not in parts]),
    }


def _ranks(characters: Sequence[str]) -> list[list[int]]:
    """Normalizing sorts the marks on a letter, and leaves those of one rank as they came."""
    framed = [_HIGHEST_MARK + character + _LOWEST_MARK for character in characters]
    marks = [a[1] for a, b in zip(framed, _each("NFD", framed), strict=True) if a != b]
    ordered = normalized("".join(marks), type="NFD")
    swapped = [later + earlier for earlier, later in itertools.pairwise(ordered)]
    rises = (a != b for a, b in zip(swapped, _each("NFD", swapped), strict=True))
    ranks = itertools.accumulate(rises, initial=1)
    return [[ord(mark), rank] for mark, rank in zip(ordered, ranks, strict=True)]
