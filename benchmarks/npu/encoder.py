"""Qualcomm's estimate of an encoder's cycles, beside that of graphs that were written by hand.

    python -m benchmarks.npu.encoder --baseline per-head.json batched.json

Each baseline is a QNN JSON graph of the same model's layers alone, for as many tokens.
"""

import argparse
import tempfile
from pathlib import Path

import npuc
from benchmarks.npu.common import millions
from npuc.dialects.qnn.json_format import read_graph
from npuc.dialects.qnn.subgraphs import subgraph
from npuc.tools.speed.estimate import Estimator
from npuc.tools.speed.layers import layer_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, nargs="+", required=True, metavar="GRAPH.json")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--soc", default="SA8255")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Estimator(args.soc) as estimator:
        output = Path(folder, "bundle")
        bundle = npuc.compile(args.model, output, soc=args.soc, length=[args.tokens], gate=False)
        step = next(step for step in bundle.manifest.steps if step.rows == args.tokens)
        files = (bundle.manifest.graphs[name].file for name in step.graphs())
        ours = [read_graph(output / str(file)) for file in files]
        layers = ([node for node in each.nodes if layer_of(node) is not None] for each in ours)
        rows = {path.name: [read_graph(path)] for path in args.baseline} | {
            "npuc, the layers alone": [
                subgraph(*x) for x in zip(ours, layers, strict=True) if x[1]
            ],
            "npuc, with its embedding tables": ours,
        }
        cycles = {name: sum(estimator.whole(g).cycles for g in each) for name, each in rows.items()}
    least = min(cycles[path.name] for path in args.baseline)
    print(f"| {args.tokens} tokens on {args.soc} | estimated cycles | ratio |\n|---|---|---|")
    for name, count in cycles.items():
        print(f"| {name} | {millions(count)} | {count / least:.2f} |")


if __name__ == "__main__":
    main()
