"""A `tokenizer.json` as the stages and the vocabulary that `tokenizer.c` runs."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.tokenizers.vocabulary import SPLITTINGS
from npuc.targets.text.patterns import compile_pattern, literal_pattern
from npuc.targets.text.unicode import BYTE_SYMBOLS, nfc_tables
from npuc.targets.text.words import NotReproducibleError, Words

_Entry: TypeAlias = dict[str, Any]
_PUNCTUATION = r"[\p{P}!-/:-@\[-`{-~]"
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_BYTES = {symbol: byte for byte, symbol in enumerate(BYTE_SYMBOLS)}


def tokenizer_tables(tokenizer: Tokenizer, words: Words) -> _Entry:
    definition = json.loads(tokenizer.definition)
    normalizers = _steps(definition.get("normalizer"), "normalizers")
    splitters = _steps(definition.get("pre_tokenizer"), "pretokenizers")
    kinds = [step["type"] for step in splitters]
    if "ByteLevel" in kinds[:-1]:
        raise NotReproducibleError(f"the pre-tokenizer {kinds[-1]} after ByteLevel")
    added = [_as_loaded(token, tokenizer) for token in definition.get("added_tokens") or []]
    spelling = _Spelling(_steps(definition.get("decoder"), "decoders"))
    stages = [
        *_added_stage([token for token in added if not token["normalized"]], [], words),
        *(_normalizing_stage(step, words) for step in normalizers),
        *_added_stage([token for token in added if token["normalized"]], normalizers, words),
        *(stage for step in splitters for stage in _splitting_stages(step, words)),
    ]
    bare, surrounded = (tokenizer.encode("a", add_special_tokens=each) for each in (False, True))
    start = next(at for at in itertools.count() if surrounded[at : at + len(bare)] == bare)
    return {
        "stages": stages,
        "vocabulary": _vocabulary(
            definition["model"], added, "ByteLevel" in kinds, spelling, words
        ),
        "before": words.add(surrounded[:start]),
        "after": words.add(surrounded[start + len(bare) :]),
        "drops_first_space": spelling.drops_first_space,
    }


def _steps(step: _Entry | None, key: str) -> list[_Entry]:
    if step and step["type"] == "Sequence":
        return [inner for each in step[key] for inner in _steps(each, key)]
    return [step] if step else []


def _as_loaded(token: _Entry, tokenizer: Tokenizer) -> _Entry:
    """With the id that `tokenizers` gives it, which may not be the file's."""
    text = token["content"]
    return token | {"id": tokenizer.token_id(text), "control": text in tokenizer.control_tokens}


def _added_stage(tokens: list[_Entry], normalizers: list[_Entry], words: Words) -> Iterator[_Entry]:
    rows = {}
    for token in tokens:
        text = token["content"]
        if token["single_word"]:
            raise NotReproducibleError(f"single_word on the added token {text!r}")
        for step in normalizers:
            if step["type"] == "Replace":
                text = text.replace(step["pattern"]["String"], step["content"])
            elif step["type"] == "Prepend":
                text = step["prepend"] + text
            else:
                text = unicodedata.normalize("NFC", text)
        flags = [token[flag] for flag in ("control", "lstrip", "rstrip")]
        rows[text] = [token["id"], *flags, len(text), *map(ord, text)]
    if rows:
        yield {"kind": "added", "tokens": words.add([n for t in sorted(rows) for n in rows[t]])}


def _normalizing_stage(step: _Entry, words: Words) -> _Entry:
    match step:
        case {"type": "NFC"}:
            return {"kind": "nfc", **nfc_tables(words)}
        case {"type": "Prepend", "prepend": text}:
            return _prepending(text, "always", words)
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old:
            return _replacing(old, new, words)
    raise NotReproducibleError(f"the normalizer {_named(step)}")


