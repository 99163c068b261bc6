"""What every model's configuration has, whatever family or file it came from."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from typing import ClassVar, Self

import attrs
import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from npuc.dialects import llm
from npuc.dialects.interfaces.structure import Normalization
from npuc.dialects.model.ports import GENERATE, Entry
from npuc.importers.blocks import Blocks
from npuc.importers.pooled import Dense, Pooled, Pooling
from npuc.importers.settings import Settings
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.ir.plugins import blaming
from npuc.ir.tensors import Shape
from npuc.ir.weights import Weight

# Far above any model that fits a phone, and low enough that a hostile size is refused at once.
MOST_LAYERS = 1024
MOST_HEADS = 1024
WIDEST_HEAD = 1024
MOST_TAPS = 16
WIDEST_MODEL = 65_536
WIDEST_MLP = 262_144
LARGEST_VOCABULARY = 2_097_152
LONGEST_CONTEXT = 2**31 - 1

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


@attrs.frozen(kw_only=True)
class ModelConfig(ABC):
    """A model's sizes, and how to build it. A family's subclass adds its own settings."""

    EMBEDDING: ClassVar[str] = EMBEDDING
    """The tensor that a tied model's `lm_head.weight` is."""
    is_encoder: ClassVar[bool] = False
    """Whether its tokens see later ones, so that it cannot generate text."""

    family: str
    layers: int
    width: int
    vocabulary: int
    longest_context: int
    tied: bool
    sliding_window: int | None = None
    """Some layer sees only this many tokens. If no attention is built with a `window`, a longer
    context is refused."""
    token_types: int = 0
    """How many kinds of token it tells apart in a pair of texts."""
    pooled: Pooled | None = None
    """What ends an embedder or a reranker, in place of an LM head."""
    declares_head: bool = False
    """Whether its settings say that the checkpoint holds a `prediction_head`."""

    @property
    def entry(self) -> Entry:
        return self.pooled.entry if self.pooled else GENERATE

    @abstractmethod
    def build(self, net: Blocks) -> SSAValue:
        """The entry's output, by default the logits, from `net.tokens` and `net.positions`."""

    def hidden(self, net: Blocks) -> SSAValue:
        """The rows that are pooled: the result of the last norm before the logits."""
        op = self.build(net).owner
        while isinstance(op, Operation) and op.operands and not isinstance(op, Normalization):
            op = op.operands[0].owner
        if not isinstance(op, Normalization):
            raise InputError(f"a {self.family} model has no final norm whose rows could be pooled")
        return op.result

    def classifier(self, labels: int) -> tuple[Pooling, tuple[Dense, ...]]:
        """How transformers' class for classifying a sequence ends."""
        return "last", (Dense("score", labels, bias=False),)

    @property
    def telling_layers(self) -> int:
        """How many of the first layers it takes to see each kind of layer that the model has."""
        return 1

    def prediction_head(self) -> "ModelConfig | None":
        """The family's small model that guesses a further token, from this one's hidden rows."""
        return None

    def without_images(self) -> Self:
        return self

    def shortened(self, layers: int) -> Self:
        return attrs.evolve(self, layers=layers)

    def as_stored(self, names: Container[str]) -> Self:
        """For a checkpoint with these tensors, where the settings do not say how they are cut."""
        return self

    def function(self, weights: Mapping[str, Weight] | None = None) -> FuncOp:
        """The model as IR, on these weights or on placeholders."""
        return self._build_on(Blocks(weights, self.entry))

    def other_entries(self) -> Mapping[Entry, Callable[[Blocks], Sequence[SSAValue]]]:
        """Those that serve `entry`, such as an encoder, each with what builds its outputs."""
        return {}

    def other_functions(self, weights: Mapping[str, Weight] | None = None) -> list[FuncOp]:
        nets = {Blocks(weights, entry): build for entry, build in self.other_entries().items()}
        return [net.returning(*build(net)) for net, build in nets.items()]

    def unbuilt_window(self, function: FuncOp) -> int | None:
        """The sliding window, if the model's function has left it out."""
        attentions = (op for op in function.body.ops if isinstance(op, llm.AttentionOp))
        return None if any(op.window is not None for op in attentions) else self.sliding_window

    def tensor_shapes(self) -> dict[str, Shape]:
        """Each tensor's shape, by its Hugging Face name. A tied model has no LM head of its own."""
        return {k: v for k, v in self._shapes.items() if not (self.tied and k == LM_HEAD)}

    def unused_tensors(self) -> set[str]:
        """Those that a checkpoint may hold, and that transformers does not read either."""
        return set()

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        self._build_on(net := Blocks(None, self.entry))
        for entry, build in self.other_entries().items():
            build(other := Blocks(None, entry))
            net.shapes |= other.shapes
        return net.shapes

    def _build_on(self, net: Blocks) -> FuncOp:
        with blaming(f"the family '{self.family}' cannot build the model"):
            pooled = self.pooled
            return net.returning(pooled.build(net, self.hidden(net)) if pooled else self.build(net))


def taps(settings: Settings, key: str) -> int:
    """The length of a short convolution."""
    if (count := settings.count(key, MOST_TAPS)) < 2:
        raise settings.wrong(key, "must be at least 2")
    return count


def plain_frequencies(theta: float, head_size: int) -> Array:
    """RoPE's inverse frequencies before any scaling."""
    return theta ** -(np.arange(0, head_size, 2) / head_size)


def as_float32_tuple(frequencies: Array) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())
