"""Decode and a long prompt on the shapes that people ship, beside the baseline at `w8a16`.

    python -m benchmarks.npu.decoding [SHAPE ...] [--soc SOC ...]
    python -m benchmarks.npu.decoding SHAPE --write DIR

The times are estimates, with the host's. `fast` is priced between a model that is all at 4 bits and
one at 8, by its budget. `--write` saves whole decode graphs instead, for another tool to estimate.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

from benchmarks.npu.scaled import Scaled
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.qnn.json_format import write_graph
from npuc.dialects.qnn.subgraphs import without_weights
from npuc.dialects.step.variants import graphs
from npuc.passes.stages.quantization import USUAL_SHARE
from npuc.runtime.planning import cheapest, plan_prefill
from npuc.targets.bundle.step_costs import layout_microseconds
from npuc.tools.speed.estimate import Estimator

# Nothing was tuned on the last.
CONTEXTS = {"smollm2-135m": 1024, "smollm2-1.7b": 4096, "qwen3-0.6b": 4096, "llama-3.2-1b": 4096}
BUILDS = {"baseline": {"lowering": "baseline"}, "w8a16": {}, "fast": {"quant": "fast"}}
_AT_8_BITS = 2 * USUAL_SHARE - 1
_PROMPT = 3500
_BYTES_A_CYCLE = {"SA8255": 30.0, "SA8797": 39.0}
"""What the estimator gives one large projection."""


def decode(model: Scaled, position: int) -> tuple[float, float]:
    """Microseconds, and the NPU's cycles."""
    step = cheapest(model.steps, position, 1)
    assert step is not None
    return model.microseconds(step, 1, True), model.npu(step, True).cycles


def prompt(model: Scaled, tokens: int) -> float:
    plan = plan_prefill(model.steps, 0, tokens)
    spent = sum(model.microseconds(*move, at == len(plan) - 1) for at, move in enumerate(plan))
    starts = itertools.accumulate(rows for _, rows in plan)
    for ((before, _), (after, _)), cached in zip(itertools.pairwise(plan), starts, strict=False):
        spent += layout_microseconds(before, after, model.caches, cached)
    return spent


def report(shape: str, models: dict[str, Scaled], soc: str) -> None:
    context, usual = CONTEXTS[shape], models["w8a16"]
    rungs = ", ".join(map(str, usual.options.rung)) or "none"
    for position in (300, context - 96 if context > 1024 else context - 1):
        base, wide, narrow = (decode(model, position) for model in models.values())
        fast = [n + _AT_8_BITS * (w - n) for n, w in zip(narrow, wide, strict=True)]
        cache = position * sum(each.bytes_a_token for each in usual.caches)
        cells = [f"{base[1] / 1e6:.1f}M"]
        for (time, cycles), share in ((wide, 1), (fast, USUAL_SHARE)):
            least = (usual.config.parameters * share + cache) / _BYTES_A_CYCLE[soc]
            cells.append(f"{time / base[0]:.3f} ({cycles / 1e6:.1f}M, {cycles / least:.2f})")
        print(f"| {shape} | {soc} | {rungs} | decode at {position} | {' | '.join(cells)} |")
    if context > _PROMPT:
        ratio = prompt(usual, _PROMPT) / prompt(models["baseline"], _PROMPT)
        print(f"| {shape} | {soc} | {rungs} | a prompt of {_PROMPT} | | {ratio:.3f} | |")


def write(models: dict[str, Scaled], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for build, model in models.items():
        for function in graphs(model.lowered(model.config.layers, model.config.vocabulary)):
            if (graph := graph_of(function)).name.startswith("token_ar1_"):
                write_graph(without_weights(graph), folder / f"{build}-{graph.name}.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(CONTEXTS))
    parser.add_argument("--soc", action="append", choices=list(_BYTES_A_CYCLE))
    parser.add_argument("--write", type=Path, metavar="DIR")
    args = parser.parse_args()
    print("In brackets: the NPU's cycles, and those over what the bytes alone would take.\n")
    print("| shape | SoC | rungs | work | baseline | w8a16 | fast |\n" + "|---" * 7 + "|")
    for shape, soc in itertools.product(args.shapes or CONTEXTS, args.soc or _BYTES_A_CYCLE):
        with tempfile.TemporaryDirectory() as scratch, Estimator(soc) as estimator:
            whole = {"context": CONTEXTS[shape], "max_shard_size": "2GiB"}
            models = {
                name: Scaled(shape, Path(scratch), estimator, **whole, **flags)
                for name, flags in BUILDS.items()
            }
            write(models, args.write) if args.write else report(shape, models, soc)


if __name__ == "__main__":
    main()
