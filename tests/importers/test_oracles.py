"""The importers beside transformers, SentencePiece and llama.cpp themselves."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import block_types, import_model
from tests.checkpoints import write_checkpoint, write_json
from tests.importers import record
from tests.importers.cases import MODELS, TEXTS, TOKENS
from tests.importers.families import CASES
from tests.importers.gguf_files import TOKENIZERS, write_gguf

pytestmark = pytest.mark.oracle

FRAGMENTS = sorted({text[at : at + size] for text in TEXTS for at in range(50) for size in (1, 4)})
MIXED_TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@pytest.mark.parametrize("name", MODELS | CASES)
def test_checkpoints_as_transformers_saves_them(tmp_path, name):
    transformers = pytest.importorskip("transformers")
    ours, theirs = (
        write_checkpoint(tmp_path / "ours", **(MODELS | CASES)[name]),
        tmp_path / "theirs",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(ours)
    model.save_pretrained(theirs, max_shard_size="100KB")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(ours)
    tokenizer.save_pretrained(theirs)
    expected = record.transformers_logits(ours)
    # One token of the Qwen3.5 checkpoint magnifies rounding: noise in float32's last bit moves
    # transformers' own logits there by up to 4e-4.
    steady = np.delete(np.arange(len(TOKENS)), [10] if name == "qwen3_5" else [])
    for folder in (ours, theirs):
        logits = logits_of(import_model(folder), TOKENS)
        np.testing.assert_allclose(logits, expected, atol=5e-4, rtol=0)
        np.testing.assert_allclose(logits[steady], expected[steady], atol=1e-4, rtol=0)
    imported = open_checkpoint(theirs).tokenizer
    assert [imported.encode(text) for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
    chat = [{"role": "user", "content": TEXTS[5]}]
    wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert imported.encode_chat(chat) == wanted


def test_a_sentencepiece_model_gives_its_own_ids(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = write_checkpoint(tmp_path, vocab_size=400)
    (folder / "tokenizer.json").unlink()
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    ours = open_checkpoint(folder).tokenizer

    @settings(max_examples=300)
    @given(MIXED_TEXT.filter(lambda text: "s>" not in text))
    def agree(text):
        assert ours.encode(text) == theirs.encode(text, add_bos=True)

    agree()


@pytest.mark.parametrize("name", TOKENIZERS)
def test_gguf_tokenizers_give_llama_cpp_ids(tmp_path, name):
    pytest.importorskip("llama_cpp")
    path = record.write_with_tokenizer(tmp_path, name)
    ours, theirs = open_checkpoint(path).tokenizer, record.llama_cpp_tokenizer(path)

    @settings(max_examples=300)
    @given(MIXED_TEXT)
    def agree(text):
        assert ours.encode(text) == theirs(text)

    agree()


def test_a_file_that_llama_cpp_quantized_to_mixed_types(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    folder = write_checkpoint(tmp_path, "llama3", hidden_size=256, intermediate_size=256)
    source, path = write_gguf(tmp_path / "float.gguf", folder), tmp_path / "mixed.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) == 0
    module = import_model(path)
    assert block_types(module) == ["Q4_K", "Q6_K"]
    expected = record.llama_cpp_logits(path)
    # llama.cpp also rounds activations to 8 bits. Quantizing the weights does ten times as much.
    assert np.linalg.norm(logits_of(module, TOKENS) - expected) < 0.04 * np.linalg.norm(expected)
