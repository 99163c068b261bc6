"""Write lowered IR as a bundle: the last step of `compile`."""

import argparse
from pathlib import Path

from npuc.ir import registry
from npuc.ir.text import load_module
from npuc.targets.bundle.folder import check_destination
from npuc.targets.bundle.manifest import DRAFT, IR_FILE, has_manifest
from npuc.tools.cli.support.arguments import add_flags, add_format, given_flags
from npuc.tools.cli.support.summary import print_bundles
from npuc.tools.compiling.compile import emit
from npuc.tools.compiling.jobs import JobOptions
from npuc.tools.gate.gate import GateOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ir", type=Path, metavar="FILE.mlir")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", required=True)
    parser.add_argument("--soc", help="the chip, if the IR does not name one")
    parser.add_argument(
        "--load", type=Path, action="append", default=[], metavar="FILE", help="a plugin's file"
    )
    add_format(parser)
    add_flags(parser, [GateOptions, JobOptions], "options")


def run(args: argparse.Namespace) -> int:
    host = JobOptions(**given_flags(args, [JobOptions]))
    gate = GateOptions(**given_flags(args, [GateOptions]))
    check_destination(args.output)
    with registry.loaded(args.load):
        # A bundle's own IR takes its draft model's along.
        beside = args.ir.parent / DRAFT / IR_FILE
        is_whole = args.ir.name == IR_FILE and has_manifest(beside.parent) and beside.is_file()
        draft = load_module(beside) if is_whole else None
        bundle = emit(load_module(args.ir), args.output, gate, host, args.soc, draft)
        print_bundles([bundle], args.format)
    return 0
