"""Show which ops run on the NPU and which on the CPU, and why."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import attrs
from rich.filesize import decimal

from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.files import replacing
from npuc.tools.cli.support.arguments import add_flags, add_format, given_flags, print_json
from npuc.tools.compiling.compile import ALL_OPTIONS
from npuc.tools.reports.partition import Region, StepPartition, partition_of
from npuc.tools.reports.partition_picture import kinds_of, picture, span_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a bundle, or whatever `npuc compile` takes")
    parser.add_argument(
        "--step", metavar="NAME", help="the step to show in full (default: the first)"
    )
    parser.add_argument("--ops", action="store_true", help="list every op, not only each reason")
    parser.add_argument("--picture", type=Path, metavar="FILE.svg", help="draw that step")
    add_format(parser)
    add_flags(parser, ALL_OPTIONS, "options of compiling")


def run(args: argparse.Namespace) -> int:
    if args.picture and args.picture.suffix.lower() != ".svg":
        raise InputError(f"{args.picture} must end in .svg, the picture's format")
    steps = {step.name: step for step in partition_of(args.model, **given_flags(args, ALL_OPTIONS))}
    if not steps:
        raise InputError(f"{args.model} has no function")
    if args.step is not None and args.step not in steps:
        raise unknown_name("step", args.step, steps)
    shown = steps[args.step or next(iter(steps))]
    if args.picture:
        with replacing(args.picture) as partial:
            partial.write_text(picture(shown), encoding="utf-8")
    if args.format == "json":
        print_json({"steps": [attrs.asdict(s) for s in ([shown] if args.step else steps.values())]})
        return 0
    print(*map(_summary, steps.values()), "", f"{shown.name}, in the order that it runs:", sep="\n")
    for region in shown.regions:
        print(*_details(region, args.ops), sep="\n")
    return 0


def _summary(step: StepPartition) -> str:
    targets, crossings = [region.target for region in step.regions], step.crossings
    return (
        f"{step.name}: NPU graphs {targets.count('npu')}, CPU calls {targets.count('cpu')}, "
        f"crossings {len(crossings)} ({decimal(sum(flow.bytes for flow in crossings))})"
    )


def _details(region: Region, each_op: bool) -> Iterator[str]:
    yield f"  {region.target.upper()} {region.graph}: {span_of(region)}".rstrip(": ")
    if each_op:
        yield from (
            f"      {op.op} at {op.source or 'no known place'}: {op.why}" for op in region.ops
        )
        return
    for why in dict.fromkeys(op.why for op in region.ops):
        ops = tuple(op for op in region.ops if op.why == why)
        yield f"      {kinds_of(attrs.evolve(region, ops=ops))}: {why}"
