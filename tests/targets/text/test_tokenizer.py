"""The native tokenizer against Hugging Face's `tokenizers`.

NPUC_TEST_TOKENIZERS may list more folders that hold a tokenizer.json, as PATH does.
"""

import json
import os
from collections import Counter
from itertools import pairwise
from pathlib import Path

import attrs
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.importers.tokenizers.vocabulary import SPLITTINGS, Kind, Vocabulary
from npuc.targets.text.tables import text_tables
from npuc.targets.text.words import NotReproducibleError
from tests.checkpoints import byte_symbols

_WORDS = (
    "the|rose|isn't|THEY'LL|I'M|camelCaseWord|naïve|straße|ſ|İ|1234567|3.14|½|٣٤|²|"
    "Привет|γειά|שלום|مرحبا|नमस्ते|สวัสดี|你好，世界。|こんにちは|カタカナ|한국어|▁x|"
    "😀|👩\u200d👩\u200d👧|🇳🇿|👍🏽|e\u0301|a\u0323\u0302\u0301|\u1112\u1161\u11ab|\u212b|"
    " | | |  |    |\n|\n\n|\r\n|\t|\xa0|\u3000|\u2028|\x85|\x1c|"
    "\0|\u200b|\ufeff|...|?!|/|_|$|<s>|</s>|<think>|<"
)
WORDS = [*_WORDS.split("|"), "<|endoftext|>"]
TEXTS = st.lists(
    st.sampled_from(WORDS) | st.text(max_size=4) | st.characters(categories=["M", "N", "Z"]),
    max_size=16,
).map("".join)
ADDED = {"<s>": Kind.CONTROL, "</s>": Kind.CONTROL, "<think>": Kind.USER_DEFINED}


def learn_merges(spell, count=250):
    words, merges = [spell(lead + word) for word in WORDS for lead in ("", " ")], []
    while len(merges) < count and (pairs := Counter(p for word in words for p in pairwise(word))):
        merges.append(best := pairs.most_common(1)[0][0])
        for word in words:
            for at in range(len(word)):
                if tuple(word[at : at + 2]) == best:
                    word[at : at + 2] = ["".join(best)]
    return merges


def with_added(tokens, kinds=()):
    kinds = [*kinds, *[Kind.NORMAL] * (len(tokens) - len(kinds)), *ADDED.values()]
    return Vocabulary([*tokens, *ADDED], kinds, start=len(tokens))


def byte_level(splitting, nfc=False):
    symbols = byte_symbols()
    merges = learn_merges(lambda word: [symbols[byte] for byte in word.encode()])
    tokens = [
        t for t in dict.fromkeys([*symbols, *map("".join, merges), "Ġnaive"]) if t not in ADDED
    ]
    kept = [" ".join(pair) for pair in merges if {*pair, "".join(pair)} <= {*tokens}]
    vocabulary = attrs.evolve(with_added(tokens), nfc=nfc)
    return json.loads(vocabulary.byte_level(kept, SPLITTINGS[splitting]))


def sentencepiece(prefix, with_bytes=True, nfc=False):
    merges = learn_merges(lambda word: [*word.replace(" ", "▁")])
    pieces = dict.fromkeys(piece for pair in merges for piece in (*pair, "".join(pair)))
    fixed = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256 * with_bytes))]
    tokens = [*fixed, *(piece for piece in pieces if piece not in ADDED)]
    vocabulary = with_added(tokens, [Kind.UNKNOWN, *[Kind.BYTE] * (len(fixed) - 1)])
    vocabulary = attrs.evolve(vocabulary, nfc=nfc)
    return json.loads(vocabulary.sentencepiece([-n for n in range(len(vocabulary.tokens))], prefix))


def flagged(definition, **flags):
    return definition | {"added_tokens": [each | flags for each in definition["added_tokens"]]}


def split_by(*steps, **last):
    ending = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False} | last
    steps = {"type": "Sequence", "pretokenizers": [*steps, {"use_regex": False} | ending]}
    return byte_level("gpt-2") | {"pre_tokenizer": steps}


def split(behavior, regex=r"\s|[.,]", invert=False):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
DEFINITIONS = {
    "llama3": lambda: byte_level("llama3"),
    "qwen2": lambda: byte_level("qwen2", nfc=True),
    "gpt-4o": lambda: byte_level("gpt-4o"),
    "smollm": lambda: split_by({"type": "Digits", "individual_digits": True}, use_regex=True),
    "prefixed": lambda: split_by(use_regex=True, add_prefix_space=True),
    "merged": lambda: split_by(split("MergedWithNext"), split("MergedWithPrevious", "e")),
    "removed": lambda: split_by(split("Contiguous"), split("Removed", r"\S++|\s+$", invert=True)),
    "llama2": lambda: flagged(sentencepiece("always"), normalized=True),
    "mistral": lambda: sentencepiece("first"),
    "phi3": lambda: flagged(sentencepiece("always", nfc=True), lstrip=True, rstrip=True),
    "gemma": lambda: sentencepiece("never"),
    "no bytes": lambda: sentencepiece("first", False) | {"pre_tokenizer": METASPACE},
}


def check_against_the_original(native_text, definition, examples):
    original = Tokenizer(definition)
    native = native_text(original)

    @settings(max_examples=examples)
    @given(st.lists(TEXTS, min_size=8, max_size=8))
    def check(texts):
        for text in texts:
            assert native.encode(text) == (tokens := original.encode(text)), ascii(text)
            assert native.decode(tokens) == "".join(original.decode_stream(tokens)), ascii(text)

    check()


@pytest.mark.parametrize("name", DEFINITIONS)
def test_any_text_gives_the_same_ids_and_comes_back_the_same(native_text, name):
    check_against_the_original(native_text, json.dumps(DEFINITIONS[name]()), 12)


@pytest.mark.extended
@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        *filter(None, os.environ.get("NPUC_TEST_TOKENIZERS", "").split(os.pathsep)),
    ],
)
def test_so_it_does_with_a_real_vocabulary(native_text, model):
    path = Path(model, "tokenizer.json")
    path = path if path.exists() else Path(hf_hub_download(model, path.name))
    check_against_the_original(native_text, path.read_text(encoding="utf-8"), 100)


def test_stray_bytes_become_the_same_replacement_characters(native_text):
    original = Tokenizer(json.dumps(byte_level("llama3")))
    native = native_text(original)

    @settings(max_examples=100)
    @given(st.lists(st.sampled_from(b"a\x80\x9f\xa0\xbf\xc0\xc3\xe0\xe2\xed\xf0\xf4\xf5")))
    def check(tokens):
        assert native.decode(tokens) == original.decode(tokens)

    check()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"normalizer": {"type": "ByteLevel"}}, "the normalizer ByteLevel"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "the pre-tokenizer Whitespace"),
        ({"decoder": {"type": "BPEDecoder", "suffix": "#"}}, "decoder BPEDecoder"),
        ({"pre_tokenizer": split("Isolated", r"(?<=a)b")}, r"'\(\?<' in the tokenizer's pattern"),
        ({"pre_tokenizer": split("Isolated", r"(ab)+")}, r"a group followed by '\+'"),
        ({"pre_tokenizer": split("Isolated", r"a|b*")}, "a match of no characters"),
    ],
)
def test_what_cannot_be_reproduced_is_named(small_model, change, named):
    definition = json.loads((small_model / "tokenizer.json").read_text()) | change
    with pytest.raises(NotReproducibleError, match=named):
        text_tables(Tokenizer(json.dumps(definition)), 0)
