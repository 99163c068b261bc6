"""The jobs that turn a target's graphs into binaries, with their results cached."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import cattrs

from npuc.ir import cache, eviction
from npuc.ir.files import locked
from npuc.targets.parts import part


@attrs.frozen
class BinaryJob:
    """One binary to make, by `build` in its target's emitter. Its graphs' weights are `blobs`."""

    target: str
    soc: str
    graphs: tuple[Path, ...]
    options: tuple[Any, ...]
    share_weights: bool
    blobs: tuple[str, ...]
    memory_bytes: int
    """An estimate of the worker's peak."""
    output: Path

    def key(self) -> str:
        contents = (part for path in self.graphs for part in (path.name, path.read_bytes()))
        sdk = sdk_digest(self.target)
        return cache.key_of(sdk, self.soc, self.options, self.share_weights, *contents)


@attrs.frozen
class Built:
    sdk: str
    estimates: dict[str, dict[str, int]]
    """The vendor's, for each graph that has one."""


Builder: TypeAlias = Callable[[BinaryJob, Path], Built]


def sdk_digest(target: str = "npu") -> str:
    """Tells one version of the vendor's libraries from another, without loading them."""
    return str(part(target, "targets", "emitter").sdk_digest())


@contextmanager
def local_builder() -> Iterator[Builder]:
    """It may be called from several threads. Leaving the block ends the builds under way."""
    with ExitStack() as workers:
        yield lambda job, path: part(job.target, "targets", "emitter").build(job, path, workers)


def run_job(job: BinaryJob, build: Builder) -> Built:
    """Write the job's output, building it only if the cache has no sound copy."""
    key = job.key()
    binary, note = (cache.folder("binaries") / f"{key}.{end}" for end in ("bin", "json"))
    with locked(key), eviction.leasing():
        if not cache.has(binary) or (text := cache.read(note)) is None:
            text = json.dumps(cattrs.unstructure(build(job, binary)))
            cache.seal(binary)
            cache.write(note, text)
        shutil.copyfile(binary, job.output)
    return cattrs.structure(json.loads(text), Built)
