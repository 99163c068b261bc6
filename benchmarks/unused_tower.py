"""What a bundle that can see pays for it when it decodes text, beside its `--text-only` twin.

    python -m benchmarks.unused_tower BUNDLE TEXT_ONLY_BUNDLE

Cycles are the backend's estimates. The host's time is measured as benchmarks/host_time.py does,
with a stub in place of the NPU, in rounds that take the bundles in turn.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.host_time import LEADS, TOKENS, step_times, write_stub
from npuc.runtime.device.build import build_runner
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu.build import Compiler
from npuc.tools.speed.estimate import BundleCosts, Estimator

ROUNDS = 9


def decode_cycles(bundle: Bundle, context: int) -> float:
    step = next(x for x in bundle.manifest.steps if (x.kind, x.context) == ("decode", context))
    with Estimator(str(bundle.manifest.soc)) as estimator:
        costs = BundleCosts(bundle, estimator)
        return sum(estimator.whole(costs.graph(x), costs.options).cycles for x in step.graphs())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs=2)
    bundles = [*map(Bundle.open, parser.parse_args().bundles)]
    context, rounds = bundles[1].manifest.context, []
    settings = {"drafter": "none", "prompt": [5 + n % 200 for n in range(context - 2 * TOKENS)]}
    with tempfile.TemporaryDirectory() as stub:
        write_stub(Path(stub), compiler := Compiler.of_host())
        runner = build_runner(compiler)
        for _ in range(ROUNDS):
            times = (step_times(runner, x, Path(stub), settings, LEADS["peaked"]) for x in bundles)
            rounds.append([statistics.median(each[1]) for each in times])
    print("| bundle | estimated cycles | host's microseconds |\n|---|---|---|")
    for bundle, each in zip(bundles, zip(*rounds, strict=True), strict=True):
        cycles = decode_cycles(bundle, context)
        print(f"| {bundle.path.name} | {cycles:,.0f} | {1000 * statistics.median(each):.1f} |")


if __name__ == "__main__":
    main()
