"""The texts that `embed` and `rerank` are given: as words, in a file or on standard input."""

import argparse
import json
import sys
from collections.abc import Collection
from pathlib import Path

from npuc.ir import remarks
from npuc.ir.diagnostics import Diagnostic, InputError
from npuc.ir.files import read_text
from npuc.tools.cli.support.arguments import Parser, add_flags, add_format
from npuc.tools.cli.support.generation import add_place_arguments
from npuc.tools.cli.support.streams import read_input, text_argument
from npuc.tools.running.reading import Reading


def add_text_arguments(parser: Parser, noun: str, skip: Collection[str] = ()) -> None:
    texts = parser.add_argument(
        "texts",
        nargs="+",  # with "*", argparse would refuse those that follow a flag
        type=text_argument,
        metavar=noun.upper(),
        help="without any, or --file, each line of standard input is one",
    )
    texts.required = False
    parser.add_argument(
        "--file",
        type=Path,
        help=f'a {noun} on each line; in FILE.jsonl, each is a string or has a "text"',
    )
    add_place_arguments(parser)
    add_flags(parser, [Reading], "reading", skip, prompt={"type": text_argument})
    add_format(parser)


def given_texts(args: argparse.Namespace, noun: str) -> list[str]:
    if args.texts and args.file:
        raise InputError(f"give {noun}s or --file, but not both")
    if args.texts:
        return [*args.texts]
    if not args.file and sys.stdin.isatty():
        raise InputError(f"no {noun}s were given", help="put them after the model, or use --file")
    source = str(args.file or "standard input")
    whole = read_text(args.file.expanduser()) if args.file else read_input(sys.stdin.read)
    lines = enumerate(map(str.strip, whole.split("\n")), 1)
    filled = {number: line for number, line in lines if line}
    if not filled:
        raise InputError(f"{source} holds no {noun}s")
    if max(filled) > len(filled):
        remarks.warn(f"{source} has blank lines, which get no result")
    if source.lower().endswith((".jsonl", ".ndjson")):
        return [_from_json(line, f"{source}:{number}") for number, line in filled.items()]
    if source.lower().endswith((".json", ".csv", ".tsv")):
        message = f"{source} would be read as plain lines, with its punctuation and any header"
        raise InputError(message, help="put a text on each line of FILE.jsonl or FILE.txt")
    return [*filled.values()]


def _from_json(line: str, place: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(Diagnostic(f"this line is not JSON: {error}", place=place)) from None
    if not isinstance(text := value.get("text") if isinstance(value, dict) else value, str):
        message = 'this line is neither a string nor an object whose "text" is one'
        raise InputError(Diagnostic(message, place=place))
    return text
