"""Running a model's IR on many texts at once, as the reference that a bundle is scored against."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects import llm
from npuc.dialects.interfaces.quantization import Projection, RelativePositions
from npuc.dialects.interfaces.state import Appending
from npuc.dialects.interfaces.structure import Chooses
from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model import ports
from npuc.dialects.model.entries import entry_of
from npuc.dialects.step.simulate import language_models, logits_of
from npuc.dialects.step.variants import caches
from npuc.importers.calibration import held_out_passages
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.rewriting import returned
from npuc.ir.tensors import is_static, shape_of
from npuc.ir.text import weights_in
from npuc.passes.quant.sweep import Sweep, is_only_returned
from npuc.runtime.scoring import divergences

FARTHEST = 1000.0
"""The KL given for logits that cannot be compared."""
_TOKENS, _PIECES = 1024, 8


@attrs.frozen(eq=False)
class Text:
    """Tokens, whose logits are wanted from the `first` on.

    `sources` gives, for each place in a longer cache, the token that has its entry there. A token
    stands at the first of its places, and the others hold copies. That place is its position,
    unless the text `is_unbroken`: then its positions leave no gaps, and end at the last place.
    """

    tokens: Sequence[int]
    first: int = 0
    sources: Array | None = None
    is_unbroken: bool = False

    @property
    def has_copies(self) -> bool:
        return self.sources is not None and len(self.sources) > len(self.tokens)

    def positions(self) -> Array:
        places = self._places()
        unbroken = np.arange(places[-1] + 1 - len(places), places[-1] + 1, dtype=np.int32)
        return unbroken if self.is_unbroken else places

    def placed(self, rows: Array | None = None) -> ports.Text:
        """Its tokens at their positions, or those that `rows` picks."""
        tokens, positions = np.array([self.tokens, self.positions()])[
            :, ... if rows is None else rows
        ]
        return ports.Text(tokens.tolist(), places={"behind": np.arange(len(tokens)) - positions})

    def _places(self) -> Array:
        sources = np.arange(len(self.tokens)) if self.sources is None else self.sources
        return np.unique(sources, return_index=True)[1].astype(np.int32)

    def copies_seen(self, window: int | None) -> Array:
        """`[tokens, tokens]`: how many of each token's entries each token attends to."""
        assert self.sources is not None
        seen = (self.sources[max(0, end - (window or end)) : end] for end in self._places() + 1)
        return np.array(
            [np.bincount(each, minlength=len(self.tokens)) for each in seen], np.float32
        )


class TextSupply:
    """Held-out text, with each piece starting at a new passage. With no tokenizer it is seeded."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocabulary: int, first: Sequence[list[int]] = ()
    ) -> None:
        self._opening, self._vocabulary = tokenizer.encode("") if tokenizer else [], vocabulary
        random = np.random.RandomState(1)
        seeded = (random.randint(vocabulary, size=64).tolist() for _ in itertools.count())
        self._passages: Iterator[list[int]] = (
            itertools.cycle([*first, *held_out_passages(tokenizer)]) if tokenizer else seeded
        )

    def take(self, count: int) -> list[int]:
        tokens = [*next(self._passages)]
        if tokens[: len(self._opening)] != self._opening:
            tokens[:0] = self._opening
        while len(tokens) < count:
            tokens += next(self._passages)
        # A model may have fewer tokens than its tokenizer, if a pass has cut its tables.
        return [token % self._vocabulary for token in tokens[:count]]


def vocabulary_of(model: ModuleOp) -> int:
    return shape_of(returned(language_models(model)[0]).operands[0])[-1]


def require_weights(model: ModuleOp, remedy: str) -> None:
    if missing := sorted(f for w in weights_in(model) for f in w.files() if not f.exists()):
        raise InputError(f"the float model needs {missing[0]}, which is missing", help=remedy)


def takes_copies(model: ModuleOp) -> bool:
    """Whether `float_logits` can give it a text that has copies."""
    keeping = [op for op in model.walk() if isinstance(op, Appending)]
    is_plain = all(isinstance(op, llm.AttentionOp) and op.distance_bias is None for op in keeping)
    return is_plain and _sees_whole_texts(model)


def needs_unbroken_texts(model: ModuleOp, length: int) -> bool:
    """A layer with a window has never met a key from further away, as a gap would show it."""
    ops = list(model.walk())
    has_ring = any(isinstance(op, Appending) and op.option("window", length) < length for op in ops)
    return has_ring and any(isinstance(op, RelativePositions) for op in ops)


def float_logits(
    model: ModuleOp,
    texts: Sequence[Text],
    after_router: Callable[[Chooses, Sweep], None] | None = None,
) -> list[Array]:
    """Each text's logits. They go through the model together, so each weight is read once."""
    if not _sees_whole_texts(model):
        return [logits_of(model, text.tokens)[text.first :] for text in texts]
    function = language_models(model)[0]
    entry = entry_of(function) or ports.GENERATE
    sweep = Sweep(function, [entry.arguments(text.placed()) for text in texts])
    copies_seen, found = functools.cache(Text.copies_seen), list[Array]()
    for op in sweep.ops():
        if isinstance(op, Projection) and is_only_returned(op):
            sweep[op.input] = [x[t.first :] for x, t in zip(sweep[op.input], texts, strict=True)]
        if isinstance(op, llm.AttentionOp) and any(text.has_copies for text in texts):
            seen = (copies_seen(text, op.option("window")) for text in texts)
            calls = zip(*(sweep[operand] for operand in op.operands[:3]), seen, strict=True)
            attend = op.over_copies
            sweep[op.result] = sweep.threads.map(lambda call: attend(*call), calls)  # noqa: B023
        else:
            sweep.run(op)
        if after_router and isinstance(op, Chooses):
            after_router(op, sweep)
        if (logits := returned(function).operands[0]) in op.results:
            found = sweep[logits]
    return [x[t.first - len(t.tokens) :] for x, t in zip(found, texts, strict=True)]


def _sees_whole_texts(model: ModuleOp) -> bool:
    return not caches(model) and not is_static(language_models(model)[0].args[0])


def kl_by_row(logits: Array, exact: Array) -> Array:
    if logits.shape != exact.shape:
        return np.full(len(exact), FARTHEST)
    with np.errstate(all="ignore"):
        return np.nan_to_num(divergences(logits, exact), nan=FARTHEST, posinf=FARTHEST)


def distance_from(model: ModuleOp) -> Callable[[ModuleOp], float]:
    """The KL of another form of the model, on that eighth of a text where it is largest."""
    info = ModelInfo.of(model)
    supply = TextSupply(
        Tokenizer.from_blob(info.tokenizer) if info.tokenizer else None, vocabulary_of(model)
    )
    exact = _within_reach(
        model, tokens := supply.take(min(_TOKENS, info.longest_context or _TOKENS))
    )

    def distance(module: ModuleOp) -> float:
        if vocabulary_of(module) != vocabulary_of(model):
            return FARTHEST
        found = _within_reach(module, tokens[: len(exact)])
        pieces = np.array_split(kl_by_row(found, exact[: len(found)]), min(_PIECES, len(found)))
        return max(float(piece.mean()) for piece in pieces)

    return distance


def _within_reach(module: ModuleOp, tokens: list[int]) -> Array:
    rooms = [cache.describe().capacity for cache in caches(module)]
    return float_logits(module, [Text(tokens[: min([len(tokens), *rooms])])])[0]
