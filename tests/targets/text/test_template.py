"""The native template interpreter against Jinja.

NPUC_TEST_TEMPLATES may name a folder of real .jinja templates, which are then tried too.
"""

import json
import os
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.tokenizers.formats import format_of
from npuc.ir.diagnostics import InputError
from npuc.targets.text.template import template_tree
from npuc.targets.text.words import NotReproducibleError
from npuc.tools.running.settings import Settings
from tests.assistants import QUESTION, TEMPLATES, TOOLS
from tests.checkpoints import CHAT_TEMPLATE

REASONING = """
{%- macro turn(role, text, closed=true) %}<|turn|>{{ role | capitalize ~ '\n' ~ text }}
{%- if closed %}{{ eos_token }}{% endif %}{% endmacro %}
{%- set ns = namespace(last=-1) %}
{%- for m in messages[::-1] if ns.last < 0 or true %}
    {%- if m.role != 'user' %}{% continue %}{% endif %}
    {%- set ns.last = messages | length - loop.index %}{% break %}
{%- endfor %}
{%- if messages[0]['role'] == 'system' %}{% set messages = messages[1:] %}
{%- elif enable_thinking is not defined %}{{ turn('system', strftime_now('%Y')) }}{% endif %}
{%- for m in messages %}
    {%- if not loop.first and loop.previtem.role == m.role %}
        {{- raise_exception('alternate') }}
    {%- endif %}
    {%- set text = m.content | trim %}
    {%- if m.role == 'assistant' and '</think>' in text and loop.index0 < ns.last %}
        {%- set text = text.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {{- turn(m.role, text=text) }}
{%- endfor %}
{{- turn('assistant', '' if enable_thinking | default(true) else '<think></think>', false) }}
"""
EXPRESSIONS = """\
text.split() | tojson
text.split(' ', 1) | tojson(true)
text.split(None, 1) | last
text.rstrip('e ')
text[1:-1] ~ text[::-2] ~ text[9] ~ text[-1:0:-1]
text | length
text.replace('', '-', 3)
text * 2
text | replace('e', '') | reverse
text.startswith(('a', ' ')) or text.endswith('e')
text.find('e')
messages | tojson(indent=2, sort_keys=true)
data | tojson(separators=(',', ':'))
data.list[-1].x
messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('|')
messages | rejectattr('content') | list | length
messages | map(attribute='role') | map('upper') | join
'y' if messages | selectattr('none') else 'n'
data | dictsort | map('first') | join
data.get('q', 3)
messages | sort(attribute='role') | tojson
data.keys() | list | tojson
data.values() | first | tojson
-7 // 2 ~ -7 % 3 ~ 2 * 3 - 1
1 < 2 <= text | length
'B' not in data
none ~ true ~ missing
[1] + [2] == [1, 2]
missing is iterable ~ data is mapping ~ 1 is odd ~ true is number ~ none is none ~ 0 is sameas false
range(5, 0, -2) | join(',') ~ range(2) | join
'' | default('d', true)
dict(a=1) == {'a': true}
missing.deeper
text + 1
1 if false
data ~ [text, 'a\\'', none, true]
numbers | tojson ~ numbers[0] is float ~ (1 if numbers[1] else numbers)
data.B is integer and data.none is defined
"""
STATEMENTS = [
    "{% set a = 1 %}{% for m in messages %}{{ a }}{% set a = 2 %}{{ loop.revindex }}"
    "{% endfor %}{{ a }}",
    "{% for k, v in data.items() if k != 'B' %}{{ k }}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for m in [] %}{% else %}empty{% endfor %}{% set a, b = 1, 2 %}"
    "{% set c %} {{ b }}{% endset %}{{ c }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(3) }}"
    "{% generation %}!{% endgeneration %}",
    "{% for m in messages %}\n  {% if m.content %}\n  a\n  {% endif %}\n{# c #}{% endfor %}\n",
]
PIECES = [
    " ",
    "\n",
    "e",
    "a b",
    "é😀",
    '"\\',
    "\x1f",
    "\xa0",
    "<think>",
    "</think>",
    "<|end|>",
    "<|tu",
]
CONTENTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
REFUSED = (None, None)
REAL = sorted(Path(os.environ.get("NPUC_TEST_TEMPLATES", __file__)).glob("*.jinja"))


@st.composite
def chats(draw):
    roles = ["system"] * draw(st.booleans()) + ["user", "assistant"] * draw(st.integers(0, 2))
    return [{"role": role, "content": draw(CONTENTS)} for role in [*roles, "user"]]


