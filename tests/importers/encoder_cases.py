"""The seeded embedders and rerankers whose results are recorded from sentence-transformers."""

from functools import partial

import numpy as np

from tests.encoders import write_embedder, write_reranker

QUERY = "who?"
# The last is longer than the farthest distance that MPNet tells apart.
TEXTS = ["a", "The tide comes in twice a day.", "Glaciers form where snow outlasts summer. " * 3]
CASES = {
    "bert": partial(write_embedder, dense=24),
    "roberta": partial(write_embedder, family="roberta", pooling="cls", normalize=False),
    "mpnet": partial(write_embedder, family="mpnet", pooling="max"),
    "qwen3": partial(write_embedder, family="qwen3", pooling="lasttoken"),
    **{
        f"{family} reranker": partial(write_reranker, family=family)
        for family in ("bert", "xlm-roberta", "mpnet", "qwen3")
    },
}


def write_encoder_case(folder, name):
    return CASES[name](folder, longest=128)


def load_in_sentence_transformers(folder, name):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    return (CrossEncoder if "reranker" in name else SentenceTransformer)(str(folder))


def sentence_transformers_rows(folder, name):
    model = load_in_sentence_transformers(folder, name)
    if "reranker" in name:
        return model.predict([(QUERY, text) for text in TEXTS], batch_size=1)[:, None]
    return np.asarray(model.encode(TEXTS, batch_size=1))
