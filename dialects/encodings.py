"""How integer codes stand for real numbers. `qdq` types and QNN tensors both hold these."""

from __future__ import annotations

from typing import TypeAlias

import attrs
import numpy as np

from npuc.ir.weights import Weight


def _to_float32(value: float) -> float:
    return float(np.float32(value))


@attrs.frozen
class PerTensor:
    """real = scale × (code + offset). The scale is a float32, as on the device."""

    scale: float = attrs.field(converter=_to_float32)
    offset: int = 0


@attrs.frozen
class PerAxis:
    """real = scales[index along `axis`] × code, for signed codes of `bits` bits, a byte each.

    `bits` is None where the codes fill their storage. Other tools' dumps leave `scales` out.
    """

    axis: int
    scales: Weight | None = None
    bits: int | None = None


@attrs.frozen
class Blockwise:
    """LPBQ: real = scales[channel] × multipliers[channel, block] × code.

    Codes are in [-7, 7], a signed byte each. Channels lie along `axis`, and each channel's inputs
    are cut into `blocks` equal runs. Multipliers are uint8, from 1 to 16.
    """

    axis: int
    blocks: int
    scales: Weight | None = None
    multipliers: Weight | None = None


Encoding: TypeAlias = PerTensor | PerAxis | Blockwise
