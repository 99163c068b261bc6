"""Compiles the true shapes of families with windows or state, and gives their estimated speed.

    python -m benchmarks.npu.families [SHAPE ...]

The weights are random. Decode is at full context, and the prompt fills the context.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measuring import measure
from benchmarks.random_checkpoints import config_of, write_random_checkpoint
from npuc.targets.bundle.manifest import Bundle

SHAPES = ("gemma3-1b", "qwen3.5-0.8b", "lfm2-350m")
FLAGS = "--soc SA8255 --no-extra-graphs --calibration-tokens 256 --no-gate --format json"
_BYTES_A_CYCLE = 30


def row(shape: str, scratch: Path) -> str:
    model, output = write_random_checkpoint(scratch / "model", shape), scratch / "bundle"
    words = ["compile", str(model), "-o", str(output), *FLAGS.split()]
    result = measure(words, scratch / "cache", in_turn=False)
    speed, manifest = json.loads(result.output)["speed"], Bundle.open(output).manifest
    decode, prompt = speed["decode"], speed["first_token"][-1]
    streamed = config_of(shape).parameters + sum(cache.bytes for cache in manifest.caches)
    rate = 1e6 * prompt["prompt_tokens"] / (prompt["microseconds"] + prompt["host_microseconds"])
    cells = (
        f"{result.peak_bytes / 1e9:.1f}",
        f"{decode['cycles'] / 1e6:.1f}M",
        f"{decode['cycles'] * _BYTES_A_CYCLE / streamed:.2f}",
        f"{decode['tokens_per_s']:.0f}",
        f"{rate:,.0f} ({rate / decode['tokens_per_s']:.0f}×)",
    )
    return f"| {shape} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    print("| shape | peak GB | decode's cycles | over its bytes' | decode | prefill |")
    print("|---" * 6 + "|")
    for shape in parser.parse_args().shapes or SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(shape, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
