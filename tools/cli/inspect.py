"""Show what a context binary or a bundle holds, and whether it will load on a SoC."""

import argparse

from npuc.ir.diagnostics import InputError
from npuc.targets.htp.library import find_libraries
from npuc.targets.socs import version_caveat
from npuc.tools.cli.support.arguments import add_format, print_json
from npuc.tools.reports.inspecting import inspect
from npuc.tools.speed.breakdown import breakdown_lines, bundle_breakdown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="DIR|FILE", help="a bundle, a context binary, or a model that holds some"
    )
    parser.add_argument("--soc", help="say whether it will load on this chip")
    parser.add_argument(
        "--estimate",
        action=argparse.BooleanOptionalAction,
        help="show where a bundle's estimated cycles go (default: unless --soc is given)",
    )
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    found = inspect(args.path, args.soc)
    found.diagnostics.extend(filter(None, [args.soc and version_caveat(args.soc)]))
    bundle = found.bundle if found.binaries else None
    if args.estimate and bundle is None:
        raise InputError(
            "--estimate needs a bundle with NPU graphs: a binary does not hold its ops"
        )
    by_default = args.soc is None and find_libraries() is not None
    wanted = by_default if args.estimate is None else args.estimate
    report = bundle_breakdown(bundle) if bundle and wanted else None
    if args.format == "json":
        print_json(found.to_json() | {"estimates": report})
    else:
        print(*found.lines(), *(["", *breakdown_lines(report)] if report else []), sep="\n")
    return int(found.ok is False)
