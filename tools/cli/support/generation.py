"""The flags that say how to generate, which `run`, `deploy` and `serve` share."""

import argparse
import json
from pathlib import Path
from typing import Any

import attrs

from npuc.ir.diagnostics import InputError
from npuc.ir.files import read_text
from npuc.tools.cli.support.streams import text_argument
from npuc.tools.running.settings import DEFAULT_MAX_TOKENS, Settings


def add_assistant_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that make sense for every reply of a server."""
    add = parser.add_argument
    add("--serial", help="the phone for --on adb, if adb sees several")
    add("--threads", type=int, metavar="N", help="for the CPU's kernels")
    add = parser.add_argument_group("generating", argument_default=argparse.SUPPRESS).add_argument
    add("--temperature", type=float, metavar="T", help="default 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest up to P")
    add("--min-p", type=float, metavar="P", help="and those at least P times as likely as the best")
    add(
        "--repetition-penalty",
        type=float,
        metavar="X",
        help="on tokens already in the text; default 1",
    )
    add("--presence-penalty", type=float, metavar="X", help="on tokens already in the reply")
    add(
        "--frequency-penalty", type=float, metavar="X", help="on them, for each time that they came"
    )
    add(
        "--template-var",
        dest="template_variables",
        type=_variable,
        action="append",
        metavar="NAME=VALUE",
        help="a variable of the chat template, as in enable_thinking=false",
    )
    add("--drop-turns", action="store_true", help="drop a chat's oldest turns as the context fills")
    add("--speculate", metavar="DRAFTER", help="none, lookahead, retrieval, or a plugin's drafter")


def add_reply_arguments(parser: argparse.ArgumentParser, prompt_help: str) -> None:
    add = parser.add_argument
    add("--prompt", type=text_argument, metavar="TEXT", help=prompt_help)
    add(
        "--system",
        type=text_argument,
        metavar="TEXT",
        help="a system message, in place of the template's own",
    )
    add_assistant_arguments(parser)
    add = parser.add_argument_group("the reply", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--raw",
        action="store_true",
        default=False,
        help="continue the prompt as it is, with no chat template",
    )
    add("--max-tokens", type=int, metavar="N", help=f"default {DEFAULT_MAX_TOKENS}")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add(
        "--stop",
        type=text_argument,
        action="append",
        metavar="TEXT",
        help="ends the reply; repeatable",
    )
    add("--json-schema", type=_json, metavar="FILE|JSON", help="keep the reply to this schema")
    add("--tools", type=_json, metavar="FILE|JSON", help="functions to call, in OpenAI's form")
    add(
        "--tool-choice",
        metavar="CHOICE",
        help="auto (the default), none, required, or a tool's name",
    )


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Settings` that the flags give, checked."""
    names = attrs.fields_dict(Settings)
    settings = {name: value for name, value in vars(args).items() if name in names}
    if "template_variables" in settings:
        settings["template_variables"] = dict(settings["template_variables"])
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
