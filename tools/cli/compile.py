"""Compile a model into a bundle."""

import argparse
import sys
from pathlib import Path

import attrs

from npuc.ir.diagnostics import InputError, RefusalError
from npuc.targets.socs import CPU_ONLY, bundle_name, version_caveat
from npuc.tools.cli.support.arguments import add_flags, add_format, given_flags
from npuc.tools.cli.support.summary import print_bundles, print_plan
from npuc.tools.compiling.compile import (
    ALL_OPTIONS,
    compile_all,
    compile_to,
    describe_pipeline,
    dry_run,
    requests_for,
)
from npuc.tools.compiling.plan import check_plan
from npuc.tools.opt.watching import STOPS, WatchOptions
from npuc.tools.speed.estimate import estimate_ahead


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a hub name, a checkpoint, a GGUF file or IR")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="the bundle to write")
    parser.add_argument(
        "--soc",
        dest="socs",
        metavar="SOC",
        action="append",
        default=[],
        help="the chip, such as SM8650 or 8gen3; with several, DIR gets a bundle for each, and "
        "`cpu` among them adds one for all other phones",
    )
    parser.add_argument("--print-pipeline", action="store_true", help="print the passes, and stop")
    parser.add_argument("--dry-run", action="store_true", help="estimate sizes and time, and stop")
    parser.add_argument("--compile-to", metavar="STOP", help=f"write IR to -o, after {STOPS}")
    add_format(parser)
    add_flags(parser, ALL_OPTIONS, "options", skip=["soc"])
    add_flags(parser, [WatchOptions], "watching the passes, on standard error")


def run(args: argparse.Namespace) -> int:
    socs = [soc for listed in args.socs for soc in listed.split(",")]
    chips = (soc for soc in socs if bundle_name(soc) != CPU_ONLY)
    for caveat in filter(None, map(version_caveat, chips)):
        print(caveat.render(), file=sys.stderr)
    requests = requests_for(socs, args.output or Path("bundle"), **given_flags(args, ALL_OPTIONS))
    if args.print_pipeline:
        print(*(describe_pipeline(args.model, each) for each in requests.values()), sep="\n")
        return 0
    if args.model is None:
        raise InputError("no model is named", help="npuc compile MODEL --soc SOC -o DIR")
    if args.dry_run:
        output, request = next(iter(requests.items()))
        plan, request = dry_run(args.model, request)
        plan = attrs.evolve(plan, host_disk=plan.host_disk * len(requests))
        try:
            check_plan(plan, request.options, request.host, output)
        except RefusalError as refusal:
            print_plan(plan, args.format, refusal)
            return refusal.exit_status
        print_plan(plan, args.format, None)
        return 0
    if args.output is None:
        raise InputError("there is nowhere to put the bundle", help="add -o DIR")
    watch = WatchOptions(**given_flags(args, [WatchOptions]))
    if args.compile_to is None:
        print_bundles(compile_all(args.model, requests, watch, estimate_ahead), args.format)
    elif len(requests) > 1:
        raise InputError("--compile-to writes one file", help="name one SoC")
    else:
        compile_to(args.compile_to, args.model, requests[args.output], args.output, watch)
    return 0
