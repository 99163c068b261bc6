"""What runs in the process that renders chat templates.

Jinja's sandbox keeps a template away from Python's objects and from files. The limits on this
process keep it from looping or filling memory. It imports nothing of npuc, to start quickly.
"""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_ADDED_CHARACTERS = 1 << 20


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # Jinja would print nothing for it, and the prompt would be silently wrong.
        raise SecurityError(f"the sandbox forbids the attribute '{attribute}'")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which the models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def environment() -> ImmutableSandboxedEnvironment:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse)
    return sandbox


@functools.lru_cache(maxsize=1)
def _compiled(template: str) -> Template:
    return environment().from_string(template)


def render(
    template: str, each: list[dict[str, Any]], date: str | None, memory: int
) -> list[str] | str:
    """The texts, or why there are none."""
    try:
        return [_render(template, variables, date) for variables in each]
    except TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    except MemoryError:
        return f"it needs more than the limit of {memory >> 20} MiB"
    except Exception as error:
        return " ".join(str(error).split())[:500] or type(error).__name__


def _render(template: str, variables: dict[str, Any], date: str | None) -> str:
    now = datetime.fromisoformat(date) if date else datetime.now()
    usual = {"tools": None, "documents": None, "strftime_now": now.strftime}
    text = _compiled(template).render(usual | variables)
    if len(text) > 2 * len(json.dumps(variables)) + _MOST_ADDED_CHARACTERS:
        _refuse(f"it adds more than the limit of {_MOST_ADDED_CHARACTERS} characters")
    return text
