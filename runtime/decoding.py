"""What a reply is asked with, and what is recorded of it, wherever it is made."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from npuc.dialects.step.lookahead import LookaheadShape
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.drafter import Drafter
from npuc.runtime.sampling import Sampling, TokenOptions

LARGEST_COUNT = 2**31 - 1
Stop: TypeAlias = Literal["stop_token", "max_tokens", "context", "cancelled"]
Mask: TypeAlias = Callable[[Sequence[int]], bytes | None]
"""Given a reply so far, a bit for each token that may come next, lowest first. None allows all."""
Drafting: TypeAlias = Literal["default", "retrieval", "model"] | LookaheadShape | Drafter | None
"""One of the library's drafters, or the best that the bundle has, or one in Python."""


@attrs.frozen
class Request:
    prompt: Sequence[int]
    max_tokens: int = LARGEST_COUNT
    sampling: Sampling = attrs.Factory(Sampling)
    stop_tokens: Collection[int] = ()
    drafter: Drafting = None
    mask: Mask | None = None
    reuse_block: int = 0
    token_options: TokenOptions = attrs.Factory(TokenOptions)
    images: Sequence[Array] = attrs.field(default=(), eq=False, repr=False)
    """Each is `[height, width, 3]`, for the prompt's placeholders in order."""
    max_tiles: int = 0
    adapter: str | None = None
    """The path of its file."""
    adapter_strength: float = 1.0

    def line(self, **more: Any) -> str:
        """As the library reads it: docs/reference/runner.md has the fields."""
        fields: dict[str, Any] = {
            "prompt": [*map(int, self.prompt)],
            "max_tokens": int(min(self.max_tokens, LARGEST_COUNT)),
            "stop_tokens": sorted(int(t) for t in self.stop_tokens if 0 <= t <= LARGEST_COUNT),
            "drafter": self.drafter if isinstance(self.drafter, str) else "none",
        }
        if isinstance(self.drafter, LookaheadShape):
            sizes = {name: int(size) for name, size in attrs.asdict(self.drafter).items()}
            fields |= {"drafter": "lookahead", **sizes}
        for name, usual in attrs.asdict(Sampling()).items():
            if name != "seed":
                value = getattr(self.sampling, name)
                is_whole = isinstance(usual, int)
                fields[name] = int(min(value, LARGEST_COUNT)) if is_whole else float(value)
        if self.adapter:
            fields |= {"adapter": self.adapter, "adapter_strength": float(self.adapter_strength)}
        if self.sampling.seed is not None:
            fields["seed"] = divmod(int(self.sampling.seed) % 2**64, 2**32)
        optional = {"masked": bool(self.mask), "reuse_block": int(self.reuse_block), **more}
        optional |= self.token_options.fields()
        optional["max_tiles"] = int(self.max_tiles) if self.images else 0
        return json.dumps(fields | {name: value for name, value in optional.items() if value})


class Logprob(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]
    """The likeliest tokens in its place, from the best, with their log probabilities."""


@attrs.define
class Record:
    """What a generation has done so far. Times leave out what the caller does between tokens."""

    tokens: list[int] = attrs.Factory(list)
    """The generated ids, with the stop token if one came."""
    logprobs: list[Logprob] = attrs.Factory(list)
    """For each token that was scored, in the text's order."""
    stop: Stop | None = None
    is_cancelled: bool = False
    """Any thread may set this, and the generation then ends at its next step."""
    prefilled: int = 0
    prefill_graphs: list[str] = attrs.Factory(list)
    first_token_s: float = 0.0
    step_rows: list[int] = attrs.Factory(list)
    """The rows in each step after the first token."""
    draft_steps: list[tuple[int, int]] = attrs.Factory(list)
    """Each step of the draft model, by its number in that manifest, with its rows."""
    decode_s: float = 0.0

    @property
    def prefill_rate(self) -> float:
        return self.prefilled / self.first_token_s if self.first_token_s else 0.0

    @property
    def decode_rate(self) -> float:
        """Tokens a second, after the first."""
        return (len(self.tokens) - 1) / self.decode_s if self.decode_s else 0.0


def follow_log(record: Record, kind: str, fields: Sequence[str]) -> None:
    """Note a line that the library logged."""
    if kind == "call":
        record.prefill_graphs.append(fields[0])
    elif kind == "prefilled":
        record.prefilled, record.first_token_s = int(fields[0]), float(fields[1])
    elif kind == "scored":
        own, *others = zip(map(int, fields[1::2]), map(float, fields[2::2]), strict=True)
        record.logprobs.append(Logprob(*own, dict(others)))
    elif kind == "drafted":
        record.draft_steps.append((int(fields[0]), int(fields[1])))
    elif kind == "step":
        record.step_rows.append(int(fields[0]))
        record.decode_s += float(fields[1])


class ContextError(InputError):
    def __init__(self, needed: int, context: int, has_images: bool = False) -> None:
        shorter = "bound each image's tiles with --max-tiles" if has_images else "shorten it"
        super().__init__(
            f"the prompt has {needed} tokens, but the context holds {context}",
            help=f"{shorter}, or compile with a larger --context",
        )
        self.needed = needed


def check_prompt(
    prompt: Sequence[int], context: int, vocabulary: int, has_images: bool = False
) -> None:
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) > context:
        raise ContextError(len(prompt), context, has_images)
    if outside := [token for token in prompt if not 0 <= token < vocabulary]:
        raise InputError(f"token {outside[0]} is outside the model's vocabulary of {vocabulary}")
