"""Asking libnpuc to run an entry that reads whole texts, such as an embedder's."""

import contextvars
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from npuc.dialects.model.ports import Features
from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.targets.bundle.manifest import Manifest

Sample: TypeAlias = Mapping[str, Sequence[int] | Array]
"""One text's `tokens`, and perhaps its `token_types`; or else `features`, as `[rows, width]`."""

_TOKENS_A_PART = 1 << 16


def run_in_parts(
    manifest: Manifest,
    name: str,
    samples: Sequence[Sample],
    run: Callable[[str, Array], None],
) -> Array:
    """A row for each sample. `run` takes a request for some of them, and fills in their rows."""
    entries = {entry.name: entry for entry in manifest.entries}
    if name not in entries:
        raise unknown_name("entry", name, entries)
    width = 0 if entries[name].gives_state else manifest.steps_of(entries[name])[0].output_size
    results = np.empty((len(samples), width), np.float32)
    for part in _parts(samples):
        listed = [*map(_listed, samples[part])]
        with progress.listening(_Within(part.start, len(samples))):
            run(json.dumps({"entry": name, "samples": listed}), results[part])
    return results


def features_of(manifest: Manifest, name: str, samples: Sequence[Sample]) -> Array | None:
    """All their rows, which are too many for a request. It only counts them."""
    given = [np.asarray(each["features"], np.float32) for each in samples if "features" in each]
    port = next((entry.port(Features) for entry in manifest.entries if entry.name == name), None)
    if port and given and any(rows.shape[1:] != (port.width,) for rows in given):
        raise InputError(f"the entry {name} takes features of shape [rows, {port.width}]")
    return np.concatenate(given) if given else None


def _listed(sample: Sample) -> dict[str, object]:
    if "features" in sample:
        return {"features": len(sample["features"])}
    return {port: [*map(int, ids)] for port, ids in sample.items()}


def _parts(samples: Sequence[Sample]) -> Iterator[slice]:
    """A request's size is limited, so many texts take several. Features take one."""
    start, tokens = 0, 0
    for end, sample in enumerate(samples, 1):
        tokens += 0 if "features" in sample else len(sample.get("tokens", ()))
        if tokens >= _TOKENS_A_PART or end == len(samples):
            yield slice(start, end)
            start, tokens = end, 0


class _Within(progress.Listener):
    """Reports the progress of a part as that of the whole."""

    def __init__(self, before: int, total: int) -> None:
        self._before, self._total, self._outer = before, total, contextvars.copy_context()

    def advanced(self, done: float, total: float) -> None:
        self._outer.run(progress.advance, self._before + done, self._total)
