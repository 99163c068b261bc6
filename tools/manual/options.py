"""What is written from the options' declarations: their page, and their types for checkers."""

from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from npuc.ir.options import Option, declared, value_text
from npuc.tools.cli.serve import OF_ONE_REPLY
from npuc.tools.compiling.compile import ALL_OPTIONS
from npuc.tools.running.reading import Reading
from npuc.tools.running.settings import Settings
from npuc.tools.serve.requests import Chat


def options_page() -> Iterator[str]:
    yield (
        "Each option is a flag, and a keyword in [Python](python-api.md). A flag that takes a list "
        "can be repeated. In Python, None stands for the default."
    )
    yield "## Compiling\n\nFor [`npuc compile`](../guides/compiling.md) and `npuc.compile`."
    yield _table([], *map(_cells, declared(*ALL_OPTIONS).values()))
    yield (
        "## Generating\n\nFor [`npuc run`](../guides/running.md), `Model.generate` and "
        "`Model.stream`. The last column says how [`npuc serve`](../guides/serving.md) takes each: "
        "as its own flag, or as a request's field of the same name. Before a token is drawn, the "
        "penalties, the temperature, top-k, top-p and min-p apply in that order."
    )
    yield _table(["server"], *([*_cells(o), _served(o)] for o in declared(Settings).values()))
    yield (
        "## Embedding and reranking\n\nFor [`npuc embed` and `npuc rerank`]"
        "(../guides/embeddings.md), `Model.embed` and `Model.rerank`. The server takes each both "
        "as a flag and as a request's field."
    )
    yield _table([], *map(_cells, declared(Reading).values()))


def _table(more: list[str], *rows: list[str]) -> str:
    head = ["flag", "in Python", "takes", "meaning", *more]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _cells(option: Option) -> list[str]:
    flag, keyword, about = option.flag, option.field, option.help
    if option.is_flag and option.default is None:
        flag = f"--[no-]{option.name}"
    elif option.is_flag:
        keyword += f"={not option.default}"
    elif option.default not in (None, ()):
        about += f" (default {value_text(option.default)})"
    takes = option.expects.replace(",…", " list").replace("|", ", ")
    if option.metavar:
        flag += " " + option.metavar.replace("|", "\\|")
    takes = "" if option.is_flag else ", ".join([takes, *option.bounds])
    return [f"`{flag}`", f"`{keyword}`", takes, about]


def _served(option: Option) -> str:
    ways = {
        "flag": option.field not in OF_ONE_REPLY,
        "field": option.field in (*Chat.setting_names, *Chat.model_fields),
    }
    return ", ".join(way for way, is_taken in ways.items() if is_taken)


def typed_flags(notice: str) -> str:
    """The source of `CompileFlags`. Type checkers cannot derive keywords from fields."""
    fields = (f"    {name}: {_hint(each.type)}\n" for name, each in declared(*ALL_OPTIONS).items())
    return f'''"""{notice}"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict


class CompileFlags(TypedDict, total=False):
    """The options of `npuc compile` as keyword arguments, for type checkers and editors."""

{"".join(fields)}'''


def _hint(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return str(kind).removeprefix("typing.").replace("'", '"')
    if get_origin(kind) is tuple:
        return f"Sequence[{_hint(get_args(kind)[0])}]"
    if alternatives := get_args(kind):
        return " | ".join(map(_hint, alternatives))
    return str({"NoneType": "None", "Path": "str | Path"}.get(kind.__name__, kind.__name__))
