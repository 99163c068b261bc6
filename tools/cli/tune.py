"""Search for a model's fastest lowering, and write the pipeline that compiles it so."""

import argparse
import shlex
import sys
from pathlib import Path

import attrs

from npuc.importers.traced import trust
from npuc.ir.diagnostics import InputError
from npuc.ir.files import replacing
from npuc.passes.options import OPTION_CLASSES
from npuc.tools.cli.support.arguments import add_flags, add_format, given_flags, print_json
from npuc.tools.compiling.compile import PipelineOptions, Request
from npuc.tools.speed.tune import Tuned, TuneOptions, tune

_COMPILE_OPTIONS = (*OPTION_CLASSES, PipelineOptions)
_TITLES = {"decode": "decode", "short": "a first chunk", "prefill": "a full-context chunk"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a checkpoint, a GGUF file or IR")
    parser.add_argument("--trust-remote-code", action="store_true", help=trust.HELP)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="for the pipeline; by default it is printed",
    )
    add_format(parser)
    add_flags(parser, [TuneOptions], "search")
    add_flags(parser, _COMPILE_OPTIONS, "as for compile")


def run(args: argparse.Namespace) -> int:
    options = TuneOptions(**given_flags(args, [TuneOptions]))
    request = Request.from_flags(**given_flags(args, _COMPILE_OPTIONS))
    if args.output and (args.output.is_dir() or not args.output.absolute().parent.is_dir()):
        raise InputError(f"cannot write {args.output}", help="name a file in a folder that exists")
    result = tune(args.model, request, options)
    if args.output:
        with replacing(args.output) as partial:
            partial.write_text(result.pipeline + "\n", encoding="utf-8")
    if args.format == "json":
        print_json(attrs.asdict(result))
    elif args.output:
        model, file = shlex.quote(args.model), shlex.quote(str(args.output))
        print(*_lines(result), sep="\n")
        print(f'\nnpuc compile {model} -o DIR --pipeline="$(cat {file})"')
    else:
        print(*_lines(result), sep="\n", file=sys.stderr)
        print(result.pipeline)
    return 0


def _lines(result: Tuned) -> list[str]:
    lines = [
        f"Qualcomm's estimates for {result.estimated_for}, scaled up from {result.layers} layers "
        f"({len(result.trials)} trials):"
    ]
    lines += [
        f"  {_TITLES[kind]:<22}{before / 1e6:8.2f}M → {after / 1e6:.2f}M cycles"
        for kind, (before, after) in result.cycles.items()
    ]
    notable = {
        (trial.kinds, trial.choice, trial.value): trial
        for trial in result.trials
        if trial.verdict != "no faster"
    }
    for trial in notable.values():
        figures = [f"{trial.ratio:.3f}× the cycles"] if trial.ratio else []
        figures += [f"KL {trial.kl:.2g}"] if trial.kl is not None else []
        change = f"{trial.choice}={trial.value} for {', '.join(trial.kinds)}"
        lines.append(
            f"  {trial.verdict:<12}{': '.join(filter(None, [change, ', '.join(figures)]))}"
        )
    return lines
