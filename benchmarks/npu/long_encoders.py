"""Qualcomm's estimate of a long encoder's layers, beside graphs that were written by hand.

    python -m benchmarks.npu.long_encoders whisper-base --baseline per-head.json batched.json

Each baseline is a QNN JSON graph of `--layers` such layers alone. SigLIP's are SmolVLM-256M's.
No weight is needed, since the estimate reads none.
"""

import argparse
import json
import re
import tempfile
from math import isqrt
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from benchmarks.npu.common import millions
from npuc.dialects.qnn.convert import graph_of
from npuc.dialects.qnn.graph import Graph
from npuc.dialects.qnn.json_format import read_graph
from npuc.dialects.qnn.subgraphs import subgraph
from npuc.dialects.step.variants import graphs
from npuc.importers.checkpoint import read_config
from npuc.passes.options import CompileOptions
from npuc.tools.explain.sketch import sketch
from npuc.tools.speed.estimate import Estimator

SHAPES = {"whisper-base": (512, 8, 1500), "siglip-base": (768, 12, 1024)}
"""The width, the heads and the rows."""
_IN_LAYERS = re.compile(r"encoder\.layer|post_layernorm")
_SMALL_DECODER = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
_SMALL_DECODER |= {"num_hidden_layers": 1, "num_attention_heads": 1}


def layers_of(name: str, count: int, options: CompileOptions) -> Graph:
    width, heads, rows = SHAPES[name]
    settings = {"model_type": "whisper", "d_model": width, "max_source_positions": rows}
    settings |= {"encoder_layers": count, "encoder_ffn_dim": 4 * width, "decoder_layers": 1}
    settings |= {"encoder_attention_heads": heads, "decoder_attention_heads": 1}
    if name.startswith("siglip"):
        tower = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": count}
        tower |= {"num_attention_heads": heads, "patch_size": 16, "image_size": 16 * isqrt(rows)}
        settings = {"model_type": "idefics3", "image_token_id": 1, "scale_factor": 4}
        settings |= {"vision_config": tower, "text_config": _SMALL_DECODER}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        Path(folder, "preprocessor_config.json").write_text("{}")
        config = read_config(folder)
    module = ModuleOp([*config.other_functions(), config.function()])
    sketch(module, options.for_speech(config.longest_context), legalize=True)
    whole = graph_of(graphs(module, "npu")[0])
    # The baselines end with the last norm too.
    return subgraph(whole, [node for node in whole.nodes if _IN_LAYERS.search(str(node.source))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--baseline", type=Path, nargs="+", required=True, metavar="GRAPH.json")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--soc", default="SA8255")
    args = parser.parse_args()
    rows = {path.name: read_graph(path) for path in args.baseline}
    rows["npuc"] = layers_of(args.shape, args.layers, CompileOptions(soc=args.soc))
    with Estimator(args.soc) as estimator:
        cycles = {name: estimator.whole(graph).cycles for name, graph in rows.items()}
    least = min(cycles[path.name] for path in args.baseline)
    print(f"| {args.shape}, {args.layers} layers on {args.soc} | estimated cycles | ratio |")
    print("|---|---|---|")
    for name, count in cycles.items():
        print(f"| {name} | {millions(count)} | {count / least:.2f} |")


if __name__ == "__main__":
    main()
