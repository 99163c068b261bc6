"""What a comparison found at each op, and which ops stand out."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from npuc.ir.arrays import Array
from npuc.passes.quant.statistics import noise_by_row

EXACT = 120.0
"""The ratio, in decibels, that is reported for tensors that are equal."""
# An op departs below its floor, or when it is poor and far below the same op in other layers.
_POOR, _BELOW_PEERS = 30.0, 15.0
_LOST, _DROP = 3.0, 10.0
# The least ratios that sound ops have: most, attention over an 8-bit cache, and those below W8A16.
FLOOR, FLOOR_OF_ATTENTION, FLOOR_OF_COARSE = 20.0, 12.0, 6.0


@attrs.frozen
class Divergence:
    """Signal-to-noise ratios are in decibels.

    `isolated` is the op's own, when both sides are given the same operands, and `accumulated` that
    of the whole run so far. `floor` is the least that the op's precision should give. `clipped` is
    the largest share of clipped values among the QNN nodes behind the op, at `clipped_in`.
    """

    tensor: str
    op: str
    source: str | None
    isolated: float
    accumulated: float
    floor: float
    clipped: float = 0.0
    clipped_in: str | None = None
    tokens: tuple[int, ...] = ()
    """Those that hold nearly all of its error, if a few do."""

    @property
    def is_attention(self) -> bool:
        return self.floor == FLOOR_OF_ATTENTION

    @property
    def is_coarse(self) -> bool:
        return self.floor <= FLOOR_OF_COARSE

    def describe(self) -> str:
        place = f" in {self.source}" if self.source not in (None, self.tensor) else ""
        clipped = f"{self.clipped:.2%} clipped"
        if self.clipped and self.clipped_in != self.tensor:
            clipped += f" at {self.clipped_in}"
        return (
            f"{self.tensor} ({self.op}{place}): {self.isolated:.1f} dB in isolation, "
            f"{self.accumulated:.1f} dB accumulated, {clipped}"
        )


@attrs.frozen
class Comparison:
    """`kl` is KL(first ‖ second) in nats a token, and `findings` are in the order of running.

    For an embedding or a score, `kl` and its limit hold a distance instead, and `top1` is None.
    """

    sides: tuple[str, str]
    tokens: int
    kl: float
    top1: float | None
    kl_limit: float
    findings: tuple[Divergence, ...]

    @property
    def departures(self) -> list[Divergence]:
        """The ops whose own error is more than their precision explains."""
        usual = self._usual()
        return [
            each
            for each in self.findings
            if each.isolated < max(each.floor, min(_POOR, usual[_role(each)] - _BELOW_PEERS))
        ]

    @property
    def first_accumulated(self) -> Divergence | None:
        """The first op by which the run has lost too much, or at which it loses much at once."""
        lost = max(min((each.floor for each in self.findings), default=0.0) - _DROP, _LOST)
        least = EXACT
        for each in self.findings:
            if each.accumulated < max(lost, min(each.floor, least - _DROP)):
                return each
            least = min(least, each.accumulated)
        return None

    @property
    def diverges(self) -> bool:
        return not self.kl <= self.kl_limit or bool(self.departures)

    @property
    def outcome(self) -> str:
        figure = f"{self.kl:.4f} (limit {self.kl_limit})"
        if self.top1 is None:
            return f"distance {figure}"
        return f"KL {figure}, same top token {self.top1:.0%}"

    def noisiest(self, count: int) -> list[Divergence]:
        return sorted(self.findings, key=lambda each: each.isolated)[:count]

    def to_json(self) -> dict[str, Any]:
        first, lost = next(iter(self.departures), None), self.first_accumulated
        fields = attrs.asdict(self)
        if self.top1 is None:
            del fields["top1"]
            fields |= {"distance": fields.pop("kl"), "max_distance": fields.pop("kl_limit")}
        return {
            "ok": not self.diverges,
            "first_isolated": first and attrs.asdict(first),
            "first_accumulated": lost and attrs.asdict(lost),
            "departures": [each.tensor for each in self.departures],
            **fields,
        }

    def _usual(self) -> dict[tuple[str, float], float]:
        peers = defaultdict(list)
        for each in self.findings:
            peers[_role(each)].append(each.isolated)
        return {role: sorted(ratios)[len(ratios) // 2] for role, ratios in peers.items()}


def _role(finding: Divergence) -> tuple[str, float]:
    return re.sub(r"\d+", "", finding.tensor), finding.floor


def signal_to_noise(expected: Array, found: Array) -> float:
    """In decibels, with each row's error relative to that row."""
    ratio = float(noise_by_row(expected, found).mean())
    if not math.isfinite(ratio):
        return -EXACT
    return round(float(np.clip(-10 * math.log10(ratio + 1e-30), -EXACT, EXACT)), 2)


def combined(ratios: Sequence[float]) -> float:
    """The ratio over several calls, given each call's."""
    return round(-10 * math.log10(np.mean([10 ** (-ratio / 10) for ratio in ratios])), 2)
