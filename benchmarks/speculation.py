"""What drafts gain: tokens a step, the NPU's speed-up by the vendor's estimate, and the CPU's.

    python -m benchmarks.speculation [MODEL] [--rows 8 16 32]

The peer is the same bundle with no drafts, in the same run. The NPU's steps are counted on the
CPU's 8-bit model, planned with the NPU's costs, since the twin would take an hour.
"""

import argparse
import functools
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import attrs

import npuc
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.step.variants import graphs
from npuc.importers.model import import_model
from npuc.ir.tensors import shape_of
from npuc.passes.steps.specialize import SpecializePass
from npuc.runtime.decoding import Record
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.compiling.compile import Request
from npuc.tools.compiling.staging import content_key, run_cached
from npuc.tools.speed.estimate import Estimator

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text())
SOC, CONTEXT, MOST_TOKENS, LOOP = "SA8255", 1024, 128, 12


def cycles_by_rows(model: str, rows: Sequence[int]) -> dict[int, float]:
    steps = {"prefill": (), "verify": tuple(map(str, rows))}
    passes = [
        replace(each, **steps) if isinstance(each, SpecializePass) else each
        for each in Request.from_flags(soc=SOC, context=CONTEXT).passes()
    ]
    module = import_model(model)
    lowered = graphs(run_cached(module, passes, content_key(module)))
    with Estimator(SOC) as estimator:
        return {
            shape_of(f.args[0])[-1]: estimator.extrapolated(graph_of(f)).cycles for f in lowered
        }


def before_any_loop(tokens: list[int]) -> list[int]:
    """The reply up to where it starts to repeat a run of its own, which any drafter would guess."""
    seen = set()
    for start in range(len(tokens) - LOOP + 1):
        if (run := tuple(tokens[start : start + LOOP])) in seen:
            return tokens[:start]
        seen.add(run)
    return tokens


def planned_as_npu(bundle: Bundle, rows: int) -> Bundle:
    """The same CPU code, with the costs of an NPU whose verify graph has so many rows."""
    steps = tuple(
        attrs.evolve(step, target="npu", context=CONTEXT, rows=min(step.rows, rows))
        if step.kind != "prefill"
        else step
        for step in bundle.manifest.steps
    )
    return attrs.evolve(bundle, manifest=attrs.evolve(bundle.manifest, steps=steps))


def drafted(model: npuc.Model, drafter: str, prompt: str, expected: list[int]) -> Record:
    record = model.generate(prompt, speculate=drafter, max_tokens=len(expected)).record
    if record.tokens != expected:
        raise SystemExit(f"{drafter} changed the reply to: {prompt}")
    return record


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
        bundle = npuc.compile(args.model, folder, **options)
        cpu = npuc.Model(bundle, threads=args.threads)
        replies = {
            prompt: before_any_loop(cpu.generate(prompt, max_tokens=MOST_TOKENS).tokens)
            for prompts in PROMPTS.values()
            for prompt in prompts
        }
        cycles = {} if args.only == "cpu" else cycles_by_rows(args.model, args.rows)
        print(f"{len(replies)} prompts, {sum(map(len, replies.values()))} tokens")
        for rows, count in cycles.items():
            print(f"{rows} rows: {count / 1e6:.2f}M cycles on {SOC}, {count / cycles[1]:.3f}×")
        columns = [f"{kind}: tokens a step | speed-up (worst prompt)" for kind in PROMPTS]
        print(f"\n| | {' | '.join(columns)} |\n|---|---|---|---|---|")

        def estimated(
            model: npuc.Model, drafter: str, rows: int, prompt: str
        ) -> tuple[Record, float, float]:
            record = drafted(model, drafter, prompt, replies[prompt])
            ours = sum(cycles[1 if used == 1 else rows] for used in record.step_rows)
            return record, (len(record.tokens) - 1) * cycles[1], ours

        def measured(drafter: str, prompt: str) -> tuple[Record, float, float]:
            plain, record = (drafted(cpu, d, prompt, replies[prompt]) for d in ("none", drafter))
            return record, plain.decode_s, record.decode_s

        settings = [("lookahead", min(args.rows)), *(("retrieval", rows) for rows in args.rows)]
        for drafter, rows in settings if cycles else ():
            with npuc.Model(planned_as_npu(bundle, rows), threads=args.threads) as model:
                title = f"NPU estimate, {drafter}, {rows} rows"
                report(title, functools.partial(estimated, model, drafter, rows))
        for drafter in () if args.only == "npu" else ("lookahead", "retrieval"):
            report(f"CPU measured, {drafter}", functools.partial(measured, drafter))


if __name__ == "__main__":
    main()
