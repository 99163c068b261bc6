"""Each recipe's accuracy on the twin, its size and its time, beside llama.cpp.

    python -m benchmarks.accuracy.recipes --text wiki.test.raw [--llama-cpp] [RECIPE ...]

A recipe is a name or a file for `--quant`, perhaps followed by `:kv16`; or one of llama.cpp's
formats, which llama-cpp-python makes and runs on the same tokens. Its CPU kernels round activations
to 8 bits. With `:float` after a format they don't, since the rounded weights are held as float16.
"""

import argparse
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from benchmarks.accuracy import building, llama_cpp
from npuc.dialects import llm, qdq
from npuc.dialects.encodings import Blockwise, PerTensor
from npuc.dialects.model.entries import entries
from npuc.dialects.model.ports import Text
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import import_model
from npuc.ir.rewriting import returned
from npuc.ir.tensors import shape_of, size_in_bytes
from npuc.passes.quant.sweep import Sweep
from npuc.runtime.scoring import Score

RECIPES = ("w8a16", "w8a16:kv16", "w8a8", "auto", "fast", "w4a16", "w4a16-pc")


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


def float_logits(
    model: str, texts: dict[str, list[list[int]]], work: Path
) -> dict[str, list[Path]]:
    """A file for each window's second half. The weights are read once for all of them."""

    def path_of(tokens: list[int]) -> Path:
        return work / f"{zlib.crc32(repr((model, tokens)).encode())}.npy"

    if missing := [each for text in texts.values() for each in text if not path_of(each).exists()]:
        found = entries(import_model(model))
        function = found[entry := next(each for each in found if each.generates)][0]
        sweep = Sweep(function, [entry.arguments(Text(tokens[:-1])) for tokens in missing])
        for op in sweep.ops():
            sweep.run(op)
        for tokens, logits in zip(missing, sweep[returned(function).operands[0]], strict=True):
            np.save(path_of(tokens), logits[len(tokens) // 2 :])
    return {name: [*map(path_of, windows)] for name, windows in texts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--text", type=Path, required=True, help="prose, such as WikiText-2")
    parser.add_argument("--windows", type=int, default=3, help="the most windows of each text")
    parser.add_argument("--soc", action="append", help="by default SM8650; it may be repeated")
    parser.add_argument("--llama-cpp", action="store_true", help="add its formats to the usual")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keeps one model's float logits")
    args = parser.parse_args()
    tokenizer = (checkpoint := open_checkpoint(args.model)).require_tokenizer()
    texts = building.texts(tokenizer, args.text.read_text("utf-8"))
    texts = {name: windows[: args.windows] for name, windows in texts.items()}
    columns = " | ".join(f"{name}: KL, perplexity" for name in texts)
    print(f"| recipe | weights, MB | {columns} |\n{'|---' * (2 + len(texts))}|")

    def row(title: str, size: int, scores: list[tuple[float, float]]) -> None:
        cells = " | ".join(f"{kl:.4f}, {perplexity:.2f}" for kl, perplexity in scores)
        print(f"| {title} | {size / 1e6:.1f} | {cells} |", flush=True)

    def scored(found: list[np.ndarray], name: str) -> tuple[float, float]:
        score = Score()
        for ours, path, tokens in zip(found, expected[name], texts[name], strict=True):
            score.add(ours, np.load(path), tokens[len(tokens) // 2 + 1 :])
        return score.kl, score.perplexity

    with tempfile.TemporaryDirectory() as folder:
        (work := args.work or Path(folder)).mkdir(exist_ok=True)
        expected = float_logits(args.model, texts, work)
        size = 4 * checkpoint.config.parameters
        row("float32", size, [scored([*map(np.load, expected[name])], name) for name in texts])
        for recipe in args.recipes or (*RECIPES, *(llama_cpp.FORMATS if args.llama_cpp else ())):
            if (kind := recipe.removesuffix(":float")) in llama_cpp.FORMATS:
                file = run = llama_cpp.quantized(checkpoint.path, kind, work)
                if kind != recipe:
                    llama_cpp.rewrite(file, "F16", run := Path(folder, "widened.gguf"))
                found = llama_cpp.logits(run, texts)
                scores = [scored(found[name], name) for name in texts]
                row(f"llama.cpp's {recipe}", file.stat().st_size, scores)
                continue
            quant, _, cache = recipe.partition(":kv")
            for soc in args.soc or ["SM8650"]:
                module = building.quantize(args.model, soc, quant=quant, kv_bits=int(cache or 8))
                place = Path(folder, "bundle")
                bundle = building.build(module, place, soc, 256, 512).preview()
                twin = building.twin_of(bundle)
                scores = [scored(building.logits(bundle, twin, texts[n]), n) for n in texts]
                row(f"{recipe} on {soc}", weight_bytes(module), scores)
                shutil.rmtree(place)


if __name__ == "__main__":
    main()
