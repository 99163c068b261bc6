"""Building a `tokenizer.json` from a bare vocabulary: BPE of bytes or characters, or WordPiece."""

import enum
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import attrs

from npuc.importers.settings import Settings

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 256
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SpacePrefix = Literal["always", "first", "never"]
"""Which of the stretches between special tokens gain a space."""


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return (
        rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words_by_case(digits: str, ending: str = "") -> str:
    lead = r"[^\r\n\p{L}\p{N}]?"
    return (
        rf"{lead}{_UPPER}*{_LOWER}+{ending}|{lead}{_UPPER}+{_LOWER}*{ending}|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@attrs.frozen
class Splitting:
    """How a byte-level tokenizer cuts text into words: by each pattern in turn."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary skips the merges."""
    usually_starts: bool = False
    """Unless the file says otherwise, a start token is added."""


_LLAMA3 = Splitting((_words(r"\p{N}{1,3}"),), whole_words=True, usually_starts=True)
_TEKKEN = Splitting((_words_by_case(r"\p{N}"),), whole_words=True, usually_starts=True)
# By the names that llama.cpp's converter gives them.
SPLITTINGS = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": Splitting((_GPT2,)),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "gpt-4o": Splitting((_words_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),)),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
    ),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting(_LLAMA3.patterns)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_words(r"\p{N}"),))),
    "qwen35": Splitting((_words(r"\p{N}", letters=r"\p{L}\p{M}"),)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitting((r"\p{N}", _GPT2))),
}


class Kind(enum.IntEnum):
    """The kinds of token, as SentencePiece and GGUF both number them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@attrs.frozen
class Vocabulary:
    """Tokens in the order of their ids. `start` and `end` are ids to put around every text."""

    tokens: Sequence[str]
    kinds: Sequence[int]
    start: int | None = None
    end: int | None = None
    nfc: bool = False
    """A text's characters are composed first."""
    stripping: Collection[str] = ()
    """The added tokens that take in the whitespace after them."""

    def byte_level(self, merges: Sequence[str], splitting: Splitting) -> str:
        """`merges` are in order of priority, each two tokens with a space between them."""
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
            for regex in splitting.patterns
        ]
        steps = [*splits, as_bytes | {"use_regex": False}]
        return self._definition(
            {"merges": merges, "ignore_merges": splitting.whole_words},
            [],
            pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
            decoder=as_bytes,
        )

    def wordpiece(self, unknown: str, **normalizing: bool | None) -> str:
        """As BERT does it. `start` and `end` are its [CLS] and [SEP]."""
        usual = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
        marks = {"cls": self.start, "sep": self.end}
        return self._definition(
            {"type": "WordPiece", "unk_token": unknown}
            | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
            [{"type": "BertNormalizer", **usual, "lowercase": True, **normalizing}],
            pre_tokenizer={"type": "BertPreTokenizer"},
            post_processor={"type": "BertProcessing"}
            | {role: [self.tokens[n], n] for role, n in marks.items() if n is not None},
            decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        )

    def sentencepiece(self, scores: Sequence[float], space_prefix: SpacePrefix) -> str:
        return self.by_character(self._merges_by_score(scores), space_prefix)

    def by_character(
        self, merges: Sequence[str | tuple[str, str]], space_prefix: SpacePrefix
    ) -> str:
        """BPE as SentencePiece does it: over characters, with a mark for each space."""
        marks = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        if space_prefix == "always":
            marks.insert(0, {"type": "Prepend", "prepend": _SPACE})
        at_start = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first"}
        decoders: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if space_prefix != "never":
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        pairs = zip(self.tokens, self.kinds, strict=True)
        model = {
            "merges": merges,
            "unk_token": next((token for token, kind in pairs if kind == Kind.UNKNOWN), None),
            "fuse_unk": True,
            "byte_fallback": Kind.BYTE in self.kinds,
        }
        only_first = space_prefix == "first"
        return self._definition(
            model,
            [] if only_first else marks,
            pre_tokenizer=at_start | {"split": False} if only_first else None,
            decoder={"type": "Sequence", "decoders": decoders},
        )

    def _merges_by_score(self, scores: Sequence[float]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the best piece: so list every such pair."""
        entries = zip(self.tokens, self.kinds, scores, strict=True)
        pieces = {token: score for token, kind, score in entries if kind == Kind.NORMAL}
        # Among equal scores it joins the leftmost pair, so a long run grows from its left.
        ranked = sorted(
            (-score, -cut, piece[:cut], piece[cut:])
            for piece, score in pieces.items()
            for cut in range(1, min(len(piece), _LONGEST_PIECE))
            if piece[:cut] in pieces and piece[cut:] in pieces
        )
        return [(left, right) for _, _, left, right in ranked]

    def _definition(self, model: dict[str, Any], normalizers: list[Any], **steps: Any) -> str:
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        normalizers = [{"type": "NFC"}] * self.nfc + normalizers
        ids = {token: number for number, token in enumerate(self.tokens)}
        added = [
            {"id": number, "content": token, **flags, "special": kind != Kind.USER_DEFINED}
            | {"rstrip": token in self.stripping}
            for token, number in ids.items()
            if token
            and (kind := self.kinds[number]) in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]
        definition = {
            "version": "1.0",
            "added_tokens": added,
            "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
            "post_processor": surrounding(self.tokens, self.start, self.end),
            **steps,
            "model": {"type": "BPE", "vocab": ids, **model},
        }
        return json.dumps(definition, ensure_ascii=False)


def bert_normalizing(settings: Settings) -> dict[str, bool]:
    """What tokenizer_config.json says of BERT's normalizer, by the normalizer's own names."""
    names = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
    names["tokenize_chinese_chars"] = "handle_chinese_chars"
    return {own: settings.flag(key) for key, own in names.items() if settings.get(key) is not None}


def surrounding(
    tokens: Sequence[str] | Mapping[int, str], start: int | None, end: int | None
) -> dict[str, Any] | None:
    """The post-processor that puts these ids around every text."""
    around = {tokens[n]: n for n in (start, end) if n is not None}

    def piece(number: int | None) -> list[dict[str, Any]]:
        return [] if number is None else [{"SpecialToken": {"id": tokens[number], "type_id": 0}}]

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [*piece(start), first, *piece(end)],
        "pair": [*piece(start), first, second, *piece(end)],
        "special_tokens": {t: {"id": t, "ids": [n], "tokens": [t]} for t, n in around.items()},
    }
    return template if around else None
