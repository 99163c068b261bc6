"""npuc's estimates beside the speeds that Qualcomm has published from devices.

    python -m benchmarks.npu.published [published | one-graph]

The graphs are lowered without data, and scaled up from a few layers and a part of the vocabulary.
`one-graph` compares the ways to serve a chip that cannot share weights.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.npu.scaled import Scaled
from npuc.tools.speed.estimate import Estimator

# Tokens a second under GenieX 0.11 with QAIRT 2.50, prefill and decode, by context. They are from
# qualcomm/ai-hub-models (BSD-3-Clause), models/qwen3_0_6b/perf.yaml at commit 5e8281f.
PUBLISHED = {
    "QCS9075": {512: (4650, 64.8), 1024: (4442, 62.2), 4096: (2403, 31.1)},
    "SM8850": {512: (7386, 88.8), 1024: (6241, 87.8)},
}
THEIR_RECIPE = 'base = "w4a16-pc"\n[modules]\nlm_head = "w8a16"\n'


def speeds(folder: Path, soc: str, **flags: Any) -> str:
    """Tokens a second, for prefill at full context and for decode, with the host's time."""
    with Estimator(soc) as estimator:
        model = Scaled("qwen3-0.6b", folder, estimator, extra_graphs=False, **flags)
        chunk, decode = model.steps[0], model.steps[-1]
        prefill = chunk.rows / model.microseconds(chunk, chunk.rows, False)
        return f"{1e6 * prefill:,.0f} / {1e6 / model.microseconds(decode, 1, True):.1f}"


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
