"""Score a bundle on a text: its perplexity, and its distance from the float model."""

import argparse
from pathlib import Path

import attrs

from npuc.ir.files import read_text
from npuc.runtime.executors import NPU_EXECUTORS
from npuc.tools.cli.support.arguments import add_format, print_json
from npuc.tools.running.evaluate import evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR")
    parser.add_argument("--text", type=Path, metavar="FILE", required=True)
    parser.add_argument("--on", choices=NPU_EXECUTORS, default="twin", help="what runs NPU graphs")
    parser.add_argument("--window", type=int, metavar="N", help="tokens in a window (default 512)")
    parser.add_argument("--reference", metavar="MODEL", help="by default, the one compiled")
    parser.add_argument(
        "--save-logits", type=Path, metavar="F.npy", help="scored tokens × vocabulary"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="for the CPU's kernels")
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    result = evaluate(
        args.bundle,
        read_text(args.text),
        on=args.on,
        window=args.window,
        reference=args.reference,
        save_logits=args.save_logits,
        threads=args.threads,
    )
    if args.format == "json":
        print_json(attrs.asdict(result))
        return 0
    print(f"perplexity      {result.perplexity:.2f} (in float, {result.float_perplexity:.2f})")
    print(f"KL              {result.kl:.4f} nats a token")
    print(f"same top token  {result.top1:.1%}")
    print(f"scored          {result.tokens} tokens, in windows of {result.window}")
    if result.saturation:
        print(*result.saturation.lines(), sep="\n")
    return 0
