"""The twin beside the CPU target at q8_0, on the same threads; and beside busy programs.

    python -m benchmarks.twin_speed [MODEL] [--context N] [--bundles DIR]

The two take turns, and each speed is the median of the rounds, in tokens a second.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import npuc
from benchmarks.cpu.compare import TOKENS, Engine
from benchmarks.cpu.engines import DECODED_TOKENS
from npuc.runtime.threads import default_threads
from npuc.targets.bundle.manifest import Bundle, is_bundle


@contextmanager
def busy(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def compare(twin: Engine, cpu: Engine, context: int, rounds: int, threads: int) -> None:
    full = min(len(TOKENS), context - DECODED_TOKENS)
    # In this order, each finds in the cache what it needs.
    tasks = {
        "prefill, 128 tokens": ("prefill", TOKENS[:128], 0),
        f"prefill, {full} tokens": ("prefill", TOKENS[:full], 0),
        f"decode, {full} cached": ("decode", TOKENS[:1], full),
        "decode, empty cache": ("decode", TOKENS[:1], 0),
    }
    print(f"| | twin | CPU, q8_0 | ratio | twin beside {threads} busy processes | times slower |")
    print("|---|---|---|---|---|---|")
    for title, (task, tokens, cached) in tasks.items():
        twin.ask(task, tokens, cached=cached)  # plans its graphs
        turns = []
        for _ in range(rounds):
            alone = [engine.ask(task, tokens, cached=cached) for engine in (twin, cpu)]
            with busy(threads):
                turns.append([*alone, twin.ask(task, tokens, cached=cached)])
        ours, theirs, crowded = map(median, zip(*turns, strict=True))
        figures = f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}"
        print(f"| {title} | {figures} | {crowded:.1f} | {ours / crowded:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bundles", type=Path, help="keep `npu` and `cpu` here, and reuse them")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = args.bundles or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kinds = {"npu": {"soc": "SM8650"}, "cpu": {"mode": "cpu", "quant": "q8_0"}}
        for name, options in kinds.items():
            if not is_bundle(folder / name):
                npuc.compile(args.model, folder / name, context=args.context, gate=False, **options)
        context = min(Bundle.open(folder / name).manifest.context for name in kinds)
        twin, cpu = (Engine(sys.executable, "npuc", folder / n, args.threads, stack) for n in kinds)
        print(f"{args.threads} threads; the CPU target has {cpu.about}\n")
        compare(twin, cpu, context, args.rounds, args.threads)


if __name__ == "__main__":
    main()
