import json

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.tokenizers import chat
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from tests.checkpoints import CHAT_TEMPLATE, byte_symbols, write_checkpoint, write_json
from tests.importers.record import write_with_tokenizer

HELLO = [{"role": "user", "content": "{{ 7 * 7 }} é"}]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    return {
        "bytes": open_checkpoint(write_checkpoint(folder / "bytes", "llama3")).tokenizer,
        "pieces": open_checkpoint(write_with_tokenizer(folder, "sentencepiece")).tokenizer,
    }


def test_a_chat_follows_the_template_and_adds_no_second_start(tokenizers):
    tokenizer = tokenizers["bytes"]
    assert tokenizer.encode("hi") == [256, *b"hi"]
    expected = [257, *"user: {{ 7 * 7 }} é".encode(), 258, 257, *b"assistant:"]
    assert tokenizer.encode_chat(HELLO) == expected


@pytest.mark.parametrize("name", ["bytes", "pieces"])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd▁"), max_size=20))
def test_streaming_gives_the_text_in_whole_characters(tokenizers, name, text):
    tokenizer = tokenizers[name]
    assert "".join(tokenizer.decode_stream(tokenizer.encode(text))) == text


def test_streaming_keeps_the_space_after_a_prompt_and_survives_stray_bytes(tokenizers):
    tokenizer = tokenizers["pieces"]
    prompt, reply = tokenizer.encode("on"), tokenizer.encode("the phone", add_special_tokens=False)
    assert "".join(tokenizer.decode_stream(reply, prompt)) == " the phone"
    assert list(tokenizers["bytes"].decode_stream([97, 0xFF, 98, 287, 0xC3])) == ["a", "�b", "�"]


def test_a_saved_truncation_does_not_cut_prompts(tokenizers):
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    definition = json.loads(tokenizers["bytes"].definition) | {"truncation": truncation}
    assert Tokenizer(json.dumps(definition)).encode("abcdefg") == [256, *b"abcdefg"]


def test_survives_a_folder_and_a_blob(tokenizers, tmp_path):
    tokenizer = tokenizers["bytes"]
    tokenizer.save(tmp_path)
    assert Tokenizer.load(tmp_path) == tokenizer == Tokenizer.from_blob(tokenizer.to_blob())
    (tmp_path / "tokenizer.json").write_text(tokenizer.definition[:500])
    with pytest.raises(InputError, match=r"tokenizer\.json is damaged"):
        Tokenizer.load(tmp_path).encode("a")


def test_reads_templates_and_tokens_wherever_transformers_puts_them(tmp_path):
    folder = write_checkpoint(tmp_path)
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": CHAT_TEMPLATE}]
    write_json(folder / "tokenizer_config.json", {"chat_template": named})
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "<|end|>"}})
    write_json(folder / "generation_config.json", {"eos_token_id": [10, 257]})
    tokenizer = open_checkpoint(folder).tokenizer
    assert (tokenizer.chat_template, tokenizer.stop_tokens) == (CHAT_TEMPLATE, {10, 257, 258})
    template = "{% generation %}{{ messages[0] | tojson }}{% endgeneration %}"
    (folder / "chat_template.jinja").write_text(template)
    rendered = open_checkpoint(folder).tokenizer.render_chats([HELLO])
    assert rendered == [json.dumps(HELLO[0], ensure_ascii=False)]


def test_reads_a_vocabulary_and_merges_with_no_tokenizer_json(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen2")
    (folder / "tokenizer.json").unlink()
    write_json(folder / "vocab.json", {s: n for n, s in enumerate([*byte_symbols(), "Ġa", "12"])})
    (folder / "merges.txt").write_text("#version: 0.2\nĠ a\n1 2\n", encoding="utf-8")
    added = {"258": {"content": "<|end|>", "special": True}}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    write_json(folder / "tokenizer_config.json", settings)
    # Qwen cuts numbers into digits, so the merge of 1 and 2 never applies.
    assert open_checkpoint(folder).tokenizer.encode("b a12<|end|>") == [98, 256, 49, 50, 258]


def test_no_tokenizer_and_no_template_are_said_plainly(tmp_path):
    folder = write_checkpoint(tmp_path)
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(InputError, match=r"(?s)no chat template.*--raw"):
        open_checkpoint(folder).tokenizer.encode_chat(HELLO)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        open_checkpoint(folder).require_tokenizer()
    (folder / "tokenizer.model").write_bytes(b"\x0a\xff\xff")
    with pytest.raises(InputError, match=r"tokenizer\.model is damaged"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "forbids the attribute '__init__'"),
        ("{{ messages.__class__ }}", "forbids the attribute '__class__'"),
        ("{{ messages.append(1) }}", "forbids the attribute 'append'"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'a' * 10**10 }}", "limit of 1024 MiB"),
        ("{{ 'a' * 10**7 }}", "limit of 1048576 characters"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "stopped",
        ),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% if %}", "line 2"),
    ],
)
def test_a_template_cannot_leave_its_sandbox(tokenizers, monkeypatch, template, named):
    monkeypatch.setattr(chat, "_CPU_SECONDS", 1)
    with pytest.raises(InputError, match=named):
        attrs.evolve(tokenizers["bytes"], chat_template=template).encode_chat(HELLO)


@pytest.mark.parametrize("family", ["llama", "llama3"], ids=["adding none", "adding one"])
@pytest.mark.parametrize("starts", [True, False])
def test_add_bos_token_overrules_the_tokenizers_own_file(tmp_path, family, starts):
    path = write_checkpoint(tmp_path, family) / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"add_bos_token": starts})
    tokenizer = open_checkpoint(tmp_path).tokenizer
    assert tokenizer.encode("hi") == [*[256] * starts, *b"hi"]
    assert 256 not in tokenizer.encode_chat(HELLO)
