"""Say why a graph or a model will not lower on a SoC, and repair it; or what a log means."""

import argparse
import sys
from pathlib import Path
from typing import Any

from npuc.importers.traced import trust
from npuc.ir.diagnostics import InputError
from npuc.targets.htp.explain import pages
from npuc.tools.cli.support.arguments import (
    Parser,
    add_dims,
    add_flags,
    add_format,
    given_dims,
    given_flags,
    print_json,
)
from npuc.tools.explain.explaining import explain, with_plugins
from npuc.tools.explain.explanation import Explanation

_EPILOG = "For a model, `npuc compile`'s options apply too, such as --quant and --context."


def add_arguments(parser: Parser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument(
        "input",
        metavar="INPUT",
        help="ONNX, QNN JSON, IR, a bundle, a checkpoint or its hub name; a context binary, or a "
        ".pte, .tflite or .litertlm with some; a log, "
        "or - for one on standard input; or a code, such as H012",
    )
    parser.add_argument("--trust-remote-code", action="store_true", help=trust.HELP)
    parser.add_argument("--soc", help="the chip, such as SM8650, 8gen3 or v75; `all` gives a table")
    parser.add_argument("--offline", action="store_true", help="ask only the rules")
    parser.add_argument("--fix", action="store_true", help="write the repaired graph to OUT")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="ONNX for ONNX; else IR, or QNN JSON if .json",
    )
    add_dims(parser)
    parser.add_argument(
        "--inputs",
        type=Path,
        metavar="FILE.npz",
        help="the inputs on which to compare repaired ONNX with the original (default: random)",
    )
    parser.add_argument(
        "--reduced",
        type=Path,
        metavar="DIR",
        help="where to save the smallest graph that fails in finalize (default: in the cache)",
    )
    parser.add_argument(
        "--load", type=Path, action="append", default=[], metavar="FILE", help="a plugin's file"
    )
    add_format(parser)
    # Compile's options take long to import, so they are added only if the others are not enough.
    parser.on_unknown_flags(_add_compile_flags)


def _add_compile_flags(parser: argparse.ArgumentParser) -> None:
    from npuc.importers.hf.multimodal import ImageOptions
    from npuc.passes.options import OPTION_CLASSES

    kinds = (*OPTION_CLASSES, ImageOptions)
    add_flags(parser, kinds, "options for a model", skip=["soc"])
    parser.set_defaults(option_classes=kinds)


def run(args: argparse.Namespace) -> int:
    if pages.is_code(args.input) and not Path(args.input).exists():
        code, page = args.input.upper(), pages.page_for(args.input)
        print_json({"code": code, "page": page}) if args.format == "json" else print(page)
        return 0
    if args.fix != (args.output is not None):
        raise InputError(
            "--fix and -o go together", help="add --fix -o OUT.onnx, OUT.json or OUT.mlir"
        )
    flags = given_flags(args, getattr(args, "option_classes", ()))
    flags.pop("soc", None)
    if args.soc and args.soc.strip().lower() == "all":
        with with_plugins(args.load):
            return _everywhere(args, flags)
    options = {"offline": args.offline, "fix": args.output, "reduced": args.reduced}
    options |= {"dims": given_dims(args.dim), "inputs": args.inputs, "load": args.load}
    answer = explain(args.input, args.soc, **options, **flags)
    if args.format == "json":
        print_json(answer.to_json())
    else:
        print(*(each.render() for each in answer.diagnostics), _summary(answer), sep="\n\n")
    if args.fix and answer.output is None:
        print(f"error: {args.output} was not written, as errors remain", file=sys.stderr)
    return int(answer.ok is False)


def _everywhere(args: argparse.Namespace, flags: dict[str, Any]) -> int:
    from npuc.tools.explain.matrix import explain_everywhere

    if args.fix:
        raise InputError("--fix repairs a graph for one SoC", help="name it, as in --soc SM8450")
    matrix = explain_everywhere(args.input, flags, given_dims(args.dim))
    print_json(matrix.to_json()) if args.format == "json" else print(*matrix.lines(), sep="\n")
    return int(matrix.ok is False)


def _summary(answer: Explanation) -> str:
    codes = [each.code for each in answer.diagnostics if each.severity == "error"]
    lines = [f"its output '{name}' {movement}" for name, movement in answer.moved.items()]
    if answer.verb is None:
        lines += [] if codes else ["this log shows no error that npuc can find"]
    else:
        verdict = {
            True: f"{answer.verb}s",
            None: "may or may not load"
            if answer.verb == "load"
            else "has no known fault, but unchecked ops,",
            False: f"does not {answer.verb}",
        }[answer.ok]
        errors = f": {len(codes)} error{'s' * (len(codes) > 1)}" if codes else ""
        subject = f"wrote {answer.output}, which" if answer.output else "this"
        lines.insert(
            0, f"{subject} {verdict} on {answer.soc}{errors} (checked by {answer.checked_by})"
        )
    if any(codes):
        lines.append(f"for more about an error, run `npuc explain {next(filter(None, codes))}`")
    return "\n".join(lines)