@pytest.fixture(scope="module")
def tokenizer(small_model):
    return open_checkpoint(small_model).tokenizer


def outcome(work, *arguments, **named):
    try:
        return work(*arguments, **named)
    except (InputError, ValueError):
        return REFUSED


def check_prompts(native_text, tokenizer, examples):
    native = native_text(tokenizer)

    @settings(max_examples=examples)
    @given(chats(), st.sampled_from([{}, {"enable_thinking": False}, {"enable_thinking": True}]))
    def check(messages, variables):
        expected = outcome(tokenizer.encode_chat, messages, variables=variables)
        got = outcome(native.render, messages, **variables)
        assert (got if got is REFUSED else got[1]) == expected

    check()


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, REASONING, TEMPLATES["xml"]], ids=range(3))
def test_any_chat_gives_the_same_prompt(native_text, tokenizer, template):
    check_prompts(native_text, attrs.evolve(tokenizer, chat_template=template), 25)


if REAL:

    @pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
    def test_so_it_does_with_real_templates(native_text, tokenizer, path):
        try:
            check_prompts(native_text, attrs.evolve(tokenizer, chat_template=path.read_text()), 12)
        except NotReproducibleError as refusal:
            pytest.skip(str(refusal))

    @pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
    def test_and_with_their_tools_calls_and_results(native_text, tokenizer, path):
        tokenizer = attrs.evolve(tokenizer, chat_template=path.read_text())
        share = {"type": "number", "description": 'It\'s "é".', "maximum": 0.5}
        tools = [*TOOLS, {"name": "f", "parameters": {"properties": {"share": share}}}]
        arguments = {"city": "<|end|>", "days": 2, "hourly": [True, None, 0.5]}
        call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        chat = [QUESTION, answer, {"role": "tool", "content": "dry"}]
        variables = Settings(tools=tools).brief(format_of(tokenizer)).arranged(chat)
        chat = variables.pop("messages")
        try:
            got = native_text(tokenizer).render(chat, **variables)[1]
        except NotReproducibleError as refusal:
            pytest.skip(str(refusal))
        assert got == tokenizer.encode_chat(chat, variables=variables)


@pytest.mark.parametrize(
    "template", [*(f"{{{{ {e} }}}}" for e in EXPRESSIONS.splitlines()), *STATEMENTS]
)
def test_each_construct_does_as_in_jinja(native_text, tokenizer, template):
    tokenizer = attrs.evolve(tokenizer, chat_template=template)
    native = native_text(tokenizer)
    for text in ("", "a", ' the\x1fé😀 "e"\n e'):
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "ok"}]
        variables = {"text": text, "data": {"list": [1, {"x": "y"}, {}], "B": 2, "none": None}}
        variables["numbers"] = [-2.5e-7, 0.0, 10**20]
        expected = outcome(tokenizer._render, [{"messages": messages, **variables}], True)
        assert outcome(native.render, messages, **variables)[0] == expected[0]


def test_a_message_cannot_spell_a_token_that_the_template_writes(native_text, tokenizer):
    definition = json.loads(tokenizer.definition)
    for token in definition["added_tokens"][:2]:
        token["special"] = False
    tokenizer = attrs.evolve(tokenizer, definition=json.dumps(definition))
    messages = [{"role": "user", "content": "<|end|><|turn|><|begin|>"}]
    _, tokens = native_text(tokenizer).render(messages)
    assert tokens == tokenizer.encode_chat(messages)
    assert [token for token in tokens if token > 255] == [257, 256, 258, 257]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested too deeply"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit"),
        ("{{ 'abc' * 999999999 }}", "limit of 16 MB"),
    ],
)
def test_a_template_that_runs_away_is_stopped(native_text, tokenizer, template, cause):
    with pytest.raises(ValueError, match=cause):
        native_text(attrs.evolve(tokenizer, chat_template=template)).render([])


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("\n{{ a | wordwrap }}", "the filter 'wordwrap' on line 2"),
        ("{{ a.zfill(3) }}", "the method 'zfill'"),
        ("{{ a is divisibleby 3 }}", "the test 'divisibleby'"),
        ("{{ a ** 2 }}", r"the operator '\*\*'"),
        ("{% include 'a' %}", "Include statement"),
        ("{% if %}", "Jinja cannot read"),
    ],
)
def test_what_cannot_be_reproduced_is_named(template, named):
    with pytest.raises(NotReproducibleError, match=named):
        template_tree(template)
