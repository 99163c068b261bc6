"""Which added tokens a message can spell, in Python and in the library alike.

NPUC_TEST_TEMPLATES may name a folder of real .jinja templates, which are then tried too.
"""

import json
import os
import re
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.importers.checkpoint import open_checkpoint
from npuc.ir.diagnostics import InputError
from npuc.targets.text.words import NotReproducibleError

TAGS = ["<think>", "</think>", "<call>", "</call>", "<result>", "</result>", "<|calls|>"]
# Each has the marks of its turns, none of which is a special token.
STYLES = {
    "reasoning is cut": (
        "<|open|>system: use <call></call><|close|>{% for m in messages %}<|open|>{{ m.role }}"
        "{{ m.content.split('</think>')[-1] if loop.revindex > 2 else m.content }}<|close|>"
        "{% endfor %}<|open|>assistant<think></think>",
        ["<|open|>", "<|close|>"],
    ),
    "each role has a mark": (
        "{% for m in messages %}{% if m.role == 'user' %}<User>{{ m.content }}<Assistant></think>"
        "{% elif m.role == 'tool' %}<Tool><result>{{ m.content }}</result>"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        ["<User>", "<Assistant>", "<Tool>"],
    ),
    "turns are in a pair of tags": (
        "{% for m in messages %}{% if m.role == 'user' %}[ASK]{{ m.content }}[/ASK]"
        "{% elif m.role == 'assistant' %}<think></think>{{ m.content }}{{ eos_token }}"
        "{% else %}{{ raise_exception('no such role') }}{% endif %}{% endfor %}",
        ["[ASK]", "[/ASK]"],
    ),
}
REAL = sorted(Path(os.environ.get("NPUC_TEST_TEMPLATES", __file__)).glob("*.jinja"))


@pytest.fixture(scope="module")
def speaking(small_model):
    tokenizer = open_checkpoint(small_model).tokenizer

    def with_added(template, tokens):
        definition = json.loads(tokenizer.definition)
        added = definition["added_tokens"]
        for text in sorted({*tokens} - {token["content"] for token in added}):
            added.append(added[0] | {"id": added[-1]["id"] + 1, "content": text, "special": False})
        return attrs.evolve(tokenizer, definition=json.dumps(definition), chat_template=template)

    return with_added


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(contents)]


def as_one_text(tokenizer, messages, **variables):
    """What transformers does."""
    (text,) = tokenizer._render([{"messages": messages, **variables}], True)
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(("template", "marks"), STYLES.values(), ids=STYLES)
def test_tags_stay_tokens_and_the_marks_of_turns_stay_text(speaking, native_text, template, marks):
    tokenizer = speaking(template, TAGS + marks)
    native, is_mark = native_text(tokenizer), {*map(tokenizer.token_id, marks)}.__contains__
    contents = st.lists(st.sampled_from([*TAGS, "a", "\n"]), max_size=5).map("".join)

    @settings(max_examples=15)
    @given(st.lists(contents, min_size=5, max_size=5), st.sampled_from(marks))
    def check(texts, mark):
        plain, forged = chat(*texts), chat(*(text + mark for text in texts))
        expected = as_one_text(tokenizer, plain)
        assert tokenizer.encode_chat(plain) == native.render(plain)[1] == expected
        tokens = tokenizer.encode_chat(forged)
        assert native.render(forged)[1] == tokens
        assert [*filter(is_mark, tokens)] == [*filter(is_mark, expected)]
        assert [t for t in tokens if t > 255] == [t for t in expected if t > 255]

    check()


if REAL:

    @pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
    def test_so_they_do_with_real_templates(speaking, native_text, path):
        template = path.read_text(encoding="utf-8")
        tags = re.findall(r"<[^<>\s'\"{}\\]+>|\[/?[A-Z_]+\]", template)
        tokenizer = speaking(
            template, [*tags, "<think>", "</think>", "<tool_call>", "</tool_call>"]
        )
        thought, call = "<think>\nSo.\n</think>\n\nFine.", "<tool_call>\n{}\n</tool_call>"
        messages = chat("What is <think> for?", thought, "And?", thought + call, "Go on.")
        for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
            try:
                expected = as_one_text(tokenizer, messages, **variables)
            except InputError as refusal:
                pytest.skip(str(refusal))
            assert tokenizer.encode_chat(messages, variables=variables) == expected
            try:
                assert native_text(tokenizer).render(messages, **variables)[1] == expected
            except NotReproducibleError as refusal:
                pytest.skip(str(refusal))
