"""Rotary position embedding, and the ways in which models stretch it to longer texts."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs
import numpy as np

from npuc.importers.config import LONGEST_CONTEXT, as_float32_tuple, plain_frequencies
from npuc.importers.settings import Settings
from npuc.ir.arrays import Array


@attrs.frozen
class LongRope:
    """Other frequencies, for the whole of a text that is longer than `past` tokens."""

    past: int
    frequencies: tuple[float, ...] = attrs.field(repr=False)


@attrs.frozen
class Rope:
    """With n frequencies, elements `i` and `i + n` of a head turn together, and grow by `gain`.

    The elements from `2n` on are left as they are.
    """

    head_size: int
    frequencies: tuple[float, ...] = attrs.field(repr=False)
    gain: float = 1.0
    long: LongRope | None = None

    @property
    def is_partial(self) -> bool:
        return 2 * len(self.frequencies) < self.head_size


def read_rope(parameters: Settings, head_size: int, longest_context: int) -> Rope:
    """From what transformers 5 calls `rope_parameters`."""
    kind = parameters.text("rope_type", parameters.text("type", "default"))
    if kind not in _SCALINGS:
        raise parameters.error(
            f"RoPE has the rope_type '{kind}', which is not implemented",
            f"npuc implements {', '.join(_SCALINGS)}. If this scaling was added to stretch the "
            "context, remove it",
        )
    share = parameters.positive("partial_rotary_factor", 1)
    turned = int(head_size * share)
    if kind == "proportional":
        turned = head_size
    elif share != 1 and (turned % 2 or not 0 < turned <= head_size):
        complaint = f"must leave an even number of a head's {head_size} elements to turn"
        raise parameters.wrong("partial_rotary_factor", complaint)
    plain = plain_frequencies(parameters.positive("rope_theta", 10_000), turned)
    return _SCALINGS[kind](_Unscaled(parameters, head_size, plain, longest_context))


@attrs.frozen
class _Unscaled:
    parameters: Settings
    head_size: int
    frequencies: Array
    longest_context: int

    @property
    def trained(self) -> int:
        """The context before it was stretched."""
        key = "original_max_position_embeddings"
        return self.parameters.count(key, LONGEST_CONTEXT, self.longest_context)

    @property
    def stretch(self) -> float:
        return self.parameters.positive("factor", self.longest_context / self.trained)

    def times(self, factors: Array | float, gain: float = 1, long: LongRope | None = None) -> Rope:
        return Rope(self.head_size, as_float32_tuple(self.frequencies * factors), gain, long)

    def slowed(self, factor: float, kept: Array, gain: float = 1) -> Rope:
        """Each frequency is blended from itself, by `kept`, and itself over `factor`."""
        return self.times(kept + (1 - kept) / factor, gain)


def _llama3(rope: _Unscaled) -> Rope:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    given = rope.parameters
    low, high = given.positive("low_freq_factor"), given.positive("high_freq_factor")
    if high < low:
        raise given.wrong("high_freq_factor", f"is below low_freq_factor = {low}")
    turns = rope.trained * rope.frequencies / (2 * math.pi)
    return rope.slowed(given.positive("factor"), np.interp(turns, (low, high), (0, 1)))


def _yarn(rope: _Unscaled) -> Rope:
    """Like Llama 3's, but blended by a pair's place in the head, and with sharper attention."""
    given, pairs = rope.parameters, len(rope.frequencies)
    if (theta := given.positive("rope_theta", 10_000)) <= 1:
        raise given.wrong("rope_theta", "must be more than 1 for YaRN")

    def pair_that_turns(key: str, usually: float) -> float:
        turns = given.positive(key) if given.get(key) else usually
        return pairs * math.log(rope.trained / (2 * math.pi * turns), theta)

    def growth(key: str | None = None) -> float:
        return 1 + 0.1 * (given.positive(key) if key else 1) * math.log(max(rope.stretch, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if given.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    is_ratio = given.get("mscale") and given.get("mscale_all_dim")
    gain = growth("mscale") / growth("mscale_all_dim") if is_ratio else growth()
    return rope.slowed(rope.stretch, kept, given.positive("attention_factor", gain))


def _longrope(rope: _Unscaled) -> Rope:
    """Each frequency has a divisor for short texts, and another for long ones."""
    given, pairs = rope.parameters, len(rope.frequencies)
    short, long = (np.array(given.numbers(f"{kind}_factor", pairs)) for kind in ("short", "long"))
    gain = math.sqrt(1 + math.log(max(rope.stretch, 1), max(rope.trained, 2)))
    later = LongRope(rope.trained, rope.times(1 / long).frequencies)
    return rope.times(1 / short, given.positive("attention_factor", gain), later)


def _proportional(rope: _Unscaled) -> Rope:
    """The frequencies of a whole head, of which the slowest are stopped."""
    turning = rope.parameters.positive("partial_rotary_factor", 1) * rope.head_size // 2
    turns = np.arange(len(rope.frequencies)) < turning
    return rope.times(turns / rope.parameters.positive("factor", 1))


_SCALINGS: dict[str, Callable[[_Unscaled], Rope]] = {
    "default": lambda rope: rope.times(1),
    "linear": lambda rope: rope.times(1 / rope.parameters.positive("factor")),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
