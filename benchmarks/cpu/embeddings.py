"""Texts a second on the CPU: npuc beside ONNX Runtime's int8, in one run on the same threads.

    python benchmarks/cpu/embeddings.py --text wiki.test.raw

Each engine goes from strings to normalized vectors. They take turns, and each speed is the median
of the rounds. ONNX Runtime gets the texts sorted by length, as sentence-transformers would give
them, and is credited with the best of several sizes of batch. On one thread the clock is the
process's CPU time, which other programs disturb less.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import npuc
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.files import read_text
from npuc.runtime.threads import default_threads
from npuc.targets.bundle.manifest import Bundle, is_bundle
from npuc.tools.running.prompts import load_tokenizer

BATCHES = (1, 4, 8, 16, 32)
LONGEST = 256
Embed = Callable[[Sequence[str]], Array]


class OnnxRuntime:
    """For a model that pools by the mean."""

    def __init__(self, repository: str, file: str, tokenizer: Tokenizer, threads: int) -> None:
        import onnxruntime  # after npuc, which turns its telemetry off

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.version = onnxruntime.__version__
        self._session = onnxruntime.InferenceSession(hf_hub_download(repository, file), options)
        self._names = [each.name for each in self._session.get_inputs()]
        self._tokenizer = tokenizer

    def embed(self, texts: Sequence[str], batch: int) -> Array:
        ids = [*map(self._tokenizer.encode, texts)]
        order, parts = np.argsort([*map(len, ids)]), []
        for start in range(0, len(order), batch):
            rows = [ids[at] for at in order[start : start + batch]]
            tokens, mask = np.zeros((2, len(rows), len(rows[-1])), np.int64)
            for at, row in enumerate(rows):
                tokens[at, : len(row)], mask[at, : len(row)] = row, 1
            given = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
            hidden = self._session.run(None, {name: given[name] for name in self._names})[0]
            parts.append((mask[:, None].astype(np.float32) @ hidden)[:, 0])
        sums = np.concatenate(parts)[np.argsort(order)]
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def one_at_a_time(embed: Embed, texts: Sequence[str]) -> Array:
    return np.concatenate([embed([text]) for text in texts])


def speeds(engines: Sequence[Embed], texts: Sequence[str], args: Any) -> list[float]:
    clock = time.process_time if args.threads == 1 else time.perf_counter
    seconds: list[list[float]] = [[] for _ in engines]
    for _ in range(args.rounds):
        for embed, taken in zip(engines, seconds, strict=True):
            time.sleep(0.1)  # the last engine's threads stop spinning
            embed(texts[:2])
            started = clock()
            embed(texts)
            taken.append(clock() - started)
    return [len(texts) / median(taken) for taken in seconds]


def compare(ours: Embed, bundle: Bundle, args: Any) -> None:
    tokenizer = load_tokenizer(bundle)  # Hugging Face's tokenizers library
    assert tokenizer is not None
    peer = OnnxRuntime(args.onnx, "onnx/model_quantized.onnx", tokenizer, args.threads)
    exact = OnnxRuntime(args.onnx, "onnx/model.onnx", tokenizer, args.threads)

    def length(text: str) -> int:
        return len(tokenizer.encode(text))

    lines = [line.strip() for line in read_text(args.text).splitlines()]
    paragraphs = [line for line in lines if 64 <= length(line) <= LONGEST]
    sentences = [each for line in paragraphs for each in re.split(r"(?<=[.?!]) +", line)]
    paragraphs, sentences = paragraphs[:32], sentences[:128]
    batched = [partial(peer.embed, batch=size) for size in BATCHES]
    singly = [partial(one_at_a_time, embed) for embed in (ours, batched[0])]
    print(f"{args.threads} threads; ONNX Runtime {peer.version}\n")
    print("| | npuc | ONNX Runtime, int8 | ratio |\n|---|---|---|---|")
    for title, texts, engines in (
        ("sentences", sentences, [ours, *batched]),
        ("paragraphs", paragraphs, [ours, *batched]),
        ("sentences, one at a time", sentences, singly),
    ):
        own, *others = speeds(engines, texts, args)
        title += f" ({len(texts)}, of {np.mean([*map(length, texts)]):.0f} tokens on average)"
        print(f"| {title} | {own:.0f} | {max(others):.0f} | {own / max(others):.2f} |")
    texts = sentences + paragraphs
    reference = exact.embed(texts, 8)
    least = [(embed(texts) * reference).sum(1).min() for embed in (ours, batched[0])]
    print(f"| least cosine with float32 | {least[0]:.4f} | {least[1]:.4f} | |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--text", type=Path, required=True, help="prose, with a paragraph a line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="the same, as ONNX")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bundle", type=Path, help="keep the bundle here, and reuse it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        place = args.bundle or Path(scratch, "bundle")
        if not is_bundle(place):
            npuc.compile(args.model, place, mode="cpu")
        with npuc.load(place, threads=args.threads) as model:
            compare(model.embed, model.bundle, args)


if __name__ == "__main__":
    main()
