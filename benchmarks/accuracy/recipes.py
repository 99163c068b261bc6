"""Each recipe's accuracy on the twin, its size and its time, beside llama.cpp's weight formats.

    python -m benchmarks.accuracy.recipes --text wiki.test.raw [--windows N] [RECIPE ...]

Q8_0 and Q4_0 are the same model with its weights rounded by llama.cpp's `gguf` package, run in
float. That flatters them a little, since llama.cpp rounds activations too.
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from benchmarks.accuracy import building
from npuc.dialects import llm, qdq
from npuc.dialects.blocks import as_blocks
from npuc.dialects.encodings import Blockwise, PerTensor
from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import import_model
from npuc.ir.arrays import Array
from npuc.ir.tensors import shape_of, size_in_bytes
from npuc.ir.weights import from_array
from npuc.runtime.scoring import Score

PEERS = ("Q8_0", "Q4_0")
MIXED = str(Path(__file__).parents[1] / "npu" / "w4a16-mixed.toml")
RECIPES = (
    "w8a16",
    "w8a16:kv16",
    "w8a8",
    "auto",
    MIXED,
    "w4a16-b16",
    "w4a16",
    "w4a16-b64",
    "w4a16-pc",
)


def weight_bytes(module: ModuleOp) -> int:
    """Every constant with its scales, and with 4-bit codes two to a byte."""
    total = 0
    for op in (op for op in module.walk() if isinstance(op, llm.WeightOp)):
        encoding, size = qdq.encoding_of(op.result), size_in_bytes(op.result)
        if isinstance(encoding, Blockwise):
            size = size // 2 + shape_of(op.result)[0] * (4 + encoding.blocks)
        elif not isinstance(encoding, PerTensor | None):
            size = size * (encoding.bits or 8) // 8 + shape_of(op.result)[0] * 4
        total += size
    return total


def rounded_by_gguf(model: str, name: str) -> tuple[ModuleOp, int]:
    """As llama.cpp's quantizer has it, the table that the LM head shares stays at Q8_0."""
    module, done = import_model(model), {}
    weights = [op for op in module.walk() if isinstance(op, llm.WeightOp)]
    for op in (op for op in weights if len(shape_of(op.result)) == 2):
        if op.weight not in done:
            kind = "Q8_0" if op in (weights[0], weights[-1]) else name
            packed = gguf.quantize(op.read(), gguf.GGMLQuantizationType[kind])
            blocks = as_blocks(from_array(packed), kind.lower(), shape_of(op.result)[1])
            done[op.weight] = (blocks, packed.nbytes)
        op.attributes["value"] = llm.WeightAttr(done[op.weight][0])
    return module, sum(size for _, size in done.values())


def in_float(module: ModuleOp, tokens: list[int]) -> Array:
    return logits_of(module, tokens[:-1])[len(tokens) // 2 :]


def cell(found: Iterable[Array], expected: list[Path], windows: list[list[int]]) -> str:
    score = Score()
    for ours, path, tokens in zip(found, expected, windows, strict=True):
        score.add(ours, np.load(path), tokens[len(tokens) // 2 + 1 :])
    return f"{score.kl:.4f} | {score.perplexity:.2f} ({score.float_perplexity:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=(*RECIPES, *PEERS), metavar="RECIPE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True, help="prose, such as WikiText-2")
    parser.add_argument("--windows", type=int, default=16, help="the most windows of the prose")
    parser.add_argument("--soc", default="SM8650")
    parser.add_argument("--binaries", action="store_true", help="also finalize, and give the size")
    args = parser.parse_args()
    tokenizer, exact = open_checkpoint(args.model).require_tokenizer(), import_model(args.model)
    samples = building.texts(tokenizer, args.text.read_text("utf-8"))
    samples["prose"] = samples["prose"][: args.windows]
    columns = " | ".join(f"{name}: KL | perplexity (float)" for name in samples)
    print(f"| recipe | weights, MB | CPU s | {columns} |\n{'|---' * (3 + 2 * len(samples))}|")
    with tempfile.TemporaryDirectory() as folder:
        expected = {
            name: [Path(folder, f"{name}{at}.npy") for at in range(len(windows))]
            for name, windows in samples.items()
        }
        for name, windows in samples.items():
            for path, tokens in zip(expected[name], windows, strict=True):
                np.save(path, in_float(exact, tokens))
        for number, recipe in enumerate(args.recipes):
            if recipe in PEERS:
                module, size = rounded_by_gguf(args.model, recipe)
                cells = [f"{size / 1e6:.1f}", ""]
                for name, windows in samples.items():
                    found = (in_float(module, tokens) for tokens in windows)
                    cells.append(cell(found, expected[name], windows))
            else:
                quant, _, cache = recipe.partition(":kv")
                module, seconds = building.quantize(
                    args.model, quant=quant, kv_bits=int(cache or 8)
                )
                place = Path(folder, f"bundle{number}")
                bundle = building.build(module, place, args.soc, 256, 512, args.binaries)
                binary = sum(path.stat().st_size for path in place.glob("*.bin"))
                size = f"{weight_bytes(module) / 1e6:.1f}"
                cells = [
                    f"{size} (binary {binary / 1e6:.1f})" if binary else size,
                    f"{seconds:.0f}",
                ]
                for name, windows in samples.items():
                    cells.append(
                        cell(building.logits(bundle, "twin", windows), expected[name], windows)
                    )
            print(f"| {recipe} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
