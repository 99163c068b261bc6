"""Entries, and the kinds of tensor that they take and give, as plain data for IR and manifests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import attrs
import cattrs
import numpy as np
from attrs.validators import gt, optional

from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, nearest

Lifetime: TypeAlias = Literal["sequence", "request"]
"""Of state. A sequence's grows with each step. A request's is written once, and then only read."""
_Port = TypeVar("_Port", bound="Port")
_converter = cattrs.Converter(forbid_extra_keys=True)


@attrs.frozen
class Text:
    """What an entry's inputs are filled from: a text or a pair, tokenized, or rows of features."""

    tokens: Sequence[int]
    """One for each row. Beside features, they are zeros."""
    token_types: Sequence[int] | None = None
    first_position: int = 0
    state: Mapping[str, Array] = attrs.Factory(dict)
    """What other entries have left for it, by name."""
    features: Array | None = None

    @staticmethod
    def of_features(rows: Array) -> Text:
        return Text([0] * len(rows), features=np.asarray(rows, np.float32))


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
class Features(Input):
    """`width` real numbers for each row. A subclass says what they are made from."""

    kind: ClassVar = "features"
    width: int = attrs.field(default=1, validator=gt(0))
    longest: int = attrs.field(default=1, validator=gt(0))
    """The most rows in a sample, whatever the context."""
    is_fixed: bool = False
    """Whether every sample has just so many. It then has one step, with no spare rows."""

    def values(self, text: Text) -> Array:
        if text.features is None:
            raise InputError(f"this entry takes {self.kind}, not tokens")
        return text.features


@attrs.frozen(kw_only=True)
class Audio(Features):
    """Whisper's log-mel spectrogram of speech, and the tokens by which to ask what was said.

    There is a row for every two frames. It holds the `FRAMES` around its own, and then `FLAGS`
    zeros. In the first row, the first three frames are zeros and the flags are ones.
    """

    kind: ClassVar = "audio"
    RATE: ClassVar[int] = 16_000
    FRAMES: ClassVar[tuple[int, ...]] = (-2, -1, 0, 0, 1, 2)
    FLAGS: ClassVar[int] = 32
    marks: dict[str, int] = attrs.field(factory=dict, hash=False)
    """The control tokens, by name. The timestamps follow `no_timestamps`, one for each row."""
    languages: dict[str, int] = attrs.field(factory=dict, hash=False)
    """The token for each code. A model for English alone has none."""
    language: str | None = None
    """The one that is taken unless told, in place of detecting it."""
    banned: tuple[int, ...] = ()
    banned_first: tuple[int, ...] = ()
    latest_start: int = 0
    """The row by which a window's first segment starts."""

    @property
    def bands(self) -> int:
        return (self.width - self.FLAGS) // len(self.FRAMES)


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


@attrs.frozen
class Entry:
    """Several functions may do one entry's work: one for each target, and later each shape."""

    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...] = ()
    """One port, or else only state for other entries."""

    def __attrs_post_init__(self) -> None:
        own = [port for port in self.inputs if not isinstance(port, State)]
        kinds = [port.kind for port in own]
        if not self.inputs or not isinstance(self.inputs[0], Tokens | Features):
            raise ValueError("an entry's first input must be its tokens or its features")
        if any(isinstance(port, Tokens | Features) for port in self.inputs[1:]):
            raise ValueError("an entry takes either tokens or features, by one port")
        if self.generates and not isinstance(self.inputs[0], Tokens):
            raise ValueError("an entry that gives logits must take tokens")
        if len(set(kinds)) < len(kinds):
            raise ValueError("only state can come in by two ports")
        if len({port.open for port in own}) > 1:
            raise ValueError("an entry's inputs must give their open size one name")
        if len(self.outputs) > 1 and not all(isinstance(p, State) for p in self.outputs):
            raise ValueError("an entry gives one output, or else only state")

    def port(self, kind: type[_Port]) -> _Port | None:
        return next((p for p in (*self.inputs, *self.outputs) if isinstance(p, kind)), None)

    @property
    def first(self) -> Tokens | Features:
        """The input that has something of its own in each row, and so says how many there are."""
        assert isinstance(self.inputs[0], Tokens | Features)
        return self.inputs[0]

    @property
    def tokens(self) -> Tokens:
        if not isinstance(self.first, Tokens):
            raise InputError(f"the entry {self.name} takes {self.first.kind}, not text")
        return self.first

    @property
    def generates(self) -> bool:
        """Whether it extends a sequence, step by step. Any other entry reads whole texts."""
        return self.port(Logits) is not None

    @property
    def gives_state(self) -> bool:
        return all(isinstance(port, State) for port in self.outputs)

    def arguments(self, text: Text) -> list[Array]:
        return [port.values(text) for port in self.inputs]


GENERATE = Entry("generate", (Tokens(), Positions()), (Logits(),))


INPUTS: dict[str, type[Input]] = {
    kind.kind: kind for kind in (Tokens, Features, Audio, Positions, TokenTypes, State)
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
