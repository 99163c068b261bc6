"""Samples for an entry that takes features, to calibrate on and to score on."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from npuc.dialects.model import ports
from npuc.ir.diagnostics import InputError

_SEEDED_SAMPLES = 8


class Medium(Protocol):
    """The module that makes samples for one kind of port."""

    def built_in(self, port: Any, held_out: bool) -> Sequence[ports.Text]:
        """Those to calibrate on, or else those that calibration never sees."""

    def from_file(self, port: Any, file: Path) -> Sequence[ports.Text]: ...


_MEDIA: dict[type[ports.Features], Medium] = {}


@functools.lru_cache(maxsize=2)
def feature_samples(
    port: ports.Features, held_out: bool = False, own: tuple[Path, ...] = ()
) -> Sequence[ports.Text]:
    """The user's `own` files, and then the built-in samples. The last is as long as any."""
    if medium := _MEDIA.get(type(port)):
        given = [sample for file in own for sample in medium.from_file(port, file)]
        return sorted([*given, *medium.built_in(port, held_out)], key=lambda x: len(x.tokens))
    if own:
        raise InputError(f"npuc cannot make this model's {port.kind} from {own[0]}")
    random, least = np.random.RandomState(held_out), port.longest if port.is_fixed else 1
    lengths = np.linspace(least, port.longest, _SEEDED_SAMPLES).astype(int)
    return [ports.Text.of_features(random.standard_normal((n, port.width))) for n in lengths]
