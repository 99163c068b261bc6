"""Turn texts into vectors, with an embedding model or its bundle."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from npuc.ir.diagnostics import InputError
from npuc.ir.files import replacing
from npuc.tools.cli.run import add_model_arguments, opened_model
from npuc.tools.cli.support.arguments import Parser, given_flags, print_json
from npuc.tools.cli.support.texts import add_text_arguments, given_texts
from npuc.tools.running.reading import Reading


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser)
    add_text_arguments(parser, "text")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.npy", help="write a NumPy array, a row a text"
    )


def run(args: argparse.Namespace) -> int:
    reading, texts = Reading.of(given_flags(args, [Reading])), given_texts(args, "text")
    if (output := args.output) and output.suffix != ".npy":
        raise InputError(f"{output} must end in .npy", help="for text, redirect standard output")
    if output and not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    with opened_model(args) as model:
        results = model.reader.embed(texts, reading)
    count, size = results.rows.shape
    facts = {"texts": count, "dimensions": size, "tokens": results.tokens}
    if output:
        with replacing(output) as partial, partial.open("wb") as file:
            np.save(file, results.rows)
    if args.format == "json" and output:
        print_json(facts | {"path": str(output)})
    elif args.format == "json":
        print(json.dumps(facts | {"embeddings": results.rows.tolist()}))
    elif output:
        print(f"{output}: {count} × {size} float32", file=sys.stderr)
    else:
        np.savetxt(sys.stdout, results.rows, "%.7g")
    return 0