def _splitting_stages(step: _Entry, words: Words) -> Iterator[_Entry]:
    def split(regex: str, behavior: str = "Isolated", invert: bool = False) -> _Entry:
        how = {"kind": "split", "behavior": behavior, "invert": invert}
        return how | compile_pattern(regex, words)

    match step["type"]:
        case "Split":
            regex = step["pattern"].get("Regex") or literal_pattern(step["pattern"]["String"])
            yield split(regex, step["behavior"], step["invert"])
        case "Digits":
            yield split(r"\p{N}", "Isolated" if step["individual_digits"] else "Contiguous")
        case "Punctuation":
            yield split(_PUNCTUATION, step.get("behavior", "Isolated"))
        case "ByteLevel":
            if step.get("add_prefix_space"):
                yield _prepending(" ", "missing", words)
            if step.get("use_regex", True):
                yield split(SPLITTINGS["gpt-2"].patterns[0])
        case "Metaspace":
            mark, scheme = step["replacement"], _prepend_scheme(step)
            yield _replacing(" ", mark, words)
            if scheme != "never":
                yield _prepending(mark, "first" if scheme == "first" else "missing", words)
            if step.get("split", True):
                yield split(literal_pattern(mark), "MergedWithNext")
        case other:
            raise NotReproducibleError(f"the pre-tokenizer {other}")


def _prepend_scheme(step: _Entry) -> str:
    return step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"


def _prepending(text: str, when: str, words: Words) -> _Entry:
    return {"kind": "prepend", "text": words.add_text(text), "when": when}


def _replacing(old: str, new: str, words: Words) -> _Entry:
    return {"kind": "replace", "old": words.add_text(old), "text": words.add_text(new)}


def _named(step: _Entry) -> str:
    return str(step["type"]) + (" with a regex" if "Regex" in step.get("pattern", ()) else "")


class _Spelling:
    """The bytes that the tokenizer's decoders make of each token."""

    def __init__(self, decoders: list[_Entry]) -> None:
        self._replaced: list[tuple[str, str]] = []
        self._kinds = [step["type"] for step in decoders]
        self.drops_first_space = False
        if not decoders:
            raise NotReproducibleError("a tokenizer that has no decoder")
        for step in decoders:
            match step:
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    self._replaced.append((old, new))
                case {"type": "Metaspace", "replacement": mark}:
                    self._replaced.append((mark, " "))
                    self.drops_first_space = _prepend_scheme(step) != "never"
                case {"type": "Strip", "content": " ", "start": 1, "stop": 0} if (
                    "Fuse" in self._kinds
                ):
                    self.drops_first_space = True
                case {"type": "ByteLevel" | "ByteFallback" | "Fuse"}:
                    pass
                case _:
                    raise NotReproducibleError(f"the decoder {_named(step)}")

    def __call__(self, token: str) -> bytes:
        for old, new in self._replaced:
            token = token.replace(old, new)
        if "ByteFallback" in self._kinds and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in self._kinds and _BYTES.keys() >= set(token):
            return bytes(map(_BYTES.__getitem__, token))
        return token.encode()


def _vocabulary(
    model: _Entry, added: list[_Entry], of_bytes: bool, spelling: _Spelling, words: Words
) -> _Entry:
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise NotReproducibleError(f"a {model.get('type', 'WordPiece')} vocabulary")
    unusual = ["dropout", "continuing_subword_prefix", "end_of_word_suffix"]
    for setting in unusual + ([] if of_bytes else ["ignore_merges"]):
        if model.get(setting):
            raise NotReproducibleError(f"the vocabulary's {setting}")
    ids: Mapping[str, int] = model["vocab"]
    spelt = {number: spelling(token) for token, number in ids.items()}
    spelt |= {t["id"]: b"" if t["special"] else spelling(t["content"]) for t in added}
    spellings = [spelt.get(number, b"") for number in range(max(spelt) + 1)]
    fallback = [f"<0x{byte:02X}>" if model.get("byte_fallback") else None for byte in range(256)]
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = {(ids[a], ids[b]): (rank, ids[a + b]) for rank, (a, b) in enumerate(pairs)}
    characters = [] if of_bytes else [(ord(t), n) for t, n in ids.items() if len(t) == 1]
    whole_words = [n for n in ids.values() if spelt[n]] if model.get("ignore_merges") else []
    return {
        "ends": words.add([*itertools.accumulate(map(len, spellings))]),
        "spellings": words.add_bytes(b"".join(spellings)),
        "bytes": words.add(
            [ids.get(t, -1) if t else -1 for t in (BYTE_SYMBOLS if of_bytes else fallback)]
        ),
        "characters": words.add_rows(characters),
        "merges": words.add_rows(pair + result for pair, result in merges.items()),
        "whole_words": words.add(sorted(whole_words, key=spelt.__getitem__)),
        "unknown": ids.get(model["unk_token"], -1) if model.get("unk_token") else -1,
        "of_bytes": of_bytes,
        "fuses_unknown": bool(model.get("fuse_unk")),
    }
