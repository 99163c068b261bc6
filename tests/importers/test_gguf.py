import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects import blocks
from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint, read_config
from npuc.importers.model import block_types, import_model
from npuc.ir.diagnostics import InputError
from npuc.ir.text import parse_module, print_module
from tests.checkpoints import CHAT_TEMPLATE, FAMILIES, write_checkpoint
from tests.importers.cases import ROWS, TEXTS, TOKENS, recorded_logits, recorded_tokens
from tests.importers.gguf_files import TOKENIZERS, tokenizer_settings, write_gguf
from tests.importers.record import write_with_tokenizer

UP = "blk.0.ffn_up.weight"
BLOCK_TYPES = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def contents(folder):
    return write_gguf(folder.with_suffix(".gguf"), folder, "Q4_0").read_bytes()


def refusal(path):
    with pytest.raises(InputError) as caught:
        import_model(path)
    return str(caught.value)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_llama_cpp_and_transformers(tmp_path, family):
    path = write_gguf(tmp_path / "model.gguf", write_checkpoint(tmp_path, family))
    logits = logits_of(import_model(path), TOKENS)[ROWS]
    np.testing.assert_allclose(logits, recorded_logits("transformers")[family], atol=1e-4, rtol=0)
    np.testing.assert_allclose(logits, recorded_logits("llama_cpp")[family], atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_token_ids_match_llama_cpp(tmp_path, name):
    tokenizer = open_checkpoint(write_with_tokenizer(tmp_path, name)).tokenizer
    assert [tokenizer.encode(text) for text in TEXTS] == recorded_tokens()[name]
    assert tokenizer.chat_template == CHAT_TEMPLATE
    assert tokenizer.stop_tokens == {2 if name == "sentencepiece" else 258}


AFTER_SPECIAL_TOKENS = "<s> a<|user|>\n a<|end|>\n</s> a<|endoftext|>\n"


def write_like_phi3(folder, name):
    header = tokenizer_settings("sentencepiece", 512) | {"general.name": name}
    header["tokenizer.ggml.tokens"][-3:] = ["<|endoftext|>", "<|user|>", "<|end|>"]
    header["tokenizer.ggml.token_type"][-3:] = [3, 4, 1]
    checkpoint = write_checkpoint(folder / "wide", vocab_size=512, num_hidden_layers=1)
    return write_gguf(folder / f"{name}.gguf", checkpoint, "F32", "sentencepiece", header)


@pytest.mark.parametrize(
    ("name", "from_llama_cpp"),
    [
        ("Phi3", [1, 1, 259, 377, 510, 359, 377, 511, 2, 359, 377, 509, 359, 13]),
        (
            "Other",
            [1, 1, 259, 377, 510, 359, 13, 359, 377, 511, 359, 13, 2, 259, 377, 509, 359, 13],
        ),
    ],
)
def test_phi3_drops_whitespace_after_special_tokens(tmp_path, name, from_llama_cpp):
    tokenizer = open_checkpoint(write_like_phi3(tmp_path, name)).tokenizer
    assert tokenizer.encode(AFTER_SPECIAL_TOKENS) == from_llama_cpp


@pytest.mark.parametrize("nfc", [True, False])
def test_a_file_may_ask_for_composed_characters(tmp_path, folder, nfc):
    path = write_gguf(tmp_path / "m.gguf", folder, settings={"tokenizer.ggml.normalizer.nfc": nfc})
    expected = [*("\xe9" if nfc else "e\u0301").encode()]
    assert open_checkpoint(path).tokenizer.encode("e\u0301") == expected


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_blocks_are_kept_as_they_are_through_text(tmp_path, folder, kind):
    path = write_gguf(tmp_path / "modèle.gguf", folder, kind)
    original = open_checkpoint(folder).weights
    for name, weight in open_checkpoint(path).weights.items():
        if "norm" not in name:
            packed, block_format = blocks.blocks_of(weight)
            expected = gguf.quantize(original[name].read(), gguf.GGMLQuantizationType[kind])
            assert (block_format, packed.read().tobytes()) == (kind.lower(), expected.tobytes())
    module = import_model(path)
    again = parse_module(print_module(module))
    np.testing.assert_array_equal(logits_of(again, TOKENS[:4]), logits_of(module, TOKENS[:4]))
    assert block_types(again) == [kind]


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_reads_every_type_that_gguf_dequantizes(tmp_path, kind):
    shape = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 4}
    folder = write_checkpoint(tmp_path, num_hidden_layers=1, **shape)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    # With bit 6 clear in every byte, no scale is NaN or infinite.
    data = np.random.RandomState(0).randint(0, 256, (32, 256 // block * size), np.uint8) & 0xBF
    path = write_gguf(
        tmp_path / "m.gguf", folder, "F16", edit=lambda t: t.update({UP: (data, kind.name)})
    )
    values = open_checkpoint(path).weights["model.layers.0.mlp.up_proj.weight"].read()
    np.testing.assert_array_equal(values, gguf.dequantize(data, kind))


def test_a_split_model_and_a_file_with_no_suffix_open(tmp_path, folder):
    first = write_gguf(tmp_path / "model.gguf", folder, parts=3)
    logits = logits_of(import_model(first), TOKENS)[ROWS]
    np.testing.assert_allclose(logits, recorded_logits("transformers")["llama"], atol=1e-4)
    assert read_config(write_gguf(tmp_path / "sha256-0123", folder)) == read_config(folder)
    (tmp_path / "model-00002-of-00003.gguf").unlink()
    assert "model-00002-of-00003.gguf: No such file" in refusal(first)
    assert "one part of a model" in refusal(first.rename(tmp_path / "alone.gguf"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"general.architecture": "gemma"}, '"gemma" is an unknown architecture'),
        ({"llama.block_count": 10**9}, "llama.block_count = 1000000000 is past npuc's limit"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"llama.embedding_length": None}, "llama.embedding_length is missing"),
        ({"llama.feed_forward_length": 64}, "blk.0.ffn_gate.weight has the shape [128, 64]"),
        ({"llama.expert_shared_count": 8}, "llama.expert_shared_count = 8"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count = 8"),
        ({"llama.rope.scaling.type": "dynamic"}, '"dynamic" is not implemented'),
        ({"llama.logit_scale": 0.5}, "llama.logit_scale"),
        ({"tokenizer.ggml.model": "bert"}, '"bert" is not implemented'),
        ({"tokenizer.ggml.pre": "viking"}, '"viking"'),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase = true"),
        ({"someone.note": "harmless", "fork.hadamard_size": 64}, "fork.hadamard_size = 64"),
        ({"tokenizer.ggml.eos_token_id": 9999}, "not one of the 288 tokens"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "2 items for 288 tokens"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, folder, settings, named):
    assert named in refusal(write_gguf(tmp_path / "model.gguf", folder, settings=settings))


def patched(contents, position, layout, value):
    packed = struct.pack(layout, value)
    return contents[:position] + packed + contents[position + len(packed) :]


def with_type(contents, number):
    return patched(contents, contents.index(UP.encode()) + len(UP) + 4 + 16, "<I", number)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda c: c[:-40], "the tensor output_norm.weight ends at byte"),
        (lambda c: c[:1500], "truncated: it has 1500 bytes, and the setting tokenizer.ggml"),
        (lambda c: c[:6], "truncated"),
        (lambda c: b"", "is not a GGUF file"),
        (lambda c: b"<html>" + c, "is not a GGUF file"),
        (lambda c: with_type(c, 250), "has the unknown type 250"),
        (lambda c: with_type(c, 9), "has the type Q8_1"),
        (lambda c: patched(c, 4, ">I", 3), "big-endian"),
        (lambda c: patched(c, 8, "<Q", 1 << 60), "tensors, past npuc's limit of 65536"),
        (lambda c: patched(c, 16, "<Q", 1 << 60), "settings, past npuc's limit of 65536"),
        (lambda c: patched(c, 24, "<Q", 1 << 60), "truncated"),
        (lambda c: patched(c, c.index(b"ggml.tokens") + 19, "<Q", 1 << 40), "items in tokenizer"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, contents, damage, named):
    (tmp_path / "model.gguf").write_bytes(damage(contents))
    message = refusal(tmp_path / "model.gguf")
    assert named in message
    assert "model.gguf" in message


@given(st.lists(st.tuples(st.integers(4, 6500), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_damage_to_the_header_opens_or_is_refused(tmp_path_factory, contents, changes):
    damaged = bytearray(contents)
    for position, byte in changes:
        damaged[position] = byte
    path = tmp_path_factory.mktemp("damaged") / "model.gguf"
    path.write_bytes(damaged)
    try:
        checkpoint = open_checkpoint(path)
        checkpoint.check_values()
    except InputError:
        return
    assert checkpoint.weights["model.norm.weight"].read().shape == (64,)
