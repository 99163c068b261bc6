"""Compiles models of real sizes with random weights: time, memory, and whether the binaries load.

    python -m benchmarks.large_models [CASE ...] [--layers N ...]

Llama-2-7B needs about 45 GB of scratch disk, which is given back.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measuring import measure
from benchmarks.random_checkpoints import write_random_checkpoint
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.htp.backend import Backend

CASES = {
    "qwen3": ("qwen3-0.6b", "--soc SM8450 --no-one-graph"),
    "qwen3-4096": ("qwen3-0.6b", "--soc SM8650 --context 4096 --no-extra-graphs"),
    "tinyllama": ("tinyllama-1.1b", "--soc SM8650"),
    "qwen1.5": ("qwen1.5-1.8b", "--soc SM8650 --mode npu-prefill"),
    "llama-2": ("llama-2-7b", "--soc SM8650 --quant w4a16"),
}
# The x86 backend loads only unshared weights, which also take the most memory to write.
COMMON = "--rounding nearest --calibration-tokens 128 --no-gate --no-share-weights"


def run_case(case: str, layers: int | None, scratch: Path) -> str:
    shape, flags = CASES[case]
    model = write_random_checkpoint(scratch / "model", shape, layers)
    words = ["compile", str(model), "-o", str(scratch / "bundle"), *f"{flags} {COMMON}".split()]
    plan = json.loads(measure([*words, "--dry-run", "--format", "json"], scratch / "cache").output)
    result = measure(words, scratch / "cache")
    bundle = Bundle.open(scratch / "bundle")
    for name in bundle.manifest.binaries:
        with Backend(str(bundle.manifest.soc)) as backend:
            backend.load(bundle.path / name)
    size = sum(file.size for file in bundle.manifest.files.values())
    cells = (
        f"{shape} `{flags}`",
        len(bundle.manifest.caches) // 2,
        f"{len(bundle.manifest.binaries)} ({len(plan['shards'])})",
        f"{size / 1e9:.1f} ({plan['bundle'] / 1e9:.1f})",
        f"{result.own_seconds:.0f} + {result.finalize_seconds:.0f} ({plan['seconds']})",
        f"{result.own_peak_bytes / 1e9:.2f}",
        f"{result.peak_bytes / 1e9:.1f} ({plan['host_memory'] / 1e9:.1f})",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--layers", type=int, nargs="+", default=[None], help="fewer than real")
    args = parser.parse_args()
    print("The dry run's estimates are in brackets. Every binary is loaded by the backend.\n")
    print("| model | layers | shards | bundle, GB | CPU s, ours + finalize | our GB | peak GB |")
    print("|---|---|---|---|---|---|---|")
    for case in args.cases or CASES:
        for layers in args.layers:
            with tempfile.TemporaryDirectory() as scratch:
                print(run_case(case, layers, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
