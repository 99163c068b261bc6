"""Options, each declared once: as a field with a type, a default and help.

Pipelines' text, flags, Python's keywords, the server's fields and the reference all come from that.
"""

import dataclasses
import enum
import functools
import inspect
import math
import numbers
import operator
import re
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import attrs

from npuc.ir.diagnostics import InputError, unknown_name

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_BARE = re.compile(r"[\w.+/@:-]+")
_NOUNS: dict[Any, str] = {
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    NoneType: "none",
    Mapping: "object",
}
_HOLDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le}
_ALSO_TAKES: dict[Any, Any] = {int: numbers.Integral, float: numbers.Real, Path: (str, PathLike)}


class OptionError(InputError):
    def __init__(self, field: str, *causes: Any) -> None:
        super().__init__(*causes)
        self.field = field


def flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def as_text(value: Any) -> Any:
    """A converter for text that may come as a path, or as a number of bytes."""
    return str(value) if isinstance(value, PathLike | numbers.Integral) else value


def option(
    default: Any,
    help: str,
    *,
    metavar: str | None = None,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    flag: str | None = None,
    converter: Callable[[Any], Any] | None = None,
) -> Any:
    """A field of an attrs class that users may set. Its annotation is its type.

    A `Literal` lists its choices. A tuple makes a flag that can be repeated, and a bool that is
    true by default makes `--no-NAME`. A `converter` runs before the checks.
    """

    def check(options: object, field: "attrs.Attribute[Any]", value: Any) -> None:
        kind: Any = type(options)
        declared(kind)[field.name].check(value)

    more = {"metavar": metavar, "least": least, "above": above, "most": most, "own_flag": flag}
    metadata = {"option": {"help": help, **more}}
    return attrs.field(default=default, validator=check, converter=converter, metadata=metadata)


@attrs.frozen
class Option:
    """A field of a class of options or of a pass, or a parameter of a pipeline's function."""

    field: str
    type: Any
    required: bool
    default: Any = None
    help: str = ""
    metavar: str | None = None
    least: float | None = None
    above: float | None = None
    most: float | None = None
    own_flag: str | None = None

    @property
    def name(self) -> str:
        return self.field.replace("_", "-")

    @property
    def flag(self) -> str:
        return self.own_flag or flag_name("no_" * (self.default is True) + self.field)

    @property
    def is_flag(self) -> bool:
        return bool in _alternatives(self.type)

    @property
    def expects(self) -> str:
        return _describe(self.type)

    @property
    def is_repeated(self) -> bool:
        return _is_list(self.type)

    @property
    def choices(self) -> list[Any] | None:
        return [*choices.values()] if (choices := _choices(self._each)) else None

    @property
    def word_type(self) -> Any:
        """What makes a value of a flag's word."""
        return type(self.choices[0]) if self.choices else self._each

    @property
    def _each(self) -> Any:
        return get_args(self.type)[0] if self.is_repeated else _alternatives(self.type)[0]

    @property
    def bounds(self) -> list[str]:
        return [f"{word} {end}" for word, end in self._ends.items()]

    @property
    def _ends(self) -> dict[str, float]:
        ends = zip(_HOLDS, (self.least, self.above, self.most), strict=True)
        return {word: end for word, end in ends if end is not None}

    def check(self, value: Any) -> None:
        """Of a value from Python or JSON, which may be anything."""
        if not _fits(value, self.type):
            if self.choices:
                error = unknown_name(self.flag, str(value), map(str, self.choices))
                raise OptionError(self.field, *error.diagnostics)
            wanted = self.expects.replace("|", " or ")
            message = f"the option {self.field} must be of the type {wanted}, not {value!r:.200}"
            raise OptionError(self.field, message)
        if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
            raise OptionError(self.field, f"{self.flag} must be a number, not {value}")
        for word, end in self._ends.items() if value is not None else ():
            if not _HOLDS[word](value, end):
                raise OptionError(self.field, f"{self.flag} must be {word} {end}, not {value}")

    def convert(self, words: Sequence[str] | None) -> Any:
        """The value of `name=words`, or of the bare `name`. Raises `ValueError` if it has none."""
        if words is None:
            return True if self.is_flag else _convert((), self.type)
        return _convert(words, self.type)


@functools.lru_cache(maxsize=256)
def options_of(maker: Callable[..., Any]) -> list[Option]:
    """The options of a dataclass, an attrs class or a function."""
    hints = get_type_hints(maker)
    if inspect.isclass(maker) and not (dataclasses.is_dataclass(maker) or attrs.has(maker)):
        hints = get_type_hints(maker.__init__)
    fields = attrs.fields(maker) if inspect.isclass(maker) and attrs.has(maker) else ()
    about = {field.name: field.metadata.get("option", {}) for field in fields}
    return [
        Option(
            name,
            hints.get(name, str),
            part.default is part.empty,
            _default(maker, part),
            **about.get(name, {}),
        )
        for name, part in inspect.signature(maker).parameters.items()
        if part.kind not in (part.VAR_KEYWORD, part.VAR_POSITIONAL)
    ]


