"""List the chips that npuc knows."""

import argparse

import attrs

from npuc.targets.socs import SOCS, socs_named
from npuc.tools.cli.support.arguments import add_format, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="*", help="show only this chip, or those of this version")
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    socs = socs_named(" ".join(args.name)) if args.name else SOCS
    if args.format == "json":
        print_json({"socs": [attrs.asdict(soc) for soc in socs]})
        return 0
    print(f"{'SoC':<10}{'HTP':<5}{'VTCM':>5}  {'floats':<8}{'estimate':<10}also called")
    for soc in socs:
        floats, estimate = ("yes" if has else "no" for has in (soc.has_float, soc.has_estimate))
        row = f"{soc.name:<10}v{soc.arch:<4}{soc.vtcm_mb:>2} MB  {floats:<8}{estimate:<10}"
        print(f"{row}{soc.product or ''}".rstrip())
    return 0
