"""What it costs for one conversation to take its turn from another.

    python -m benchmarks.conversations BUNDLE

Times are the CPU time of one x86 core, not a phone's. Only the change of turn is timed: no graph
runs in it, so the caches are filled by keeping one step's entry over and over.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from npuc.ir.sizes import size_text
from npuc.runtime.executors import open_npu
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle

ROUNDS = 40


def fill(stepper: Stepper, tokens: int) -> None:
    stepper.start(tokens)
    stepper.step([0], [0], [-1], [])
    for _ in range(tokens):
        stepper.commit([0])


def milliseconds_to_enter(stepper: Stepper) -> float:
    started = time.thread_time()
    stepper.rewind(stepper.cached)  # which takes the turn, and forgets nothing
    return (time.thread_time() - started) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    bundle = Bundle.open(parser.parse_args().bundle)
    with ExitStack() as stack:
        first = Stepper(bundle, open_npu(bundle, "twin", stack, 1), 1)
        both = (first, first.conversation())
        print("tokens in each, the size of each one's entries, and ms for a change of turn")
        for tokens in (bundle.manifest.context // 8, bundle.manifest.context - 1):
            for each in both:
                fill(each, tokens)
            size = sum(first.entries(cache).nbytes for cache in bundle.manifest.caches)
            times = [milliseconds_to_enter(each) for _ in range(ROUNDS) for each in both]
            print(f"{tokens:6} {size_text(size):>9} {statistics.median(times):7.3f}")


if __name__ == "__main__":
    main()
