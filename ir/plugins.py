"""What a plugin can define, and how its definitions are found in its module."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import attrs
from xdsl.ir import Dialect
from xdsl.passes import ModulePass

from npuc.ir.diagnostics import Diagnostic, Excerpt, InputError, NpucError
from npuc.ir.options import Option, options_of


@attrs.frozen
class NamedPipeline:
    """A name that stands for other passes: `NamedPipeline("tidy", lambda: "cse,dce")`.

    The function's parameters are the pipeline's options. If its one parameter is a dataclass or an
    attrs class, that class's fields are. Its docstring is the pipeline's help.
    """

    name: str
    function: Callable[..., str]

    @property
    def options(self) -> list[Option]:
        return options_of(self._options_class or self.function)

    def text(self, **options: Any) -> str:
        kind = self._options_class
        return self.function(kind(**options)) if kind else self.function(**options)

    @property
    def _options_class(self) -> type | None:
        kinds = [option.type for option in options_of(self.function)]
        is_record = len(kinds) == 1 and (dataclasses.is_dataclass(kinds[0]) or attrs.has(kinds[0]))
        return kinds[0] if is_record else None


@attrs.frozen
class Importer:
    """A source of models. `accepts` says whether a file or folder is its kind, and must be quick.

    `load` gives a `Checkpoint`, from which npuc builds the IR, or a module with `@forward`.
    A module gets the tokenizer that lies beside the model, unless `load` gives one in a pair.
    """

    name: str
    accepts: Callable[[Path], bool]
    load: Callable[[Path], Any]


class Extension(Protocol):
    """A class or an object of a kind that a later layer defines, such as a lowering."""

    @property
    def name(self) -> str: ...

    @property
    def plugin_kind(self) -> str: ...


Definition: TypeAlias = type[ModulePass] | NamedPipeline | Dialect | Importer | Extension

# A pipeline is named wherever a pass is, so the two share their names.
_INSTANCES = {NamedPipeline: "pass", Dialect: "dialect", Importer: "importer"}


def kind_of(value: object) -> str | None:
    """The kind of definition that `value` is, if it is one."""
    if not isinstance(getattr(value, "name", None), str):
        return None
    if inspect.isclass(value) and issubclass(value, ModulePass):
        return "pass"
    kinds = (kind for base, kind in _INSTANCES.items() if isinstance(value, base))
    return next(kinds, getattr(value, "plugin_kind", None))


def definitions_in(module: ModuleType) -> Iterator[Definition]:
    """What the module defines, or imports from its own package."""
    package = module.__name__.partition(".")[0]
    found = {id(value): value for value in vars(module).values() if kind_of(value)}
    return (value for value in found.values() if _belongs_to(value, package))


def _belongs_to(definition: Definition, package: str) -> bool:
    if isinstance(definition, NamedPipeline):
        return not definition.function.__module__.startswith("npuc.")
    if not isinstance(definition, type | Dialect):
        return True
    classes: list[Any] = [definition]
    if isinstance(definition, Dialect):
        classes = [*definition.operations, *definition.attributes]
    return any(member.__module__.partition(".")[0] == package for member in classes)


def step_options(step: type[ModulePass] | NamedPipeline) -> list[Option]:
    return step.options if isinstance(step, NamedPipeline) else options_of(step)


def crash_error(headline: str, error: BaseException) -> InputError:
    """An unforeseen exception as a diagnostic that points at the line of Python to look at."""
    reason = (str(error).strip().splitlines() or [""])[0][:300]
    place = excerpt = None
    if isinstance(error, SyntaxError) and error.filename:
        reason, place = error.msg, f"{error.filename}:{error.lineno}"
        excerpt = Excerpt((error.text or "").rstrip(), max(0, (error.offset or 1) - 1))
    elif frame := _culprit(traceback.extract_tb(error.__traceback__)):
        place = f"{frame.filename}:{frame.lineno}, in {frame.name}"
        excerpt = Excerpt(frame.line, 0, len(frame.line)) if frame.line else None
    message = f"{headline}: {type(error).__name__}{f': {reason}' if reason else ''}"
    return InputError(Diagnostic(message, place=place, excerpt=excerpt))


@contextmanager
def blaming(headline: str) -> Iterator[None]:
    """For calling what may be a plugin's code: an unforeseen exception becomes a `crash_error`."""
    try:
        yield
    except NpucError:
        raise
    except Exception as error:
        raise crash_error(headline, error) from error


def _culprit(frames: traceback.StackSummary) -> traceback.FrameSummary | None:
    """The innermost frame of a plugin, or failing that of npuc, rather than of a library."""
    libraries = [sys.modules[name].__path__[0] for name in ("xdsl", "numpy") if name in sys.modules]
    standard = Path(inspect.__file__).parent
    ours = str(Path(__file__).parent)

    def is_foreign(frame: traceback.FrameSummary) -> bool:
        file = frame.filename
        in_standard = file.startswith(str(standard)) and "site-packages" not in file
        return in_standard or file.startswith(("<", ours, *libraries))

    return next((frame for frame in reversed(frames) if not is_foreign(frame)), None) or (
        frames[-1] if frames else None
    )
