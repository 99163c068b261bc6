"""The kinds of tensor that an entry takes and gives. The IR and a manifest spell them alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import attrs
import cattrs
import numpy as np
from attrs.validators import gt, optional

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import nearest

_Port = TypeVar("_Port", bound="Port")
_converter = cattrs.Converter(forbid_extra_keys=True)


@attrs.frozen
class Text:
    """What an entry's inputs are filled from: a text or a pair, tokenized."""

    tokens: Sequence[int]
    token_types: Sequence[int] | None = None
    first_position: int = 0
    state: Mapping[str, Array] = attrs.Factory(dict)
    """What other entries have left for it, by name."""


@attrs.frozen(kw_only=True)
class Port:
    kind: ClassVar[str]

    def fields(self) -> dict[str, Any]:
        """Its kind, and the settings that are not at their defaults."""
        usual = attrs.asdict(type(self)())
        return {"kind": self.kind} | {k: v for k, v in attrs.asdict(self).items() if v != usual[k]}


@attrs.frozen(kw_only=True)
class Input(Port):
    open: str = "rows"
    """The name of its open size."""

    def values(self, text: Text) -> Array:
        raise NotImplementedError


@attrs.frozen(kw_only=True)
class Tokens(Input):
    """A token's number for each row."""

    kind: ClassVar = "tokens"
    size: int | None = attrs.field(default=None, validator=optional(gt(0)))
    """How many tokens the model knows."""
    longest: int | None = attrs.field(default=None, validator=optional(gt(0)))
    """The most tokens in a text that is read whole, the tokenizer's own marks included."""
    prompts: dict[str, str] = attrs.field(factory=dict, hash=False)
    """What may go before a text, by a name such as "query"."""
    default_prompt: str | None = None

    def values(self, text: Text) -> Array:
        return np.array(text.tokens, np.int32)


@attrs.frozen(kw_only=True)
class Positions(Input):
    """Each row's place in its text, from 0."""

    kind: ClassVar = "positions"

    def values(self, text: Text) -> Array:
        return np.arange(len(text.tokens), dtype=np.int32) + text.first_position


@attrs.frozen(kw_only=True)
class TokenTypes(Input):
    """Which text of a pair each row belongs to, as the tokenizer numbers them."""

    kind: ClassVar = "token_types"
    size: int = attrs.field(default=2, validator=gt(0))

    def values(self, text: Text) -> Array:
        return np.array(text.token_types or [0] * len(text.tokens), np.int32)


@attrs.frozen(kw_only=True)
class Output(Port):
    def finished(self, rows: Array) -> Array:
        """What a caller gets, from what the function returns."""
        return rows


@attrs.frozen(kw_only=True)
class Logits(Output):
    """For each row, a score for every token that could come next."""

    kind: ClassVar = "logits"


@attrs.frozen(kw_only=True)
class Embedding(Output):
    """A vector for each text. With `normalize`, the runtime scales it to length 1."""

    kind: ClassVar = "embedding"
    normalize: bool = False

    def finished(self, rows: Array) -> Array:
        lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
        return np.asarray(rows / np.maximum(lengths, 1e-12)) if self.normalize else rows


@attrs.frozen(kw_only=True)
class Score(Output):
    """For each text or pair, a number for each label. The runtime applies the `activation`."""

    kind: ClassVar = "score"
    activation: Literal["none", "sigmoid"] = "none"

    def finished(self, rows: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -rows))) if self.activation == "sigmoid" else rows


@attrs.frozen(kw_only=True)
class State(Input, Output):
    """Keys or values, `[tokens, heads, size]`, that one entry gives and others attend to.

    They live for a request. `bind-kv-cache` puts a buffer in these ports' place. Where it is an
    input, `open` is the name that the giving entry has for its size.
    """

    kind: ClassVar = "state"
    name: str = ""

    def values(self, text: Text) -> Array:
        return text.state[self.name]


INPUTS: dict[str, type[Input]] = {
    kind.kind: kind for kind in (Tokens, Positions, TokenTypes, State)
}
OUTPUTS: dict[str, type[Output]] = {kind.kind: kind for kind in (Logits, Embedding, Score, State)}


def read_input(fields: Any) -> Input:
    return _read(fields, INPUTS, "input")


def read_output(fields: Any) -> Output:
    return _read(fields, OUTPUTS, "output")


def _read(fields: Any, kinds: Mapping[str, type[_Port]], side: str) -> _Port:
    """A port with no settings may be written as its kind alone."""
    settings = {"kind": fields} if isinstance(fields, str) else dict(fields)
    if (kind := str(settings.pop("kind", None))) not in kinds:
        match = nearest(kind, kinds)
        hint = f"did you mean '{match}'?" if match else f"the kinds are {', '.join(kinds)}"
        raise ValueError(f"no {side} port is of kind '{kind}': {hint}")
    return _converter.structure(settings, kinds[kind])
