"""Chat templates that write tool calls in each family's way, and tools to call."""

import json

import attrs

from npuc.runtime.decoding import Record
from npuc.tools.running.prompts import encode_prompt
from npuc.tools.running.reply import Reply
from npuc.tools.running.settings import Settings
from tests.checkpoints import write_checkpoint, write_json

_CHAT = (
    "{% if tools %}<|turn|>tools: {{ tools | map(attribute='function.name') | join(' ') }}"
    "{{ eos_token }}{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}"
    "{% if message.tool_calls %}"
    "{% set calls = message.tool_calls | map(attribute='function') | list %}"
    "CALLS{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:"
    "{% if enable_thinking is false %}(no thought){% endif %}{% endif %}"
)
_OBJECT = '{"name": "{{ c.name }}", "KEY": {{ c.arguments | tojson }}}'
_CALLS = {
    "hermes": "{% for c in calls %}{{ '' if loop.first else '\\n' }}<tool_call>\n"
    + _OBJECT.replace("KEY", "arguments")
    + "\n</tool_call>{% endfor %}",
    "bare": "{% if calls | length > 1 %}{{ raise_exception('one at a time') }}{% endif %}"
    "{% set c = calls[0] %}" + _OBJECT.replace("KEY", "parameters"),
    "list": "<|begin|>[{% for c in calls %}{{ '' if loop.first else ', ' }}"
    + _OBJECT.replace("KEY", "arguments")
    + "{% endfor %}]",
    "named": "{% for c in calls %}[CALL]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}",
    "xml": "{% for c in calls %}<call>\n<function={{ c.name }}>\n"
    "{% for key, value in c.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</call>{% endfor %}",
    "python": "<|begin|>[{% for c in calls %}{{ '' if loop.first else ', ' }}{{ c.name }}("
    "{% for key, value in c.arguments | items %}{{ '' if loop.first else ', ' }}"
    "{{ key }}={{ value | tojson if value is string else value }}{% endfor %})"
    "{% endfor %}]</calls>",
    "tagged": "{% for c in calls %}<call>call:{{ c.name }}{{ '{' }}"
    "{% for key, value in c.arguments | items %}{{ '' if loop.first else ',' }}{{ key }}:"
    "{{ '<|begin|>' + value + '<|begin|>' if value is string else value | tojson }}{% endfor %}"
    "}</call>{% endfor %}",
    "nested": "{% macro put(v) %}{% if v is string %}<|begin|>{{ v }}<|begin|>"
    "{% elif v is mapping %}{{ '{' }}{% for key, each in v | items %}"
    "{{ '' if loop.first else ',' }}{{ key }}:{{ put(each) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for each in v %}{{ '' if loop.first else ',' }}{{ put(each) }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% for c in calls %}<call>call:{{ c.name }}{{ put(c.arguments) }}</call>{% endfor %}",
}
TEMPLATES = {name: _CHAT.replace("CALLS", calls) for name, calls in _CALLS.items()}

QUESTION = {"role": "user", "content": "Rain?"}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "unit": {"enum": ["celsius", "fahrenheit"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "hourly": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time", "description": "The time now."}},
]


def write_assistant(folder, template=TEMPLATES["hermes"]):
    settings = write_checkpoint(folder) / "tokenizer_config.json"
    write_json(settings, json.loads(settings.read_text()) | {"chat_template": template})
    return folder


def speaking(loaded, template):
    model, tokenizer = loaded
    model.tokenizer = attrs.evolve(tokenizer, chat_template=template)
    return model


def written(model, calls, text=""):
    """The tokens of a reply with these calls, as the model's template writes it."""
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    answer = {"role": "assistant", "content": text, "tool_calls": made}
    before = model.tokenizer.encode_chat([QUESTION])
    return model.tokenizer.encode_chat([QUESTION, answer], reply=False)[len(before) : -1]


def reply_of(model, tokens, **settings):
    """What a model's reply would be, if it chose these tokens and then stopped."""
    settings, tokens = Settings(**settings), [*tokens, min(model.tokenizer.stop_tokens)]
    prompt = encode_prompt([QUESTION], model.tokenizer, settings, 512)
    source, record = (token for token in tokens), Record(tokens=tokens, stop="stop_token")
    return Reply(source, record, model.tokenizer, prompt, settings)
