"""The process that renders chat templates: a request on standard input, the texts on output.

Jinja's sandbox keeps a template away from Python's objects and from files. The limits on this
process keep it from looping or filling memory. It imports nothing of npuc, to start quickly.
"""

import json
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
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


def _render(request: dict[str, Any]) -> list[str]:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
    template = sandbox.from_string(request["template"])
    texts = []
    for messages in request["chats"]:
        text = template.render(request["variables"], messages=messages, tools=None, documents=None)
        if len(text) > 2 * len(json.dumps(messages)) + _MOST_ADDED_CHARACTERS:
            _refuse(f"it adds more than the limit of {_MOST_ADDED_CHARACTERS} characters")
        texts.append(text)
    return texts


def _limit_resources(cpu_seconds: int, memory: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = memory
    for kind, wanted in limits.items():
        _, ceiling = resource.getrlimit(kind)
        limit = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(kind, (limit, limit))


def main() -> None:
    request = json.load(sys.stdin)
    _limit_resources(request["cpu_seconds"], request["memory"])
    try:
        json.dump(_render(request), sys.stdout)
    except TemplateSyntaxError as error:
        sys.exit(f"line {error.lineno}: {error.message}")
    except MemoryError:
        sys.exit(f"it needs more than the limit of {request['memory'] >> 20} MiB")
    except Exception as error:
        sys.exit(" ".join(str(error).split())[:500] or type(error).__name__)


if __name__ == "__main__":
    main()
