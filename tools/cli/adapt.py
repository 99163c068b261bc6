"""Turn a PEFT adapter into a small file that a bundle can switch to at run time."""

import argparse
from pathlib import Path

from npuc.ir.sizes import size_text
from npuc.tools.adapting.adapt import AdaptOptions, adapt
from npuc.tools.cli.support.arguments import add_flags, add_format, given_flags, print_json
from npuc.tools.cli.support.summary import titled_rows
from npuc.tools.gate.gate import gate_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", type=Path, metavar="BUNDLE", help="compiled with --adapter-rank")
    add("folder", metavar="FOLDER", help="what PEFT saved, or its name on the hub")
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add_flags(parser, [AdaptOptions], "options")
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    flags = given_flags(args, [AdaptOptions])
    report = adapt(args.bundle, args.folder, args.output.expanduser(), **flags)
    if args.format == "json":
        print_json(report)
    else:
        heading = f"{report['path']}: {size_text(report['bytes'])}, of rank {report['rank']}"
        strength = f"up to {report['most_strength']:g}, either way"
        print(titled_rows(heading, {"strength": [strength], "gate": gate_lines(report["gate"])}))
    return 0
