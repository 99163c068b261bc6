"""The native runner's own time around each step, WITH THE NPU'S CALLS STUBBED OUT.

    python -m benchmarks.host_time [--context 4096] [--peer OTHER_RUNNER] [--keep FOLDER]

The host sees only a model's cache, mask, rotations and logits. So the bundle has Qwen3-0.6B's
layers, KV heads, head size and vocabulary, and is otherwise as thin as it can be. The stub makes up
logits: `peaked` ones as in ordinary text, and `flat` ones, where top-p keeps a third of the
vocabulary. Times are the CPU time of one x86 core, not a phone's, with the context mostly full.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import npuc
from benchmarks.random_checkpoints import write_random_checkpoint
from npuc.runtime.device.build import SOURCES, build_runner
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.bundle.step_costs import host_microseconds, sampling_microseconds
from npuc.targets.cpu.build import Compiler
from npuc.targets.htp.library import require_libraries
from npuc.targets.socs import find_soc

SOC, TOKENS, REPEATS = "SM8650", 80, 3
THIN = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8}
SAMPLERS: dict[str, dict[str, float]] = {
    "greedy": {},
    "temperature": {"temperature": 1},
    "top-k 40, top-p 0.9": {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
    "top-p 0.9": {"temperature": 1, "top_p": 0.9},
    "top-k 50,000, top-p 0.9": {"temperature": 1, "top_k": 50_000, "top_p": 0.9},
}
LOGIT_RANGE, SPREAD, LEADS = 64, 2.5, {"peaked": 18, "flat": 0}
"""The range is a real model's, where random weights would give a far narrower one."""


def thin_bundle(folder: Path, context: int) -> Bundle:
    path = folder / f"bundle-{context}"
    if not path.exists():
        if not (folder / "model").exists():
            write_random_checkpoint(folder / "model", "qwen3-0.6b", **THIN)
        options = {"extra_graphs": False, "verify_rows": 16, "share_weights": False, "gate": False}
        npuc.compile(
            folder / "model", path, soc=SOC, context=context, calibration_tokens=64, **options
        )
    return Bundle.open(path)


def write_stub(folder: Path, compiler: Compiler) -> None:
    compiler.write(
        folder / "libQnnHtp.so",
        *("-O2", "-shared", "-fPIC", "-I", SOURCES, Path(__file__).with_name("npu_stub.c")),
        *(f'-DREAL_BACKEND="{require_libraries()}/libQnnHtp.so"', "-lm"),
    )


def step_times(
    runner: Path, bundle: Bundle, stub: Path, settings: dict[str, Any], lead: float
) -> dict[int, list[float]]:
    """Milliseconds after each decode or verify graph, by its rows."""
    manifest, codes_a_logit = bundle.manifest, 2**16 / LOGIT_RANGE
    decode = next(step for step in manifest.steps if step.kind == "decode")
    encoding = decode.buffers[decode.instructions[-1].inputs[0]].encoding
    assert encoding
    # Scaling the temperature gives the weights that a real model's encoding would.
    temperature = settings.get("temperature", 0) * encoding.scale * codes_a_logit
    words = np.random.default_rng(0).zipf(1.3, manifest.context - 2 * TOKENS) % manifest.vocabulary
    request = {"prompt": words.tolist(), "max_tokens": TOKENS, **settings}
    done = subprocess.run(
        [runner, bundle.path, "--emulate", str(find_soc(SOC).model)],
        input=json.dumps(request | {"temperature": temperature}),
        capture_output=True,
        text=True,
        check=True,
        env=os.environ
        | {
            "LD_LIBRARY_PATH": f"{stub}:{require_libraries()}",
            "STUB_SPREAD": str(SPREAD * codes_a_logit),
            "STUB_LEAD": str(round(lead * codes_a_logit)),
        },
    )
    calls = [line.split()[1:] for line in done.stderr.splitlines() if line.startswith("stub ")]
    calls_a_step = len(decode.graphs())
    steps = sum(line.startswith("step ") for line in done.stdout.splitlines())
    calls, times = calls[-(steps - 1) * calls_a_step :], dict[int, list[float]]()
    spent = 0.0
    for rows, seconds in calls:
        spent += float(seconds) * 1000
        if int(rows):
            times.setdefault(int(rows), []).append(spent)
            spent = 0
    return times


def least_mean(runs: list[dict[int, list[float]]], rows: int) -> str:
    """Of the run that other programs disturbed the least."""
    means = [statistics.mean(run[rows]) for run in runs if rows in run]
    return f"{min(means):.2f}" if means else "–"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--peer", type=Path, help="another build of the runner, to time beside")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the bundle")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        stub, compiler = Path(scratch), Compiler.of_host()
        bundle = thin_bundle(args.keep or stub, args.context)
        write_stub(stub, compiler)
        runners = [build_runner(compiler), *([args.peer] if args.peer else [])]
        print("Mean ms of host time a step, with the NPU stubbed out; any peer's in brackets.\n")
        print("| sampler | decode, peaked | decode, flat | verify, peaked | verify, flat |")
        print("|---|---|---|---|---|")
        for title, sampler in SAMPLERS.items():
            cells = [title]
            for drafter, rows in (("none", 1), ("retrieval", 16)):
                for lead in LEADS.values():
                    settings = sampler | {"drafter": drafter}
                    ours, *peers = (
                        least_mean(
                            [step_times(r, bundle, stub, settings, lead) for _ in range(REPEATS)],
                            rows,
                        )
                        for r in runners
                    )
                    cells.append(" ".join([ours, *(f"({peer})" for peer in peers)]))
            print(f"| {' | '.join(cells)} |", flush=True)
        print("\nWhat npuc's estimates count:")
        manifest = bundle.manifest
        for step in (step for step in manifest.steps if step.kind != "prefill"):
            counted = host_microseconds(step, manifest.caches, step.rows)
            print(f"{step.kind}: {(counted + sampling_microseconds(step.vocabulary)) / 1000:.2f}")


if __name__ == "__main__":
    main()
