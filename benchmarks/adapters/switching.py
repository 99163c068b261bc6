"""Two adapters on one bundle that was compiled before they were trained.

    npuc compile HuggingFaceTB/SmolLM2-135M-Instruct --soc SM8650 --adapter-rank 16 -o DIR/bundle
    python -m benchmarks.adapters.train DIR
    python -m benchmarks.adapters.switching DIR [scores] [switch] [cycles]

Scores are on the twin, and cycles are Qualcomm's estimates. A switch is timed on this machine's
CPU, from reading the file to having its values where the NPU would read them.
"""

import json
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import npuc
from benchmarks.adapters.tasks import TASKS
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.qnn.graph import Graph
from npuc.dialects.step.variants import graphs
from npuc.importers.model import import_model
from npuc.runtime.executors import open_npu
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle, Manifest
from npuc.targets.bundle.programs import step_programs
from npuc.tools.compiling.compile import Request
from npuc.tools.explain.sketch import sketch
from npuc.tools.speed.estimate import Estimator

ROUNDS, TRIED_WITHOUT = 20, 20


def right(stepper: Stepper, items: list[dict[str, Any]]) -> list[bool]:
    """Whether the greedy reply to each is its answer, token for token, and then ends."""
    found = []
    for item in items:
        stepper.rewind(0)
        logits = stepper.prefill(item["prompt"] + item["answer"][:-1], len(item["prompt"]) - 1)
        found.append(logits.argmax(axis=1).tolist() == item["answer"])
    return found


def scores(stepper: Stepper, folder: Path) -> None:
    for task in TASKS:
        started, file = time.process_time(), folder / f"{task}.adapter"
        report = npuc.adapt(stepper.bundle, folder / task, file)
        seconds = time.process_time() - started
        items = json.loads((folder / task / "held_out.json").read_text())
        stepper.adapt(None)
        without = sum(right(stepper, items[:TRIED_WITHOUT]))
        stepper.adapt(file)
        ours, theirs = right(stepper, items), [item["is_right"] for item in items]
        print(
            f"{task}: {sum(ours) / len(items):.1%} of {len(items)} right, and "
            f"{sum(theirs) / len(items):.1%} in PEFT's float merge; "
            f"{sum(a != b for a, b in zip(ours, theirs, strict=True))} differ; "
            f"{without} of {TRIED_WITHOUT} right with no adapter\n"
            f"  {report['bytes'] / 1e6:.1f} MB, made in {seconds:.0f} CPU seconds with the gate; "
            f"KL {report['gate']['kl']:.4f}; strength up to {report['most_strength']}",
            flush=True,
        )


def switch(stepper: Stepper, folder: Path) -> None:
    times: dict[tuple[str, float], list[float]] = {(t, s): [] for s in (1, 0.5) for t in TASKS}
    for _ in range(ROUNDS):
        for (task, strength), taken in times.items():
            started = time.thread_time()
            stepper.adapt(folder / f"{task}.adapter", strength)
            taken.append(1000 * (time.thread_time() - started))
    for (task, strength), taken in times.items():
        middle, worst = statistics.median(taken), max(taken)
        print(f"a switch to {task} at strength {strength}: {middle:.1f} ms, at worst {worst:.1f}")


def lowered(manifest: Manifest, rank: int | None) -> dict[str, Graph]:
    """The whole model's graph for each kind of step, with made-up ranges."""
    flags = {"soc": manifest.soc, "extra_graphs": False, "adapter_rank": rank}
    sketch(module := import_model(str(manifest.model)), Request.from_flags(**flags).options, True)
    first = {step.graphs()[0]: step.kind for step in step_programs(module)}
    return {first[name]: graph_of(f) for f in graphs(module) if (name := f.sym_name.data) in first}


def cycles(manifest: Manifest) -> None:
    both = [lowered(manifest, rank) for rank in (None, manifest.reports["adapter_rank"])]
    for soc, kind in (("SA8255", "decode"), ("SA8797", "decode"), ("SA8255", "prefill")):
        with Estimator(soc) as estimator:
            cost = estimator.whole if kind == "decode" else estimator.extrapolated
            before, after = (cost(each[kind]).cycles for each in both)
        figures = f"{before / 1e6:.2f}M cycles, and {after / 1e6:.2f}M with the room"
        print(f"{soc} {kind}: {figures} ({after / before - 1:+.1%})", flush=True)


def main(folder: Path, *parts: str) -> None:
    bundle, parts = Bundle.open(folder / "bundle"), parts or ("scores", "switch", "cycles")
    with ExitStack() as stack:
        stepper = stack.enter_context(Stepper(bundle, open_npu(bundle, "twin", stack)))
        for part in (scores, switch):
            if part.__name__ in parts:
                part(stepper, folder)
    if "cycles" in parts:
        cycles(bundle.manifest)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
