"""Compile time by stage, peak memory, a cached start and the twin's speed, for a real model.

    python -m benchmarks.compile_time [MODEL] [--keep DIR]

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


def print_stages(columns: dict[str, Measurement]) -> None:
    def row(title: str, values: list[float]) -> None:
        print(f"| {title} | {' | '.join(f'{value:.1f}' for value in values)} |")

    results = list(columns.values())
    print(f"| CPU seconds | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    stages = dict.fromkeys(stage for result in results for stage in result.cpu_seconds)
    times = {stage: [result.cpu_seconds.get(stage, 0.0) for result in results] for stage in stages}
    small = [values for values in times.values() if max(values) < _NOTABLE_SECONDS]
    for stage, values in times.items():
        if max(values) >= _NOTABLE_SECONDS:
            row(stage, values)
    row(f"{len(small)} smaller stages", [sum(column) for column in zip(*small, strict=True)])
    row("**all but finalize**", [result.own_seconds for result in results])
    row("wall seconds in all", [result.wall_seconds for result in results])
    row("**peak memory, GB**", [result.peak_bytes / 1e9 for result in results])
    row("of which npuc's own, at most", [result.own_peak_bytes / 1e9 for result in results])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the default bundle here")
    args = parser.parse_args()
    open_checkpoint(args.model)  # so that the download is not timed
    model = [args.model, "--soc", "SM8650"]
    run = ["run", *model, "--format", "json"]
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "first"), Path(folder, "second")
        two_graphs = measure([*run, "--prompt", PROMPT, "--max-tokens", "0"], first)
        start = measure([*run, "--prompt", PROMPT, "--max-tokens", "1"], first)
        reply = measure([*run, "--prompt", "Describe Paris.", "--max-tokens", "48"], first)
        output = args.keep or Path(folder, "bundle")
        default = measure(["compile", *model, "-o", str(output)], second)
    print_stages({"`run`: two graphs": two_graphs, "`compile`: with the extra graphs": default})
    print(f"\nA cached start, up to the first token: {start.wall_seconds:.1f} s")
    print(f"The twin: {json.loads(reply.output)['decode_tokens_per_s']:.1f} tokens/s")


if __name__ == "__main__":
    main()
