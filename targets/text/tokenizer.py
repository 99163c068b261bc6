"""A `tokenizer.json` as the stages and the vocabulary that `tokenizer.c` runs."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.tokenizers.vocabulary import SPLITTINGS
from npuc.targets.text.normalizers import Entry, normalizing_stages, prepending, replacing
from npuc.targets.text.patterns import compile_pattern, literal_pattern, set_pattern
from npuc.targets.text.unicode import BYTE_SYMBOLS, normalized, punctuation
from npuc.targets.text.words import NotReproducibleError, Words

_UNKNOWN_PENALTY = 10
_CLOSED_UP = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_BYTES = {symbol: byte for byte, symbol in enumerate(BYTE_SYMBOLS)}


def tokenizer_tables(tokenizer: Tokenizer, words: Words) -> Entry:
    definition = json.loads(tokenizer.definition)
    normalizers = _steps(definition.get("normalizer"), "normalizers")
    splitters = _steps(definition.get("pre_tokenizer"), "pretokenizers")
    kinds = [step["type"] for step in splitters]
    if "ByteLevel" in kinds[:-1]:
        raise NotReproducibleError(f"the pre-tokenizer {kinds[-1]} after ByteLevel")
    added = [_as_loaded(token, tokenizer) for token in definition.get("added_tokens") or []]
    spelling = _Spelling(_steps(definition.get("decoder"), "decoders"))
    spelt = token_spellings(tokenizer, with_special=False)
    stages = [
        *_added_stage([token for token in added if not token["normalized"]], [], words),
        *(stage for step in normalizers for stage in normalizing_stages(step, words)),
        *_added_stage([token for token in added if token["normalized"]], normalizers, words),
        *(stage for step in splitters for stage in _splitting_stages(step, words)),
    ]
    single, pair = tokenizer.frame(1), tokenizer.frame(2)
    start = single.tokens.index(-1)
    return {
        "stages": stages,
        "vocabulary": _vocabulary(definition["model"], spelt, "ByteLevel" in kinds, words),
        "before": words.add(single.tokens[:start]),
        "after": words.add(single.tokens[start + 1 :]),
        "single": words.add([*zip(single.tokens, single.types, strict=True)]),
        "pair": words.add([*zip(pair.tokens, pair.types, strict=True)]),
        "drops_first_space": spelling.drops_first_space,
    }


def token_spellings(tokenizer: Tokenizer, with_special: bool = True) -> dict[int, bytes]:
    """Each token's bytes. A special token's are its name, or else none."""
    definition = json.loads(tokenizer.definition)
    spelling = _Spelling(_steps(definition.get("decoder"), "decoders"))
    spelt = {n: spelling(token) for token, n in _ids(definition["model"]["vocab"]).items()}
    for token in definition.get("added_tokens") or []:
        if (number := tokenizer.token_id(token["content"])) is not None:
            is_left_out = token["special"] and not with_special
            spelt[number] = b"" if is_left_out else spelling(token["content"])
    return spelt


def _ids(listed: dict[str, int] | list[tuple[str, float]]) -> dict[str, int]:
    return listed if isinstance(listed, dict) else {each[0]: n for n, each in enumerate(listed)}


def _steps(step: Entry | None, key: str) -> list[Entry]:
    if step and step["type"] == "Sequence":
        return [inner for each in step[key] for inner in _steps(each, key)]
    return [step] if step else []


def _as_loaded(token: Entry, tokenizer: Tokenizer) -> Entry:
    """With the id that `tokenizers` gives it, which may not be the file's."""
    text = token["content"]
    return token | {"id": tokenizer.token_id(text), "control": text in tokenizer.control_tokens}


def _added_stage(tokens: list[Entry], normalizers: list[Entry], words: Words) -> Iterator[Entry]:
    rows = {}
    for token in tokens:
        text = token["content"]
        if token["single_word"]:
            raise NotReproducibleError(f"single_word on the added token {text!r}")
        if normalizers:
            text = normalized(text, type="Sequence", normalizers=normalizers)
        flags = [token[flag] for flag in ("control", "lstrip", "rstrip")]
        rows[text] = [token["id"], *flags, len(text), *map(ord, text)]
    if rows:
        yield {"kind": "added", "tokens": words.add([n for t in sorted(rows) for n in rows[t]])}


def _splitting_stages(step: Entry, words: Words) -> Iterator[Entry]:
    def split(regex: str, behavior: str = "Isolated", invert: bool = False) -> Entry:
        how = {"kind": "split", "behavior": behavior, "invert": invert}
        return how | compile_pattern(regex, words)

    match step["type"]:
        case "Split":
            regex = step["pattern"].get("Regex") or literal_pattern(step["pattern"]["String"])
            yield split(regex, step["behavior"], step["invert"])
        case "Digits":
            yield split(r"\p{N}", "Isolated" if step["individual_digits"] else "Contiguous")
        case "Punctuation":
            how = {"kind": "split", "behavior": step.get("behavior", "Isolated"), "invert": False}
            yield how | set_pattern(punctuation(), words)
        case "WhitespaceSplit":
            yield split(r"\s+", "Removed")
        case "BertPreTokenizer":
            for kind in ("WhitespaceSplit", "Punctuation"):
                yield from _splitting_stages({"type": kind}, words)
        case "ByteLevel":
            if step.get("add_prefix_space"):
                yield prepending(" ", "missing", words)
            if step.get("use_regex", True):
                yield split(SPLITTINGS["gpt-2"].patterns[0])
        case "Metaspace":
            mark, scheme = step["replacement"], _prepend_scheme(step)
            yield replacing(" ", mark, words)
            if scheme != "never":
                yield prepending(mark, "first" if scheme == "first" else "missing", words)
            if step.get("split", True):
                yield split(literal_pattern(mark), "MergedWithNext")
        case other:
            raise NotReproducibleError(f"the pre-tokenizer {other}")


