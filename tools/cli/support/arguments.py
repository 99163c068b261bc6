"""Flags that several commands take, and flags made from options classes."""

import argparse
import json
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from npuc.ir.diagnostics import InputError, nearest
from npuc.passes.flags import flag_name, flags_of


class Parser(argparse.ArgumentParser):
    """Reports mistakes as every other error is, with the nearest flag or choice."""

    _extend: Callable[[argparse.ArgumentParser], None] | None = None

    def on_unknown_flags(self, extend: Callable[[argparse.ArgumentParser], None]) -> None:
        """Have `extend` add flags that are slow to import, only if the others are not enough."""
        self._extend = extend

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags = {word.partition("=")[0] for word in args or () if word.startswith("-")}
        if self._extend and (
            flags - self._option_string_actions.keys() or flags & {"-h", "--help"}
        ):
            self._extend(self)
        return super().parse_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        mistyped = re.match(
            r"unrecognized arguments:.*? (--[\w-]+)|.*invalid choice: '(.*?)'", message
        )
        choices = (str(choice) for action in self._actions for choice in action.choices or ())
        known = [*self._option_string_actions, *choices]
        match = mistyped and nearest(mistyped[1] or mistyped[2], known)
        raise InputError(
            message, help=f"did you mean '{match}'?" if match else f"see `{self.prog} --help`"
        )


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="json prints one document"
    )


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def add_flags(
    parser: argparse.ArgumentParser, kinds: Iterable[type], title: str, skip: Iterable[str] = ()
) -> None:
    """A flag for each field of these options classes. Those not given stay out of the namespace."""
    group = parser.add_argument_group(title)
    fields = {name: field for kind in kinds for name, field in flags_of(kind).items()}
    for name, field in fields.items():
        if name in skip:
            continue
        kind, about = _without_none(field.type), field.metadata["help"].replace("%", "%%")
        settings: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": about}
        if kind is bool and field.default is True:
            group.add_argument(flag_name(f"no_{name}"), action="store_false", **settings)
        elif kind is bool:
            action = argparse.BooleanOptionalAction if field.default is None else "store_true"
            group.add_argument(flag_name(name), action=action, **settings)
        else:
            if typing.get_origin(kind) is tuple:
                kind, settings["action"] = typing.get_args(kind)[0], "append"
            elif field.default is not None:
                settings["help"] += f" (default {field.default})"
            choices, metavar = field.metadata["choices"], field.metadata["metavar"]
            group.add_argument(
                flag_name(name), type=kind, choices=choices, metavar=metavar, **settings
            )


def given_flags(args: argparse.Namespace, kinds: Iterable[type]) -> dict[str, Any]:
    """The flags of `add_flags` that the user gave."""
    names = {name for kind in kinds for name in flags_of(kind)}
    given = {name: value for name, value in vars(args).items() if name in names}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return next(kind for kind in typing.get_args(annotation) if kind is not types.NoneType)
    return annotation