@functools.cache
def declared(*kinds: type) -> Mapping[str, Option]:
    """The fields of these classes that were made by `option`."""
    return {each.field: each for kind in kinds for each in options_of(kind) if each.help}


def sort_options(given: Mapping[str, Any], noun: str, *kinds: type) -> list[dict[str, Any]]:
    """A caller's keywords, as those for each class. None stands for the default."""
    for name in given.keys() - declared(*kinds).keys():
        raise unknown_name(noun, name, declared(*kinds))
    return [{n: given[n] for n in declared(kind) if given.get(n) is not None} for kind in kinds]


def _default(maker: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    field = getattr(maker, "__dataclass_fields__", {}).get(parameter.name)
    if field is not None and field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if parameter.default in (parameter.empty, attrs.NOTHING) else parameter.default


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _choices(kind: Any) -> dict[str, Any] | None:
    if get_origin(kind) is Literal:
        return {value_text(choice): choice for choice in get_args(kind)}
    if inspect.isclass(kind) and issubclass(kind, enum.Enum):
        return {value_text(member): member for member in kind}
    return None


def _is_list(kind: Any) -> bool:
    return get_origin(kind) in (tuple, list, Sequence)


def _fits(value: Any, kind: Any) -> bool:
    """NumPy's numbers will do, 0 or 1 for a truth value, and any collection for a tuple."""
    if len(alternatives := _alternatives(kind)) > 1:
        return any(_fits(value, each) for each in alternatives)
    if _is_list(kind):
        is_many = isinstance(value, Collection) and not isinstance(value, str)
        return is_many and all(_fits(item, get_args(kind)[0]) for item in value)
    if kind is bool or get_origin(kind) is Literal:
        return isinstance(value, Hashable) and value in (get_args(kind) or (False, True))
    wanted = _ALSO_TAKES.get(kind) or get_origin(kind) or kind
    return isinstance(value, wanted) and not isinstance(value, bool)


def _convert(words: Sequence[str], kind: Any) -> Any:
    alternatives = _alternatives(kind)
    if len(alternatives) > 1:
        # Text comes after the other types, because anything is text.
        for alternative in sorted(alternatives, key=lambda a: (a is NoneType, a in (str, Path))):
            try:
                return _convert(words, alternative)
            except ValueError:
                continue
        raise ValueError(words)
    if _is_list(kind):
        return tuple(_convert([word], get_args(kind)[0]) for word in words)
    if kind is NoneType and list(words) in ([], ["none"]):
        return None
    (word,) = words
    if (choices := _choices(kind)) is not None and value_text(word) in choices:
        return choices[value_text(word)]
    if kind is bool and word.lower() in _TRUTH:
        return _TRUTH[word.lower()]
    if kind is float and math.isnan(float(word)):
        raise ValueError(word)
    if kind is Path:
        return Path(word).expanduser()
    if kind in (int, float, str):
        return kind(word)
    raise ValueError(word)


def _describe(kind: Any) -> str:
    alternatives = [other for other in _alternatives(kind) if other is not NoneType]
    if alternatives != [kind]:
        return "|".join(map(_describe, alternatives))
    if _is_list(kind):
        return f"{_describe(get_args(kind)[0])},…"
    if kind is bool:
        return "true|false"
    kind = kind if _choices(kind) else get_origin(kind) or kind
    return "|".join(_choices(kind) or [_NOUNS.get(kind, getattr(kind, "__name__", str(kind)))])


def value_text(value: Any) -> str:
    """A value as it is written in a pipeline."""
    if isinstance(value, enum.Enum):
        return value_text(value.value)
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if isinstance(value, tuple | list):
        # With no comma inside a pass, a pipeline can be cut at any of them.
        items = " ".join(map(value_text, value))
        return items if len(value) == 1 else f"[{items}]"
    text = str(value)
    return text if _BARE.fullmatch(text) else '"{}"'.format(re.sub(r'(["\\])', r"\\\1", text))


def call_text(name: str, values: Mapping[str, Any]) -> str:
    # The word `none` could be a file's name, so None is written as no value at all.
    texts = {key: value_text(() if value is None else value) for key, value in values.items()}
    settings = (f"{key.replace('_', '-')}={text}" for key, text in texts.items())
    return f"{name}{{{' '.join(settings)}}}" if values else name
