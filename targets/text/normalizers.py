"""A tokenizer's normalizers, as the stages that `tokenizer.c` runs."""

import base64
import functools
import json
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from npuc.targets.text import unicode
from npuc.targets.text.patterns import compile_pattern
from npuc.targets.text.words import NotReproducibleError, Words

Entry: TypeAlias = dict[str, Any]
_ITSELF = 0x110000
_ACUTE, _CIRCUMFLEX = "\u0301", "\u0302"


def normalizing_stages(step: Entry, words: Words) -> Iterator[Entry]:
    match step:
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" as form}:
            if "K" in form:
                yield _mapping(words, type="NFKD")
            yield {"kind": "nfc" if form.endswith("C") else "nfd", **unicode.nfc_tables(words)}
        case {"type": "Lowercase" | "StripAccents" | "Nmt"}:
            yield _mapping(words, **step)
        case {"type": "BertNormalizer"}:
            # Marks are sorted before the accents among them go, so those two need a stage each.
            strips = step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]
            if strips:
                yield _mapping(words, **step | {"strip_accents": False, "lowercase": False})
                yield from normalizing_stages({"type": "NFD"}, words)
                step = step | {"clean_text": False, "handle_chinese_chars": False}
            yield _mapping(words, **step)
        case {"type": "Precompiled", "precompiled_charsmap": charsmap}:
            if charsmap:
                yield _rules(base64.b64decode(charsmap), words)
        case {"type": "Strip", "strip_left": at_start, "strip_right": at_end}:
            yield {"kind": "trim", "at_start": at_start, "at_end": at_end}
        case {"type": "Prepend", "prepend": text}:
            yield prepending(text, "always", words)
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old:
            yield replacing(old, new, words)
        case {"type": "Replace", "pattern": {"Regex": regex}, "content": new}:
            yield {"kind": "substitute", "text": words.add_text(new)} | compile_pattern(
                regex, words
            )
        case _:
            raise NotReproducibleError(f"the normalizer {step['type']}")


def prepending(text: str, when: str, words: Words) -> Entry:
    return {"kind": "prepend", "text": words.add_text(text), "when": when}


def replacing(old: str, new: str, words: Words) -> Entry:
    return {"kind": "replace", "old": words.add_text(old), "text": words.add_text(new)}


def _mapping(words: Words, **normalizer: Any) -> Entry:
    ranges, texts = _ranges(json.dumps(normalizer, sort_keys=True))
    return {"kind": "map", "ranges": words.add(ranges), "texts": words.add(texts)}


@functools.cache
def _ranges(normalizer: str) -> tuple[list[tuple[int, int, int]], list[int]]:
    """For a normalizer that takes each character alone, the runs of those that it treats alike."""
    ranges, texts, last = list[tuple[int, int, int]](), list[int](), None
    for character, result in unicode.each_character(**json.loads(normalizer)).items():
        if (parts := result.split(character)) != last:
            made = [_ITSELF if each == character else ord(each) for each in result]
            ranges.append((ord(character), len(texts), len(made)))
            texts += made
            last = parts
    return ranges, texts


def _rules(charsmap: bytes, words: Words) -> Entry:
    """SentencePiece's layout: a trie's size, the trie, and the texts that it points to."""
    end = 4 + int.from_bytes(charsmap[:4], "little")
    trie, texts = words.add_bytes(charsmap[4:end]), words.add_bytes(charsmap[end:] + bytes(8))
    sets = {name: words.add(edges) for name, edges in _grapheme_sets().items()}
    return {"kind": "rules", "trie": trie, "texts": texts, **sets}


@functools.cache
def _grapheme_sets() -> dict[str, tuple[int, ...]]:
    """A rule replaces the whole of a short grapheme that begins with it, which shows its ends.

    Joiners join the character before them, leaders the one after, and loners neither.
    """
    every = unicode.characters()[1:]

    def lost(key: str, before: str, after: str, watched: str | None = None) -> set[str]:
        texts = [before + character + after for character in every]
        results = unicode.each_normalized(texts, **_deleting(key))
        return {c for c, left in zip(every, results, strict=True) if (watched or c) not in left}

    joiners = lost("a", "a", "") - {"a"}
    loners = lost(_ACUTE, "", _ACUTE + _CIRCUMFLEX, _CIRCUMFLEX) - {_ACUTE} | {"\0"}
    leaders = {*every} - lost("a", "", "a" + _ACUTE, _ACUTE) - {_ACUTE}
    found = {"joiners": joiners, "loners": loners, "leaders": leaders}
    return {name: unicode.edges(members) for name, members in found.items()}


def _deleting(key: str) -> Entry:
    """A normalizer with one rule. Each level of its trie has a block of 256 nodes."""
    spelt = key.encode()
    trie = np.zeros(256 * (len(spelt) + 2), "<u4")
    for level, byte in enumerate([0, *spelt]):
        place, is_last = 256 * level + byte, level == len(spelt)
        trie[place] = (place ^ 256 * (level + 1)) << 10 | is_last << 8 | byte
    trie[-256] = 1 << 31
    charsmap = trie.nbytes.to_bytes(4, "little") + trie.tobytes() + b"\0"
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
