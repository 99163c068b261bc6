"""The KL that the twin reports, beside the one that Qualcomm's emulator gives.

    python -m benchmarks.accuracy.twin --text wiki.test.raw [--quant RECIPE] [--tokens N] [SOC ...]

The emulator is slow. With `--first SIZE` it runs only a first shard, and the twin the rest.
"""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path

import attrs

from benchmarks.accuracy import building
from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import import_model
from npuc.ir.arrays import Array
from npuc.runtime.executors import Executor, graph_loader
from npuc.runtime.htp.emulator import Emulator
from npuc.runtime.scoring import Score
from npuc.targets.socs import find_soc
from npuc.tools.compiling.jobs import JobOptions, run_jobs
from npuc.tools.speed.layers import layer_of

ROWS = 128


@attrs.frozen
class Mixed:
    """Runs the graphs of some binaries on the emulator, and the others on the twin."""

    emulated: frozenset[str]
    emulator: Emulator
    twin: Executor

    def run(self, graph: str, inputs: Mapping[str, Array], /) -> Mapping[str, Array]:
        return (self.emulator if graph in self.emulated else self.twin).run(graph, inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("socs", nargs="*", default=("SM8450", "SM8650"), metavar="SOC")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--quant", default="w8a16")
    parser.add_argument("--tokens", type=int, default=128, help="every one is scored")
    parser.add_argument("--first", metavar="SIZE", help="the most weights in a shard, as 700MB")
    args = parser.parse_args()
    tokenizer = open_checkpoint(args.model).require_tokenizer()
    tokens = tokenizer.encode(args.text.read_text("utf-8"))[: args.tokens + 1]
    exact = logits_of(import_model(args.model), tokens[:-1])

    def kl(found: Array, expected: Array = exact) -> float:
        score = Score()
        score.add(found, expected, tokens[1:])
        return score.kl

    print("| SoC | layers emulated | the twin's KL | the emulator's | ratio | between the two |")
    print("|---" * 6 + "|")
    for soc in map(find_soc, args.socs):
        module = building.quantize(args.model, soc.name, quant=args.quant)
        with tempfile.TemporaryDirectory() as folder:
            place, context = Path(folder, "bundle"), max(args.tokens, ROWS)
            begun = building.build(
                module, place, soc.name, ROWS, context, max_shard_size=args.first
            )
            bundle, jobs = begun.preview(), begun.jobs[: 1 if args.first else None]
            run_jobs(jobs, JobOptions())
            names = frozenset(path.stem for job in jobs for path in job.graphs)
            nodes = [node for name in names for node in graph_loader(bundle)(name).nodes]
            last = max(layer_of(node) or 0 for node in nodes)
            twin = building.twin_of(bundle)
            with Emulator(soc, [job.output for job in jobs]) as emulator:
                ours, theirs = (
                    building.logits(bundle, npu, [tokens], whole=True)[0]
                    for npu in (twin, Mixed(names, emulator, twin))
                )
        figures = f"{kl(ours):.5f} | {kl(theirs):.5f} | {kl(ours) / kl(theirs):.2f}"
        print(f"| {soc} | 0 to {last} | {figures} | {kl(ours, theirs):.5f} |", flush=True)


if __name__ == "__main__":
    main()
