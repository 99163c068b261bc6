"""The kinds of tensor that an entry takes and gives. The IR and a manifest spell them alike."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import attrs
import cattrs
from attrs.validators import gt, optional

from npuc.ir.diagnostics import nearest

_converter = cattrs.Converter(forbid_extra_keys=True)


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
    lowercase: bool = False


@attrs.frozen(kw_only=True)
class Positions(Input):
    """Each row's place in its text, from 0."""

    kind: ClassVar = "positions"


@attrs.frozen(kw_only=True)
class TokenTypes(Input):
    """Which text of a pair each row belongs to, as the tokenizer numbers them."""

    kind: ClassVar = "token_types"
    size: int = attrs.field(default=2, validator=gt(0))


@attrs.frozen(kw_only=True)
class Output(Port):
    pass


@attrs.frozen(kw_only=True)
class Logits(Output):
    """For each row, a score for every token that could come next."""

    kind: ClassVar = "logits"


@attrs.frozen(kw_only=True)
class Embedding(Output):
    """A vector for each text. With `normalize`, the runtime scales it to length 1."""

    kind: ClassVar = "embedding"
    normalize: bool = False


@attrs.frozen(kw_only=True)
class Score(Output):
    """For each text or pair, a number for each label. The runtime applies the `activation`."""

    kind: ClassVar = "score"
    activation: Literal["none", "sigmoid"] = "none"


INPUTS = {kind.kind: kind for kind in (Tokens, Positions, TokenTypes)}
OUTPUTS = {kind.kind: kind for kind in (Logits, Embedding, Score)}


def read_input(fields: Any) -> Input:
    return _converter.structure(*_settings_and_kind(fields, INPUTS, "input"))  # type: ignore[no-any-return]


def read_output(fields: Any) -> Output:
    return _converter.structure(*_settings_and_kind(fields, OUTPUTS, "output"))  # type: ignore[no-any-return]


def _settings_and_kind(fields: Any, kinds: dict[str, Any], side: str) -> tuple[Any, Any]:
    """A port with no settings may be written as its kind alone."""
    settings = {"kind": fields} if isinstance(fields, str) else dict(fields)
    if (kind := str(settings.pop("kind", None))) not in kinds:
        match = nearest(kind, kinds)
        hint = f"did you mean '{match}'?" if match else f"the kinds are {', '.join(kinds)}"
        raise ValueError(f"no {side} port is of kind '{kind}': {hint}")
    return settings, kinds[kind]
