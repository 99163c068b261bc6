"""The flags that say how to generate, which `run`, `deploy` and `serve` share."""

import argparse
import functools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from npuc.ir.diagnostics import InputError
from npuc.ir.files import read_text
from npuc.targets.bundle.adapters import SUFFIX
from npuc.tools.cli.support.arguments import add_flags, given_flags
from npuc.tools.cli.support.streams import text_argument
from npuc.tools.running.settings import Settings


def add_place_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--serial", help="the phone for --on adb, if adb sees several")
    parser.add_argument("--threads", type=int, metavar="N", help="for the CPU's kernels")


def add_setting_arguments(parser: argparse.ArgumentParser, skip: Collection[str]) -> None:
    add_place_arguments(parser)
    add_flags(
        parser,
        [Settings],
        "generating",
        skip,
        stop={"type": text_argument},
        template_variables={"type": _variable, "action": "append"},
        logit_bias={"type": _bias, "action": "append"},
        tools={"type": _json, "action": None},
        json_schema={"type": _json},
    )


def add_adapters_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    """For a command that takes several, in place of the setting `adapter`."""
    parser.add_argument(
        "--adapter",
        dest="adapters",
        action="append",
        default=[],
        type=functools.partial(named, suffix=SUFFIX),
        metavar="[NAME=]PATH",
        help=f"a file from `npuc adapt`, or a PEFT folder, {purpose}; may be repeated",
    )


def named(word: str, suffix: str = "") -> tuple[str, str]:
    """A thing is called as its folder or its file is, unless it is given as NAME=PATH."""
    name, _, source = word.partition("=")
    if name and source and not Path(word).expanduser().exists():
        return name, source
    return Path(word).expanduser().resolve().name.removesuffix(suffix), word


def add_reply_arguments(
    parser: argparse.ArgumentParser, prompt_help: str, skip: Collection[str] = ()
) -> None:
    add = functools.partial(parser.add_argument, type=text_argument, metavar="TEXT")
    add("--prompt", help=prompt_help)
    add("--system", help="a system message, in place of the template's own")
    add_setting_arguments(parser, skip)
    parser.set_defaults(raw=False)


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Settings` that the flags give, checked."""
    settings = given_flags(args, [Settings])
    for name in settings.keys() & {"template_variables", "logit_bias"}:
        settings[name] = dict(settings[name])
    if Settings.of(settings).raw and args.system is not None:
        raise InputError("--system is part of the chat template, which --raw leaves out")
    return settings


def _variable(word: str) -> tuple[str, Any]:
    """The value is JSON if it can be, and otherwise text. Python's `False` is false too."""
    name, equals, value = text_argument(word).partition("=")
    if not (name.strip().isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"'{word}' is not NAME=VALUE")
    try:
        is_truth = value.strip().lower() in ("true", "false")
        return name.strip(), json.loads(value.lower() if is_truth else value)
    except (ValueError, RecursionError):
        return name.strip(), value


def _bias(word: str) -> tuple[int, float]:
    token, _, bias = word.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{word}' is not ID=BIAS, as in 198=-100") from None


def _json(word: str) -> Any:
    is_inline = text_argument(word).lstrip().startswith(("{", "["))
    try:
        document = json.loads(
            text_argument(word) if is_inline else read_text(Path(word).expanduser())
        )
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(
            f"{'it' if is_inline else word} is not JSON: {error}"
        ) from None
    if not isinstance(document, dict | list):
        raise argparse.ArgumentTypeError(f"{word} holds neither an object nor a list")
    return document
