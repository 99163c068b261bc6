"""Order documents by how well they answer a query, with a reranker or its bundle."""

import argparse

from npuc.ir.diagnostics import InputError
from npuc.tools.cli.run import add_model_arguments, opened_model
from npuc.tools.cli.support.arguments import Parser, given_flags, print_json
from npuc.tools.cli.support.streams import text_argument
from npuc.tools.cli.support.texts import add_text_arguments, given_texts
from npuc.tools.running.reading import Reading, ranking


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser)
    parser.add_argument("query", type=text_argument, metavar="QUERY", help="what is looked for")
    add_text_arguments(parser, "document", skip=["dimensions"])
    parser.add_argument("--top", type=int, metavar="N", help="show only the best N")


def run(args: argparse.Namespace) -> int:
    if args.top is not None and args.top < 1:
        raise InputError(f"--top must be at least 1, not {args.top}")
    reading, documents = Reading.of(given_flags(args, [Reading])), given_texts(args, "document")
    with opened_model(args) as model:
        results = model.reader.rerank(args.query, documents, reading)
    scores = results.rows
    if args.format == "json":
        order = {"ranking": ranking(scores)[: args.top]} if scores.ndim == 1 else {}
        print_json({"scores": scores.tolist(), **order, "tokens": results.tokens})
        return 0
    for index in ranking(scores)[: args.top]:
        print(f"{scores[index]:.6g}\t{index}\t{' '.join(documents[index].split())}")
    return 0
