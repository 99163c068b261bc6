"""npuc's estimates beside the speeds that Qualcomm has published from devices.

    python -m benchmarks.npu.published [published | one-graph]

The graphs are lowered without data, and scaled up from a few layers and a part of the vocabulary.
`one-graph` compares the ways to serve a chip that cannot share weights.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import attrs

from benchmarks.random_checkpoints import SHAPES, write_random_checkpoint
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.step.program import CacheBuffer, Program
from npuc.dialects.step.variants import caches, graphs
from npuc.importers.model import import_model
from npuc.ir import remarks
from npuc.passes.options import CompileOptions
from npuc.targets.bundle.programs import step_programs
from npuc.targets.bundle.step_costs import host_microseconds, sampling_microseconds
from npuc.tools.explain.sketch import sketch
from npuc.tools.speed.estimate import Estimator

# Tokens a second under GenieX 0.11 with QAIRT 2.50, prefill and decode, by context. They are from
# qualcomm/ai-hub-models (BSD-3-Clause), models/qwen3_0_6b/perf.yaml at commit 5e8281f.
PUBLISHED = {
    "QCS9075": {512: (4650, 64.8), 1024: (4442, 62.2), 4096: (2403, 31.1)},
    "SM8850": {512: (7386, 88.8), 1024: (6241, 87.8)},
}
THEIR_RECIPE = 'base = "w4a16-pc"\n[modules]\nlm_head = "w8a16"\n'
SHAPE, FEW_TOKENS, MORE_TOKENS = "qwen3-0.6b", 1024, 17408


@attrs.frozen
class Sample:
    """Microseconds on the NPU by step, without its logits and with them."""

    steps: tuple[Program, ...]
    caches: list[CacheBuffer]
    times: list[tuple[float, float]]


def sample(folder: Path, layers: int, vocabulary: int, flags: dict[str, Any]) -> Sample:
    if not (model := folder / f"{layers}-{vocabulary}").exists():
        write_random_checkpoint(model, SHAPE, layers, vocab_size=vocabulary)
    module, options = import_model(model), CompileOptions.from_flags(extra_graphs=False, **flags)
    with remarks.receiving(lambda _: None), Estimator(options.chip) as estimator:
        sketch(module, options, legalize=True)
        time = {f.sym_name.data: estimator.whole(graph_of(f)).microseconds for f in graphs(module)}
    steps = step_programs(module)
    times = [
        (sum(time[name] for name in step.graphs(False)), sum(time[name] for name in step.graphs()))
        for step in steps
    ]
    return Sample(steps, [cache.describe() for cache in caches(module)], times)


def speeds(folder: Path, **flags: Any) -> str:
    """Tokens a second, for prefill at full context and for decode, with the host's time."""
    layers, vocabulary = SHAPES[SHAPE]["num_hidden_layers"], SHAPES[SHAPE]["vocab_size"]
    sizes = (1, FEW_TOKENS), (3, FEW_TOKENS), (1, MORE_TOKENS)
    least, deeper, wider = (sample(folder, *size, flags) for size in sizes)

    def scaled(step: int, with_logits: bool, kept: int) -> float:
        base, deep, wide = (each.times[step][with_logits] for each in (least, deeper, wider))
        head = (wide - base) * (vocabulary - FEW_TOKENS) / (MORE_TOKENS - FEW_TOKENS)
        host = host_microseconds(least.steps[step], least.caches * layers, kept, drafts=False)
        logits = head + sampling_microseconds(vocabulary) if with_logits else 0
        return base + (deep - base) * (layers - 1) / 2 + logits + host

    rows = least.steps[0].rows
    return f"{1e6 * rows / scaled(0, False, rows):,.0f} / {1e6 / scaled(-1, True, 1):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=("published", "one-graph"), default="published")
    table = parser.parse_args().table
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (recipe := folder / "recipe.toml").write_text(THEIR_RECIPE)
        if table == "published":
            print("| SoC | context | published | estimated |\n|---|---|---|---|")
            for soc, by_context in PUBLISHED.items():
                for context, (prefill, decode) in by_context.items():
                    ours = speeds(folder, soc=soc, context=context, quant=str(recipe))
                    print(f"| {soc} | {context} | {prefill:,} / {decode} | {ours} |", flush=True)
        else:
            print("| graphs | SM8450 | SA8255 |\n|---|---|---|")
            for rows in (None, 16, 32, 64):
                flags = {"one_graph": bool(rows), "chunk": rows}
                cells = [speeds(folder, soc=soc, **flags) for soc in ("SM8450", "SA8255")]
                title = f"one of {rows} rows" if rows else "prefill and decode"
                print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
