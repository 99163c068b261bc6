"""Help on passes and pipelines, from their docstrings."""

import inspect
import textwrap

from npuc.ir import registry
from npuc.ir.diagnostics import unknown_name
from npuc.ir.options import Option, value_text
from npuc.ir.plugins import NamedPipeline, step_options

_XDSL_SUMMARIES = {
    "canonicalize": "xDSL's own: applies the rewrites that ops declare. `clean-up` has npuc's.",
    "cse": "xDSL's own: merges pure ops that are alike.",
    "dce": "xDSL's own: removes pure ops whose results are unused.",
}


def documentation(step: registry.Step) -> str:
    if step.name in _XDSL_SUMMARIES:
        return _XDSL_SUMMARIES[step.name]
    holder = step.function if isinstance(step, NamedPipeline) else step
    text = inspect.cleandoc(holder.__doc__ or "")
    # A dataclass with no docstring is given its signature as one.
    return "" if text.startswith(f"{getattr(holder, '__name__', '')}(") else text


def default_text(option: Option) -> str:
    return "required" if option.required else value_text(option.default)


def find_step(name: str) -> registry.Step:
    known = registry.current()
    if (step := known.find_step(name)) is None:
        raise unknown_name("pass", name, known.step_names())
    return step


def describe_step(name: str, briefly: bool = False) -> str:
    step = find_step(name)
    text = documentation(step)
    if briefly:
        text = textwrap.fill(text.partition("\n\n")[0], 92)
    options = [
        f"{option.name}=<{option.expects}>  ({'default: ' * (not option.required)}"
        f"{default_text(option)})"
        for option in step_options(step)
    ]
    kind = "a pipeline" if isinstance(step, NamedPipeline) else None
    labels = " from ".join(filter(None, (kind, registry.current().origin(name))))
    body = "\n".join(filter(None, [text, *(f"  {option}" for option in options)]))
    return f"{name}{f'  [{labels}]' if labels else ''}\n{textwrap.indent(body, '    ')}".rstrip()


def list_steps() -> str:
    return "\n".join(describe_step(name, briefly=True) for name in registry.current().step_names())
