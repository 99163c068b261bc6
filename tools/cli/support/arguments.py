"""Flags that several commands take, and flags made from options classes."""

import argparse
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn

from npuc.ir.diagnostics import InputError, nearest
from npuc.ir.options import declared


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


def add_dims(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="fix an open size of an ONNX file, as in batch=1; or an input's, as in x=1x3x224x224",
    )


def given_dims(words: list[str]) -> dict[str, int | list[int]]:
    dims: dict[str, int | list[int]] = {}
    for word in (
        each for given in words for each in re.split(r",(?=[^=,]*[^\d\s,=][^=,]*=)", given)
    ):
        name, _, value = (part.strip() for part in word.rpartition("="))
        sizes = re.split(r"\s*[x×,]\s*", value.strip("[]()").lower())
        if not name or not all(size.isdecimal() and int(size) for size in sizes):
            raise InputError(
                f"--dim takes NAME=SIZE, with sizes of 1 or more, not '{word}'",
                help="write, say, --dim batch=1, or --dim image=1x3x224x224",
            )
        dims[name] = int(sizes[0]) if len(sizes) == 1 else [*map(int, sizes)]
    return dims


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def add_flags(
    parser: argparse.ArgumentParser,
    kinds: Iterable[type],
    title: str,
    skip: Collection[str] = (),
    **own: dict[str, Any],
) -> None:
    """A flag for each option of these classes. Those not given stay out of the namespace.

    `own` has arguments for `add_argument`, by an option's name, where its type is not enough.
    """
    group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
    for name, option in declared(*kinds).items():
        settings: dict[str, Any] = {"dest": name, "help": option.help.replace("%", "%%")}
        if option.is_flag:
            actions = {True: "store_false", False: "store_true"}
            settings["action"] = actions.get(option.default, argparse.BooleanOptionalAction)
        else:
            settings |= {"type": option.word_type, "choices": option.choices}
            settings |= {
                "metavar": option.metavar,
                "action": "append" if option.is_repeated else None,
            }
            if option.default not in (None, ()):
                settings["help"] += f" (default {option.default})"
        if name not in skip:
            group.add_argument(option.flag, **settings | own.get(name, {}))


def given_flags(args: argparse.Namespace, kinds: Iterable[type]) -> dict[str, Any]:
    """The flags of `add_flags` that the user gave."""
    given = {name: value for name, value in vars(args).items() if name in declared(*kinds)}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
