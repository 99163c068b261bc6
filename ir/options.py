"""The options of passes and pipelines: from the words that users type to typed values, and back."""

import dataclasses
import enum
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import attrs

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_BARE = re.compile(r"[\w.+/@:-]+")
_NOUNS: dict[Any, str] = {
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    NoneType: "none",
}


@attrs.frozen
class Option:
    """One parameter of a pass's class or a pipeline's function."""

    field: str
    type: Any
    required: bool
    default: Any = None

    @property
    def name(self) -> str:
        return self.field.replace("_", "-")

    @property
    def is_flag(self) -> bool:
        return bool in _alternatives(self.type)

    @property
    def expects(self) -> str:
        return _describe(self.type)

    def convert(self, words: Sequence[str] | None) -> Any:
        """The value of `name=words`, or of the bare `name`. Raises `ValueError` if it has none."""
        if words is None:
            return True if self.is_flag else _convert((), self.type)
        return _convert(words, self.type)


def options_of(maker: Callable[..., Any]) -> list[Option]:
    """The options of a dataclass, an attrs class or a function."""
    hints = get_type_hints(maker)
    if inspect.isclass(maker) and not (dataclasses.is_dataclass(maker) or attrs.has(maker)):
        hints = get_type_hints(maker.__init__)
    return [
        Option(name, hints.get(name, str), part.default is part.empty, _default(maker, part))
        for name, part in inspect.signature(maker).parameters.items()
        if part.kind not in (part.VAR_KEYWORD, part.VAR_POSITIONAL)
    ]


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
    return "|".join(_choices(kind) or [_NOUNS.get(kind, str(kind))])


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
