"""What drafts gain: tokens a step, the NPU's estimated speed-up with host time, and the CPU's.

    python -m benchmarks.speculation [MODEL] [--rows 8 16 32]

The peer is the same bundle with no drafts, in the same run. The NPU's steps are counted on the
CPU's 8-bit model, planned with the NPU's costs, since the twin would take an hour.
"""

import argparse
import functools
import shutil
import tempfile
import time
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs

import npuc
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.step.program import CacheBuffer, Program
from npuc.dialects.step.variants import caches, graphs
from npuc.importers.model import import_model
from npuc.passes.options import CompileOptions
from npuc.runtime.decoding import Record
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.bundle.programs import step_programs
from npuc.targets.bundle.step_costs import host_microseconds, sampling_microseconds
from npuc.tools.explain.sketch import sketch
from npuc.tools.speed.estimate import Estimator

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text())
SOC, CONTEXT, MOST_TOKENS, LOOP = "SA8255", 1024, 128, 12


@attrs.frozen
class Price:
    """A step on the NPU, and its estimated microseconds there."""

    step: Program
    caches: list[CacheBuffer]
    microseconds: float

    def with_host(self, rows: int, tokens: float) -> float:
        host = host_microseconds(self.step, self.caches, rows)
        return self.microseconds + host + tokens * sampling_microseconds(self.step.vocabulary)


def prices_by_rows(model: str, rows: Sequence[int]) -> dict[int, Price]:
    prices = {}
    for count in rows:
        module = import_model(model)
        flags = {"context": CONTEXT, "extra_graphs": False, "verify_rows": count}
        sketch(module, CompileOptions.from_flags(soc=SOC, **flags), legalize=True)
        lowered = {graph.sym_name.data: graph for graph in graphs(module)}
        buffers = [cache.describe() for cache in caches(module)]
        with Estimator(SOC) as estimator:
            for step in step_programs(module):
                if step.kind != "prefill" and step.rows not in prices:
                    costs = (estimator.extrapolated(graph_of(lowered[n])) for n in step.graphs())
                    prices[step.rows] = Price(step, buffers, sum(c.microseconds for c in costs))
    return prices


def before_any_loop(tokens: list[int]) -> list[int]:
    """The reply up to where it starts to repeat a run of its own, which any drafter would guess."""
    seen = set()
    for start in range(len(tokens) - LOOP + 1):
        if (run := tuple(tokens[start : start + LOOP])) in seen:
            return tokens[:start]
        seen.add(run)
    return tokens


def planned_as_npu(bundle: Bundle, verify: Price, decode: Price, folder: Path) -> Bundle:
    """A copy with the same CPU functions, and with the rows and the costs of these NPU steps."""
    like = {"verify": verify.step, "decode": decode.step}
    steps = tuple(
        attrs.evolve(step, context=CONTEXT, rows=npu.rows, costs=npu.costs, target="npu")
        if (npu := like.get(step.kind))
        else attrs.evolve(step, costs=(10**8,))
        for step in bundle.manifest.steps
    )
    shutil.copytree(bundle.path, folder, dirs_exist_ok=True)
    attrs.evolve(bundle.manifest, steps=steps).write(folder)
    return Bundle.open(folder)


def checked(record: Record, prompt: str, expected: list[int]) -> Record:
    if record.tokens != expected:
        raise SystemExit(f"drafts changed the reply to: {prompt}")
    return record


def race(
    models: Mapping[str, npuc.Model], prompt: str, expected: list[int]
) -> dict[str, tuple[Record, float]]:
    """Each drafter's record and CPU seconds. They take turns, so other work slows them alike."""
    replies = {
        drafter: model.stream(prompt, speculate=drafter, max_tokens=len(expected))
        for drafter, model in models.items()
    }
    streams = {drafter: reply.stream_tokens() for drafter, reply in replies.items()}
    seconds = dict.fromkeys(models, 0.0)
    for place in range(len(expected)):
        for drafter, stream in streams.items():
            started = time.process_time()
            next(stream)
            seconds[drafter] += time.process_time() - started if place else 0
    return {d: (checked(replies[d].record, prompt, expected), seconds[d]) for d in models}


def report(title: str, compare: Callable[[str], tuple[Record, float, float]]) -> None:
    """`compare` gives a prompt's record with drafts, and the costs without and with them."""
    cells = [title]
    for prompts in PROMPTS.values():
        records, plain, ours = zip(*map(compare, prompts), strict=True)
        tokens = sum(len(record.tokens) - 1 for record in records)
        steps = sum(len(record.step_rows) for record in records)
        worst = min(a / b for a, b in zip(plain, ours, strict=True))
        cells += [f"{tokens / steps:.2f}", f"{sum(plain) / sum(ours):.2f}× ({worst:.2f}×)"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--only", choices=("npu", "cpu"))
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = {"mode": "cpu", "context": 4096, "verify_rows": max(args.rows), "gate": False}
        bundle = npuc.compile(args.model, Path(folder, "cpu"), **options)
        cpu = npuc.Model(bundle, threads=args.threads)
        replies = {
            prompt: before_any_loop(cpu.generate(prompt, max_tokens=MOST_TOKENS).tokens)
            for prompts in PROMPTS.values()
            for prompt in prompts
        }
        prices = {} if args.only == "cpu" else prices_by_rows(args.model, args.rows)
        print(f"{len(replies)} prompts, {sum(map(len, replies.values()))} tokens")
        for rows, price in prices.items():
            whole = price.with_host(rows, 1)
            print(
                f"{rows} rows: {price.microseconds / 1000:.2f} ms on {SOC}, {whole / 1000:.2f} "
                f"with the host, {whole / prices[1].with_host(1, 1):.3f}×"
            )
        columns = [f"{kind}: tokens a step | speed-up (worst prompt)" for kind in PROMPTS]
        print(f"\n| | {' | '.join(columns)} |\n|---|---|---|---|---|")

        def estimated(
            model: npuc.Model, drafter: str, rows: int, prompt: str
        ) -> tuple[Record, float, float]:
            reply = model.generate(prompt, speculate=drafter, max_tokens=len(replies[prompt]))
            record = checked(reply.record, prompt, replies[prompt])
            tokens, used = len(record.tokens) - 1, record.step_rows
            ours = sum(prices[1 if n == 1 else rows].with_host(n, tokens / len(used)) for n in used)
            return record, tokens * prices[1].with_host(1, 1), ours

        settings = [("lookahead", min(args.rows)), *(("retrieval", rows) for rows in args.rows)]
        for drafter, rows in settings if prices else ():
            planned = planned_as_npu(bundle, prices[rows], prices[1], Path(folder, "as-npu"))
            with npuc.Model(planned, threads=args.threads) as model:
                title = f"NPU estimate, {drafter}, {rows} rows"
                report(title, functools.partial(estimated, model, drafter, rows))
        if args.only == "npu":
            return
        models = {d: npuc.Model(bundle, threads=args.threads) for d in ("lookahead", "retrieval")}
        races = {p: race({"none": cpu, **models}, p, tokens) for p, tokens in replies.items()}

        def measured(drafter: str, prompt: str) -> tuple[Record, float, float]:
            record, seconds = races[prompt][drafter]
            return record, races[prompt]["none"][1], seconds

        for drafter in models:
            report(f"CPU measured, {drafter}", functools.partial(measured, drafter))


if __name__ == "__main__":
    main()
