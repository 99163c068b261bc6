"""Running a model's IR on held-out text, as the gate's reference."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.step.simulate import language_models, logits_of
from npuc.dialects.step.variants import caches
from npuc.importers.calibration import held_out_sequences
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.rewriting import returned
from npuc.ir.tensors import shape_of
from npuc.runtime.scoring import divergences

FARTHEST = 1000.0
"""The KL given for logits that cannot be compared."""
_TOKENS, _PIECES = 1024, 8


def distance_from(model: ModuleOp) -> Callable[[ModuleOp], float]:
    """The KL of another form of the model, on that eighth of a text where it is largest."""
    info = ModelInfo.of(model)
    length = min(_TOKENS, info.longest_context or _TOKENS)
    if info.tokenizer:
        sequences = held_out_sequences(Tokenizer.from_blob(info.tokenizer), length)
        tokens = [token for sequence in sequences for token in sequence]
    else:
        vocabulary = shape_of(returned(language_models(model)[0]).operands[0])[-1]
        tokens = np.random.RandomState(1).randint(vocabulary, size=length).tolist()
    exact = _within_reach(model, tokens)

    def distance(module: ModuleOp) -> float:
        found = _within_reach(module, tokens[: len(exact)])
        pieces = np.array_split(kl_by_row(found, exact[: len(found)]), min(_PIECES, len(found)))
        return max(float(piece.mean()) for piece in pieces)

    return distance


def kl_by_row(logits: Array, exact: Array) -> Array:
    if logits.shape != exact.shape:
        return np.full(len(exact), FARTHEST)
    return np.nan_to_num(divergences(logits, exact), nan=FARTHEST, posinf=FARTHEST)


def _within_reach(module: ModuleOp, tokens: list[int]) -> Array:
    rooms = [cache.describe().capacity for cache in caches(module)]
    return logits_of(module, tokens[: min([len(tokens), *rooms])])
