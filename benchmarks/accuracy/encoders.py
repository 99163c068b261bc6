"""Embedders and rerankers beside sentence-transformers, on text that calibration never saw.

    python -m benchmarks.accuracy.encoders --text wikitext2-eval.txt --soc SM8650 SM8450 cpu

The texts are the file's first paragraphs and sentences. A reranker orders them all for each query,
which is a paragraph's first words. `--emulator N` runs N of the texts on Qualcomm's emulator too.
"""

import argparse
import re
from pathlib import Path

import numpy as np

import npuc
from npuc.dialects.model import ports
from npuc.ir.arrays import Array
from npuc.ir.files import read_text

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
PARAGRAPHS, SENTENCES, QUERIES, QUERY_WORDS = 10, 30, 6, 8


def read_texts(file: Path) -> tuple[list[str], list[str]]:
    """The queries, and the texts: sentences first, and then paragraphs."""
    paragraphs = [line.strip() for line in read_text(file).splitlines() if len(line) > 200]
    sentences = [each for text in paragraphs for each in re.split(r"(?<=[.?!]) ", text)]
    chosen = paragraphs[:: max(1, len(paragraphs) // PARAGRAPHS)][:PARAGRAPHS]
    queries = [" ".join(each.split()[:QUERY_WORDS]) for each in chosen[:QUERIES]]
    return queries, [*sentences[:: max(1, len(sentences) // SENTENCES)][:SENTENCES], *chosen]


def expected_of(name: str, reranks: bool, queries: list[str], texts: list[str]) -> Array:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if not reranks:
        return np.asarray(SentenceTransformer(name).encode(texts))
    pairs = [(query, text) for query in queries for text in texts]
    return np.reshape(CrossEncoder(name).predict(pairs), (len(queries), -1))


def found_by(model: npuc.Model, reranks: bool, queries: list[str], texts: list[str]) -> Array:
    if not reranks:
        return model.embed(texts, truncate=True)
    return np.stack([model.rerank(query, texts, truncate=True) for query in queries])


def agreement(found: Array, expected: Array, reranks: bool) -> str:
    """The cosine of each text's two embeddings, or Spearman's correlation for each query."""
    if reranks:
        ranks = (scores.argsort().argsort() for scores in (found, expected))
        found, expected = (each - each.mean() for each in ranks)
    unit = ports.Embedding(normalize=True).finished
    each = (unit(found) * unit(expected)).sum(axis=1)
    return f"{'Spearman' if reranks else 'cosine'} {each.mean():.4f} | {each.min():.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--soc", nargs="+", default=["SM8650"], help="or cpu")
    parser.add_argument("--emulator", type=int, default=0, metavar="N")
    args = parser.parse_args()
    queries, texts = read_texts(args.text)
    print("| model | run on | mean | least |\n---|---|---|---|")
    for name in args.model:
        expected = None
        for soc in args.soc:
            options = {"mode": "cpu"} if soc == "cpu" else {"soc": soc}
            for on, count in (("twin", len(texts)), ("emulator", args.emulator * (soc != "cpu"))):
                if not count:
                    continue
                with npuc.load(name, on=on, **options) as model:
                    reranks = model.bundle.manifest.entry_giving(ports.Score) is not None
                    found = found_by(model, reranks, queries, texts[:count])
                expected = (
                    expected_of(name, reranks, queries, texts) if expected is None else expected
                )
                same = expected[:, :count] if reranks else expected[:count]
                place = "the CPU" if soc == "cpu" else f"{soc}'s {on}"
                print(f"| {name} | {place} | {agreement(found, same, reranks)} |", flush=True)


if __name__ == "__main__":
    main()
