"""The older tokenizer files, which transformers 4 may save in place of `tokenizer.json`."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import attrs

from npuc.importers.config import LARGEST_VOCABULARY
from npuc.importers.settings import Settings, read_json_object, read_limited_text
from npuc.importers.tokenizers.tokenizer import LARGEST_DEFINITION
from npuc.importers.tokenizers.vocabulary import SPLITTINGS, Kind, Vocabulary, bert_normalizing
from npuc.ir.diagnostics import InputError

_REMEDY = "load the tokenizer in transformers and call save_pretrained, to get a tokenizer.json"
_SENTENCEPIECE_BPE = 2

_Entries = dict[int, tuple[str, int]]


def definition(source: Path, settings: Settings, special_tokens: dict[str, str]) -> str:
    """The `tokenizer.json` for `tokenizer.model`, `vocab.txt`, or `merges.txt` and `vocab.json`."""
    try:
        if source.name == "vocab.txt":
            return _wordpiece(source, settings, special_tokens)
        if source.name == "merges.txt":
            return _byte_level(source, settings, special_tokens)
        return _sentencepiece(source, settings, special_tokens)
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, struct.error):
        raise InputError(f"the tokenizer {source} is damaged", help=_REMEDY) from None


def _byte_level(source: Path, settings: Settings, special_tokens: dict[str, str]) -> str:
    family = settings.text("tokenizer_class", "").removesuffix("Fast")
    if family not in ("Qwen2Tokenizer", "GPT2Tokenizer") or settings.flag("add_prefix_space"):
        raise settings.wrong("tokenizer_class", "cannot be read from merges.txt", _REMEDY)
    ids = read_json_object(source.with_name("vocab.json"), LARGEST_DEFINITION)
    entries: _Entries = {number: (token, Kind.NORMAL) for token, number in ids.items()}
    lines = read_limited_text(source, LARGEST_DEFINITION).split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    is_qwen = family == "Qwen2Tokenizer"
    vocabulary = _vocabulary(entries, settings, special_tokens, usually_starts=False)
    vocabulary = attrs.evolve(vocabulary, nfc=is_qwen)
    return vocabulary.byte_level(merges, SPLITTINGS["qwen2" if is_qwen else "gpt-2"])


def _wordpiece(source: Path, settings: Settings, special_tokens: dict[str, str]) -> str:
    if not settings.text("tokenizer_class", "BertTokenizer").startswith("BertTokenizer"):
        raise settings.wrong("tokenizer_class", "cannot be read from vocab.txt", _REMEDY)
    if settings.get("never_split") or not settings.flag("do_basic_tokenize", True):
        raise settings.error("never_split and do_basic_tokenize are not implemented", _REMEDY)
    lines = read_limited_text(source, LARGEST_DEFINITION).removesuffix("\n").split("\n")
    named = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    named |= special_tokens
    entries: _Entries = {n: (line.removesuffix("\r"), Kind.NORMAL) for n, line in enumerate(lines)}
    bare = _vocabulary(entries, settings, named, usually_starts=False)
    start, end = (bare.tokens.index(named[role]) for role in ("cls_token", "sep_token"))
    framed = attrs.evolve(bare, start=start, end=end)
    return framed.wordpiece(named["unk_token"], **bert_normalizing(settings))


def _sentencepiece(source: Path, settings: Settings, special_tokens: dict[str, str]) -> str:
    if source.stat().st_size > LARGEST_DEFINITION:
        raise InputError(f"{source} is larger than npuc's limit of {LARGEST_DEFINITION >> 20} MiB")
    # The numbers are the fields of sentencepiece_model.proto.
    fields = list(_fields(source.read_bytes()))
    pieces = [dict(_fields(value)) for number, value in fields if number == 1]
    trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (2, 3))
    if trainer.get(3) != _SENTENCEPIECE_BPE or normalizer.get(2) or normalizer.get(4, True):
        raise InputError(f"{source} is not BPE on text as it stands, as Llama's is", help=_REMEDY)
    entries = {n: (piece[1].decode(), piece.get(3, Kind.NORMAL)) for n, piece in enumerate(pieces)}
    vocabulary = _vocabulary(entries, settings, special_tokens, usually_starts=True)
    scores = [struct.unpack("<f", piece.get(2, bytes(4)))[0] for piece in pieces]
    scores += [0.0] * (len(vocabulary.tokens) - len(scores))
    prefix: Literal["always", "first", "never"] = "never"
    if settings.flag("add_prefix_space", bool(normalizer.get(3, True))):
        prefix = "always" if settings.flag("legacy", True) else "first"
    return vocabulary.sentencepiece(scores, prefix)


def _vocabulary(
    entries: _Entries, settings: Settings, special_tokens: dict[str, str], usually_starts: bool
) -> Vocabulary:
    """The model's own tokens, with those added to it since."""
    listed = Settings.read_if_present(settings.source.with_name("added_tokens.json"))
    entries = entries | {n: (token, Kind.USER_DEFINED) for token, n in listed.values.items()}
    stripping = set()
    for number, added in settings.section("added_tokens_decoder").values.items():
        if added.get("lstrip") or added.get("single_word"):
            message = f"the added token {added['content']} has lstrip or single_word"
            raise settings.error(f"{message}, which npuc reads only in tokenizer.json", _REMEDY)
        if added.get("rstrip"):
            stripping.add(added["content"])
        kind = Kind.CONTROL if added.get("special") else Kind.USER_DEFINED
        if entries.get(int(number)) != (added["content"], Kind.UNKNOWN):
            entries[int(number)] = (added["content"], kind)
    if max(entries) >= LARGEST_VOCABULARY:
        raise settings.error(f"a token's id is past npuc's limit of {LARGEST_VOCABULARY}")
    rows = [entries.get(n, (f"[unused {n}]", Kind.UNUSED)) for n in range(max(entries) + 1)]
    tokens, named = [token for token, _ in rows], set(special_tokens.values())
    kinds = [Kind.CONTROL if t in named and kind != Kind.UNKNOWN else kind for t, kind in rows]
    starts, ends = settings.flag("add_bos_token", usually_starts), settings.flag("add_eos_token")
    start = tokens.index(special_tokens.get("bos_token", "<s>")) if starts else None
    end = tokens.index(special_tokens.get("eos_token", "</s>")) if ends else None
    return Vocabulary(tokens, kinds, start, end, stripping=stripping)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's fields: integers, or else bytes."""
    position = 0

    def integer() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = message[position], position + 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("an integer never ends")

    while position < len(message):
        number, wire_type = divmod(integer(), 8)
        if wire_type == 0:
            yield number, integer()
            continue
        length = integer() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        position += length
        if position > len(message):
            raise ValueError("it is cut short")
        yield number, message[position - length : position]
