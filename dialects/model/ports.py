"""Entries, and the kinds of tensor that they take and give, as plain data for IR and manifests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import attrs
import cattrs
import numpy as np
from attrs.validators import gt, optional

from npuc.dialects.model.tiling import Tiling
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
    added: Sequence[Array] = ()
    """For each `Added` port, `[tokens, width]`. With none, they are zeros."""
    places: Mapping[str, Array] = attrs.Factory(dict)
    """For each row, integers that are 0 in plain text: those of a `Place`, and by how much its
    position is `behind` its number."""

    @staticmethod
    def of_features(rows: Array) -> Text:
        return Text([0] * len(rows), features=np.asarray(rows, np.float32))

    def place(self, name: str) -> Array:
        return np.asarray(self.places.get(name, np.zeros(len(self.tokens))), np.int32)

    def positions(self) -> Array:
        numbers = np.arange(len(self.tokens), dtype=np.int32) + self.first_position
        return np.asarray(numbers - self.place("behind"))

    def run(self, rows: slice) -> Text:
        """Some of a sequence's tokens, at their own positions."""
        return attrs.evolve(
            self,
            tokens=self.tokens[rows],
            first_position=self.first_position + (rows.start or 0),
            added=[part[rows] for part in self.added],
            places={name: each[rows] for name, each in self.places.items()},
        )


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
class Pixels(Features):
    """One view of an image, with a row for each square of `patch` pixels a side.

    A token stands for a block of `merge` patches a side. The blocks come in reading order, and so
    do the patches within one. A row holds its pixels in reading order, as red, green and blue. If
    views have any size, it then holds its share in each of a learned grid of positions.
    """

    kind: ClassVar = "pixels"
    patch: int = attrs.field(default=1, validator=gt(0))
    merge: int = attrs.field(default=1, validator=gt(0))
    token: int = 0
    """The placeholder. A prompt has a run of them for each view, with one for each block."""
    grid: int = 0
    """The side of the learned grid, or 0 if every view is the same square."""
    aligns: Literal["centres", "corners"] = "centres"
    """What of a view's patches is laid over the same of the grid's, to find those shares."""
    tiling: Tiling | None = None
    """How an image becomes views."""

    @property
    def block(self) -> int:
        """A block's side, in pixels."""
        return self.patch * self.merge

    def view(self, real: Array) -> Text:
        """The rows for `[height, width, 3]` normalized pixels, which are whole blocks."""
        patch, merge = self.patch, self.merge
        down, across = (side // patch for side in real.shape[:2])
        numbers = np.arange(down * across).reshape(down // merge, merge, across // merge, merge)
        y, x = np.divmod(numbers.swapaxes(1, 2).reshape(-1), across)
        rows = real.reshape(down, patch, across, patch, 3)[y, :, x].reshape(len(y), -1)
        if self.grid:
            shares = self._shares(down)[y, :, None] * self._shares(across)[x, None]
            rows = np.hstack([rows, shares.reshape(len(y), -1)])
        return attrs.evolve(Text.of_features(rows), places={"y": y, "x": x})

    def end_in(self, tokens: Sequence[int]) -> int:
        """Where a prompt's text goes on after its last placeholder. No earlier logits are used."""
        return int(np.flatnonzero(np.equal(tokens, self.token)).max(initial=-1)) + 1

    def _shares(self, count: int) -> Array:
        """`[count, grid]`: linear interpolation, which between centres widens as it shrinks."""
        steps, reach = np.arange(count), max(self.grid / count, 1)
        centres = (steps + 0.5) * self.grid / count - 0.5
        if self.aligns == "corners":
            centres, reach = steps * (self.grid - 1) / max(count - 1, 1), 1
        shares = np.maximum(1 - np.abs(np.arange(self.grid) - centres[:, None]) / reach, 0)
        return np.asarray(shares / shares.sum(axis=1, keepdims=True), np.float32)


@attrs.frozen(kw_only=True)
class Positions(Input):
    """Each row's place in its text, from 0."""

    kind: ClassVar = "positions"

    def values(self, text: Text) -> Array:
        return text.positions()


@attrs.frozen(kw_only=True)
class Place(Input):
    """Where each row stands in its view of an image.

    Among pixels, "y" and "x" count patches from the top and from the left. Among tokens they count
    blocks, and are added to the position. All of a view's tokens then have one position, and the
    next is later by the view's longer side. "ahead" is how many of its view's tokens follow a row.
    """

    kind: ClassVar = "place"
    of: Literal["y", "x", "ahead"] = "y"

    def values(self, text: Text) -> Array:
        is_position = self.of != "ahead" and text.features is None
        return text.place(self.of) + text.positions() if is_position else text.place(self.of)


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


@attrs.frozen(kw_only=True)
class Added(Input, Output):
    """Rows that one entry makes of a view, and that another adds at the view's placeholders.

    Other tokens get zeros. The giver has taken the placeholder's embedding away from its rows, so
    adding them replaces it. A model that adds rows at several depths has a `part` for each.
    """

    kind: ClassVar = "added"
    width: int = attrs.field(default=1, validator=gt(0))
    part: int = 0

    def values(self, text: Text) -> Array:
        if text.added:
            return text.added[self.part]
        return np.zeros((len(text.tokens), self.width), np.float32)


@attrs.frozen
class Entry:
    """Several functions may do one entry's work: one for each target, and later each shape."""

    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...] = ()
    """One port, or else only state or only added rows, for other entries."""

    def __attrs_post_init__(self) -> None:
        own = [port for port in self.inputs if not isinstance(port, State)]
        kinds = [port if isinstance(port, Added | Place) else port.kind for port in own]
        if not self.inputs or not isinstance(self.inputs[0], Tokens | Features):
            raise ValueError("an entry's first input must be its tokens or its features")
        if any(isinstance(port, Tokens | Features) for port in self.inputs[1:]):
            raise ValueError("an entry takes either tokens or features, by one port")
        if self.generates and not isinstance(self.inputs[0], Tokens):
            raise ValueError("an entry that gives logits must take tokens")
        if len(set(kinds)) < len(kinds):
            raise ValueError("two of its inputs are the same port")
        if len({port.open for port in own}) > 1:
            raise ValueError("an entry's inputs must give their open size one name")
        if len(self.outputs) > 1 and not self.serves:
            raise ValueError("an entry gives one output, or else only state or only added rows")
        for ports in (self.inputs, self.outputs):
            parts = [port.part for port in ports if isinstance(port, Added)]
            if parts != [*range(len(parts))]:
                raise ValueError("the parts of added rows must count up from 0")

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

    @property
    def gives_rows(self) -> bool:
        """Whether its results are added to another entry's rows."""
        return {type(port) for port in self.outputs} == {Added}

    @property
    def serves(self) -> bool:
        """Whether what it gives is only for other entries."""
        return self.gives_state or self.gives_rows

    def arguments(self, text: Text) -> list[Array]:
        return [port.values(text) for port in self.inputs]

    def showing(
        self, pixels: Pixels, tokens: Sequence[int], views: Sequence[tuple[Text, Sequence[Array]]]
    ) -> Text:
        """A prompt for this entry, from each view in it with the parts that were made of it."""
        count, marked = len(tokens), np.flatnonzero(np.equal(tokens, pixels.token))
        given = [np.concatenate(part) for part in zip(*(rows for _, rows in views), strict=True)]
        if len(marked) != (wanted := len(given[0]) if given else 0):
            raise InputError(f"the prompt has {len(marked)} placeholders, and its images {wanted}")
        added = [np.zeros((count, part.shape[1]), np.float32) for part in given]
        for whole, part in zip(added, given, strict=True):
            whole[marked] = part
        places = {name: np.zeros(count, np.int32) for name in ("y", "x", "ahead", "behind")}
        for view, _ in views:
            y, x = (view.place(axis)[:: pixels.merge**2] // pixels.merge for axis in "yx")
            own, marked = np.split(marked, [len(y)])
            places["y"][own], places["x"][own], places["ahead"][own] = y, x, own[-1] - own
            places["behind"][own] += own - own[0]
            places["behind"][own[-1] + 1 :] += len(own) - 1 - max(y.max(), x.max())
        read = {port.of for port in self.inputs if isinstance(port, Place)}
        kept = {*read, "behind"} if "y" in read else read
        return Text(tokens, added=added, places={name: places[name] for name in sorted(kept)})


GENERATE = Entry("generate", (Tokens(), Positions()), (Logits(),))


INPUTS: dict[str, type[Input]] = {
    kind.kind: kind
    for kind in (Tokens, Features, Audio, Pixels, Positions, Place, TokenTypes, State, Added)
}
OUTPUTS: dict[str, type[Output]] = {
    kind.kind: kind for kind in (Logits, Embedding, Score, State, Added)
}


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
