"""Writes the reference pages for ops and passes from their docstrings.

python -m npuc.tools.opt.pages docs
"""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

from xdsl.ir import Dialect, TypeAttribute

from npuc.ir import registry
from npuc.ir.plugins import NamedPipeline, step_options
from npuc.tools.opt.reference import default_text, documentation, find_step

_NOTICE = "Generated from the docstrings by `python -m npuc.tools.opt.pages docs`."


def pages() -> dict[str, str]:
    """Each page's text by its file name. Plugins are left out."""
    known = registry.Registry()
    dialects = [load() for load in known.dialects().values()]
    sections = {"passes.md": _passes(known.step_names()), "ops.md": _ops(dialects)}
    return {name: "\n\n".join(parts) + "\n" for name, parts in sections.items()}


def _passes(names: list[str]) -> Iterator[str]:
    yield f"# Passes\n\n{_NOTICE}\n[npuc-opt](npuc-opt.md) runs them, and has their syntax."
    yield " · ".join(f"[`{name}`](#{name})" for name in names)
    for name in names:
        step = find_step(name)
        yield f"## {name}"
        if isinstance(step, NamedPipeline):
            yield "A named pipeline."
        yield documentation(step)
        if options := step_options(step):
            cells = ((o.name, o.expects.replace("|", ", "), default_text(o)) for o in options)
            rows = (f"| `{option}` | {takes} | {default} |" for option, takes, default in cells)
            yield "\n".join(["| option | takes | default |", "|---|---|---|", *rows])


def _ops(dialects: list[Dialect]) -> Iterator[str]:
    yield f"# Ops and types\n\n{_NOTICE}\n[Writing IR](writing-ir.md) has their syntax."
    yield " · ".join(f"[`{dialect.name}`](#{dialect.name})" for dialect in dialects)
    for dialect in dialects:
        yield f"## {dialect.name}"
        for attribute in dialect.attributes:
            yield f"### `{'!' if issubclass(attribute, TypeAttribute) else '#'}{attribute.name}`"
            yield inspect.cleandoc(attribute.__doc__ or "")
        for op in sorted(dialect.operations, key=lambda op: op.name):
            yield f"### `{op.name}`"
            yield inspect.cleandoc(op.__doc__ or "")


if __name__ == "__main__":
    for file_name, text in pages().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