def _prepend_scheme(step: Entry) -> str:
    return step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"


def _named(step: Entry) -> str:
    return str(step["type"]) + (" with a regex" if "Regex" in step.get("pattern", ()) else "")


class _Spelling:
    """The bytes that the tokenizer's decoders make of each token."""

    def __init__(self, decoders: list[Entry]) -> None:
        self._replaced: list[tuple[str, str]] = []
        self._kinds = [step["type"] for step in decoders]
        self._wordpiece: Entry | None = None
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
                case {"type": "WordPiece"}:
                    self._wordpiece, self.drops_first_space = step, True
                case {"type": "ByteLevel" | "ByteFallback" | "Fuse"}:
                    pass
                case _:
                    raise NotReproducibleError(f"the decoder {_named(step)}")

    def __call__(self, token: str) -> bytes:
        if step := self._wordpiece:
            is_closed_up = step["cleanup"] and token.startswith(_CLOSED_UP)
            rest = token.removeprefix(step["prefix"])
            token = rest if rest != token or is_closed_up else f" {token}"
        for old, new in self._replaced:
            token = token.replace(old, new)
        if "ByteFallback" in self._kinds and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in self._kinds and _BYTES.keys() >= set(token):
            return bytes(map(_BYTES.__getitem__, token))
        return token.encode()


def _vocabulary(model: Entry, spelt: Mapping[int, bytes], of_bytes: bool, words: Words) -> Entry:
    # Older files leave the type out.
    unnamed = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    method, listed = model.get("type", unnamed), model["vocab"]
    if method not in ("BPE", "WordPiece", "Unigram") or (of_bytes and method != "BPE"):
        raise NotReproducibleError(f"a {'byte-level ' * of_bytes}{method} vocabulary")
    ids = _ids(listed)
    spellings = [spelt.get(number, b"") for number in range(max(spelt) + 1)]
    fallback = [f"<0x{byte:02X}>" if model.get("byte_fallback") else None for byte in range(256)]
    named: Any = model.get("unk_token")
    unknown = ids.get(named, model.get("unk_id"))
    if unknown is None and method != "BPE":
        raise NotReproducibleError(f"a {method} vocabulary with no unknown token")
    return {
        "ends": words.add([*itertools.accumulate(map(len, spellings))]),
        "spellings": words.add_bytes(b"".join(spellings)),
        "bytes": words.add(
            [ids.get(t, -1) if t else -1 for t in (BYTE_SYMBOLS if of_bytes else fallback)]
        ),
        "unknown": -1 if unknown is None else unknown,
    } | (
        _merges(model, spelt, of_bytes, words)
        if method == "BPE"
        else _pieces(method, model, ids, words)
    )


def _merges(model: Entry, spelt: Mapping[int, bytes], of_bytes: bool, words: Words) -> Entry:
    unusual = ["dropout", "continuing_subword_prefix", "end_of_word_suffix"]
    for setting in unusual + ([] if of_bytes else ["ignore_merges"]):
        if model.get(setting):
            raise NotReproducibleError(f"the vocabulary's {setting}")
    ids: Mapping[str, int] = model["vocab"]
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = {(ids[a], ids[b]): (rank, ids[a + b]) for rank, (a, b) in enumerate(pairs)}
    characters = [] if of_bytes else [(ord(t), n) for t, n in ids.items() if len(t) == 1]
    whole_words = [n for n in ids.values() if spelt[n]] if model.get("ignore_merges") else []
    return {
        "characters": words.add_rows(characters),
        "merges": words.add_rows(pair + result for pair, result in merges.items()),
        "whole_words": words.add(sorted(whole_words, key=spelt.__getitem__)),
        "of_bytes": of_bytes,
        "fuses_unknown": bool(model.get("fuse_unk")),
    }


def _pieces(method: str, model: Entry, ids: Mapping[str, int], words: Words) -> Entry:
    pieces, numbers = zip(*sorted((piece.encode(), n) for piece, n in ids.items()), strict=True)
    tables = {
        "method": method,
        "piece_ends": words.add([*itertools.accumulate(map(len, pieces))]),
        "pieces": words.add_bytes(b"".join(pieces)),
        "ids": words.add(numbers),
    }
    if method == "WordPiece":
        mark, longest = model["continuing_subword_prefix"], model["max_input_chars_per_word"]
        return tables | {"continuation": mark, "longest_word": longest}
    scores = np.array([score for _, score in model["vocab"]], "<f8")
    return tables | {
        "scores": words.add_bytes(scores[[*numbers]].tobytes()),
        "unknown_score": float(scores.min()) - _UNKNOWN_PENALTY,
    }
