"""A real model's compile from an empty cache: its time and peak memory.

    python -m benchmarks.compile_time [MODEL] [--quant RECIPE] [--stages | --start] [--keep DIR]

Qualcomm's own finalize, timed in the same run, is the part that any exporter must pay.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measuring import Measurement, measure
from npuc.importers.checkpoint import open_checkpoint

PROMPT = "What is the capital of France?"
_NOTABLE_SECONDS = 1.0


def print_stages(result: Measurement) -> None:
    print("| stage | CPU seconds |\n|---|---|")
    times = result.cpu_seconds
    small = [seconds for seconds in times.values() if seconds < _NOTABLE_SECONDS]
    rows = {stage: seconds for stage, seconds in times.items() if seconds >= _NOTABLE_SECONDS}
    rows |= {f"{len(small)} smaller stages": sum(small), "**all but finalize**": result.own_seconds}
    for title, seconds in rows.items():
        print(f"| {title} | {seconds:.1f} |")


def print_whole(result: Measurement) -> None:
    print(
        f"{result.wall_seconds:.0f} s, {sum(result.cpu_seconds.values()):.0f} CPU s, a peak of "
        f"{result.peak_bytes / 1e9:.1f} GB, {result.own_peak_bytes / 1e9:.1f} of them npuc's own"
    )


def print_starts(model: list[str], cache: Path) -> None:
    def run(prompt: str, tokens: int) -> Measurement:
        words = ["run", *model, "--format", "json", "--prompt", prompt, "--max-tokens", str(tokens)]
        return measure(words, cache, in_turn=False)

    print_whole(run(PROMPT, 0))
    print(f"A cached start, up to the first token: {run(PROMPT, 1).wall_seconds:.1f} s")
    reply = json.loads(run("Describe Paris.", 48).output)
    print(f"The twin: {reply['decode_tokens_per_s']:.1f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", default="w8a16")
    parser.add_argument("--context", default="512")
    parser.add_argument("--no-rungs", action="store_true", help="to see what the ladder costs")
    parser.add_argument("--stages", action="store_true", help="run stages in turn, to time each")
    parser.add_argument("--start", action="store_true", help="time `npuc run`, cold and cached")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the bundle and cache here")
    args = parser.parse_args()
    open_checkpoint(args.model)  # so that the download is not timed
    model = [args.model, "--soc", "SM8650", "--quant", args.quant, "--context", args.context]
    model += ["--rung", args.context] if args.no_rungs else []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        if args.start:
            print_starts(model, folder / "cache")
            return
        words = ["compile", *model, "-o", str(folder / "bundle")]
        result = measure(words, folder / "cache", in_turn=args.stages)
    print(result.output)
    (print_stages if args.stages else print_whole)(result)


if __name__ == "__main__":
    main()
