"""Score a bundle beside the float model, on a text or on examples of your own task."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import attrs

from npuc.importers.examples import holds_examples
from npuc.ir.diagnostics import InputError
from npuc.ir.files import read_text
from npuc.runtime.executors import NPU_EXECUTORS
from npuc.tools.cli.support.arguments import add_format, print_json
from npuc.tools.running.evaluate import Evaluation, evaluate, evaluate_examples, not_plain_text
from npuc.tools.running.examples import ExampleScores

_MOST_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR")
    scored = parser.add_mutually_exclusive_group(required=True).add_argument
    scored("--text", type=Path, metavar="FILE", help="plain text, for perplexity and KL")
    scored(
        "--examples",
        type=Path,
        metavar="FILE.jsonl",
        help="chats, or prompts with completions, for exact matches and KL on the answers",
    )
    parser.add_argument(
        "--limit", type=int, metavar="N", help="score only the first N windows or examples"
    )
    parser.add_argument("--on", choices=NPU_EXECUTORS, default="twin", help="what runs NPU graphs")
    parser.add_argument("--window", type=int, metavar="N", help="tokens in a window (default 512)")
    parser.add_argument("--reference", metavar="MODEL", help="by default, the one compiled")
    parser.add_argument("--adapter", metavar="FOLDER", help="score under this PEFT adapter")
    parser.add_argument(
        "--save-logits", type=Path, metavar="F.npy", help="scored tokens × vocabulary"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="for the twin and the CPU")
    add_format(parser)


def run(args: argparse.Namespace) -> int:
    names = ("on", "reference", "threads", "limit", "adapter")
    shared = {name: getattr(args, name) for name in names}
    result: Evaluation | ExampleScores
    if args.examples:
        if args.window is not None or args.save_logits:
            raise InputError("--window and --save-logits go with --text, and not with --examples")
        result = evaluate_examples(args.bundle, args.examples, **shared)
        lines = _on_examples(result)
    else:
        if holds_examples(text := read_text(args.text), args.text):
            raise not_plain_text(str(args.text))
        result = evaluate(
            args.bundle, text, window=args.window, save_logits=args.save_logits, **shared
        )
        lines = _on_text(result)
    if args.format == "json":
        print_json(attrs.asdict(result))
    else:
        print(*lines, sep="\n")
    return 0


def _on_text(result: Evaluation) -> Iterator[str]:
    yield f"perplexity      {result.perplexity:.2f} (in float, {result.float_perplexity:.2f})"
    yield f"KL              {result.kl:.4f} nats a token"
    yield f"same top token  {result.top1:.1%}"
    yield f"scored          {result.tokens} tokens, in windows of {result.window}"
    yield from result.saturation.lines() if result.saturation else ()


def _on_examples(scores: ExampleScores) -> Iterator[str]:
    def share(count: int) -> str:
        return f"{count} of {scores.examples} ({count / scores.examples:.1%})"

    yield f"exact matches   {share(scores.matches)}"
    yield f"in float        {share(scores.float_matches)}"
    yield f"KL              {scores.kl:.4f} nats a token, on {scores.tokens} tokens of answers"
    yield f"changed         {share(len(scores.changed))}"
    worst_first = sorted(
        scores.changed, key=lambda each: (not each.float_matches, not each.matches)
    )
    yield from (f"  {change.describe()}" for change in worst_first[:_MOST_LISTED])
    if len(worst_first) > _MOST_LISTED:
        yield f"  and {len(worst_first) - _MOST_LISTED} more, which --format json lists"
