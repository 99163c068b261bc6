"""The tokenizers of embedding models and rerankers, against Hugging Face's `tokenizers`."""

import json
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.importers.tokenizers.frames import cut_to
from npuc.importers.tokenizers.hf import read_tokenizer
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.targets.text.unicode import characters
from tests.checkpoints import write_json
from tests.targets.text.test_tokenizer import METASPACE, TEXTS, WORDS, byte_level, sentencepiece

ODD = (
    "[SEP]|[MASK]|<mask>|<unk>|##|ΟΔΟΣ|ǅ|ﬁ|ｶﾞ|ª\u0301|\u0600|\xad|\u0344|\u200d|\u302e|\U0001d165|™"
)
MIXED = st.lists(TEXTS | st.sampled_from([*ODD.split("|"), "x" * 101]), max_size=5).map("".join)
PIECES = sorted({word[a:b] for word in WORDS[::2] for b in range(4) for a in range(b)} - {" "})


def write_bert(folder, **chosen):
    pieces = [piece for piece in PIECES if piece.isprintable()]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "x", "##x"]
    tokens = dict.fromkeys([*tokens, *pieces, *(f"##{piece}" for piece in pieces)])
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n", encoding="utf-8")
    write_json(folder / "tokenizer_config.json", chosen)
    return read_tokenizer(folder)


def unigram(normalizers, byte_fallback=False):
    pieces = ["<unk>", "▁", *PIECES, *(f"▁{piece}" for piece in PIECES)]
    pieces += [f"<0x{byte:02X}>" for byte in range(200 * byte_fallback)]
    scored = [[piece, -1.0 - number % 3] for number, piece in enumerate(dict.fromkeys(pieces))]
    model = {"type": "Unigram", "vocab": scored, "unk_id": 0, "byte_fallback": byte_fallback}
    steps = {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
    steps |= {"pre_tokenizer": METASPACE, "post_processor": None, "added_tokens": []}
    return Tokenizer(json.dumps(sentencepiece("first") | steps | {"model": model}))


def roberta():
    marks = {"type": "RobertaProcessing", "sep": ["</s>", 2], "cls": ["<s>", 0]}
    marks |= {"trim_offsets": True, "add_prefix_space": False}
    return Tokenizer(json.dumps(byte_level("gpt-2") | {"post_processor": marks}))


TIDYING = [
    {"type": "Strip", "strip_left": False, "strip_right": True},
    {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"},
]
SMALL = {
    "bert": lambda folder: write_bert(folder, do_lower_case=False),
    "unigram": lambda _: unigram(TIDYING, byte_fallback=True),
    "uncased bert": write_bert,
    "folding unigram": lambda _: unigram([{"type": "Nmt"}, {"type": "NFKC"}]).lowercased(),
}


def check_ids(native, original, examples):
    @settings(max_examples=examples)
    @given(st.lists(MIXED, min_size=4, max_size=4))
    def check(texts):
        for text in texts:
            assert native.encode(text) == original.encode(text), ascii(text)

    check()


def check_frames(native, original, examples):
    library = tokenizers.Tokenizer.from_str(original.definition)
    library.padding = None
    compiled = library.compile()

    @settings(max_examples=examples)
    @given(st.lists(TEXTS, min_size=1, max_size=2), st.integers(6, 40))
    def check(texts, longest):
        cutting = tokenizers.Truncation(longest)
        expected = compiled.encode(tuple(texts) if texts[1:] else texts[0], truncation=cutting)
        bare = [original.encode(text, add_special_tokens=False) for text in texts]
        frame = original.frame(len(texts))
        in_python = frame.filled(cut_to(longest - frame.size, bare))
        assert native.frame(bare, longest) == in_python == (expected.ids, expected.type_ids)

    check()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.extended] * (" " in n)) for n in SMALL]
)
def test_any_text_gives_the_same_ids(tmp_path, native_text, name):
    original = SMALL[name](tmp_path)
    check_ids(native_text(original), original, 12)


def test_texts_and_pairs_are_framed_and_cut_alike(tmp_path, native_text):
    for original in (write_bert(tmp_path, do_lower_case=False), roberta()):
        check_frames(native_text(original), original, 40)


def test_berts_settings_overrule_its_file(tmp_path):
    uncased = write_bert(tmp_path)
    definition = json.loads(uncased.definition)
    (definition["normalizer"],) = definition["normalizer"]["normalizers"]
    write_json(tmp_path / "tokenizer.json", definition)
    assert uncased.encode("A") == read_tokenizer(tmp_path).encode("A") == [2, 5, 3]
    assert write_bert(tmp_path, do_lower_case=False).encode("A") == [2, 1, 3]


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.extended),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.extended),
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.exhaustive),
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.exhaustive),
        pytest.param("google-bert/bert-base-multilingual-cased", marks=pytest.mark.exhaustive),
    ],
)
def test_so_it_is_with_a_real_vocabulary(native_text, model):
    original = Tokenizer(Path(hf_hub_download(model, "tokenizer.json")).read_text(encoding="utf-8"))
    native = native_text(original)
    for joint in ("a", "\u0301 "):
        every = joint.join(characters())
        assert native.encode(every) == original.encode(every)
    check_ids(native, original, 100)
    check_frames(native, original, 100)
