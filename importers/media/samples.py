"""Samples for an entry that takes features, to calibrate on and to score on."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from npuc.dialects.model import ports
from npuc.importers.media import audio
from npuc.ir.diagnostics import InputError

_SEEDED_SAMPLES = 8
_MOST_OWN_SAMPLES = 16
_T = TypeVar("_T")


class Medium(Protocol):
    """The module that makes samples for one kind of port."""

    def built_in(self, port: Any, held_out: bool) -> Sequence[ports.Text]:
        """Those to calibrate on, or else those that calibration never sees."""

    def from_file(self, port: Any, file: Path) -> Sequence[ports.Text]: ...


_MEDIA: dict[type[ports.Features], Medium] = {ports.Audio: audio}


@functools.lru_cache(maxsize=2)
def feature_samples(
    port: ports.Features, held_out: bool = False, own: tuple[Path, ...] = ()
) -> Sequence[ports.Text]:
    """The built-in samples, and some from the user's `own` files and folders. Longest last."""
    if medium := _MEDIA.get(type(port)):
        files = _some([file for path in own for file in _files_in(path)])
        given = _some([sample for file in files for sample in medium.from_file(port, file)])
        return sorted([*given, *medium.built_in(port, held_out)], key=lambda x: len(x.tokens))
    if own:
        raise InputError(f"npuc cannot make this model's {port.kind} from {own[0]}")
    random, least = np.random.RandomState(held_out), port.longest if port.is_fixed else 1
    lengths = np.linspace(least, port.longest, _SEEDED_SAMPLES).astype(int)
    return [ports.Text.of_features(random.standard_normal((n, port.width))) for n in lengths]


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.glob("[!.]*") if file.is_file()):
        return files
    raise InputError(f"cannot calibrate on {path}: the folder holds no files")


def _some(items: list[_T]) -> list[_T]:
    """Spread evenly over them all."""
    count = min(len(items), _MOST_OWN_SAMPLES)
    return [items[at * len(items) // count] for at in range(count)]
