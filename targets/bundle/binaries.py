"""The jobs that turn QNN JSON graphs into context binaries, with their results cached."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import attrs
import cattrs

from npuc.dialects.qnn.json_format import read_graph
from npuc.ir import cache, eviction
from npuc.ir.files import locked
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import require_libraries
from npuc.targets.htp.records import Compiled, GraphOptions


@attrs.frozen
class BinaryJob:
    """One context binary to make. Its graphs' weights are the blobs that it names."""

    soc: str
    graphs: tuple[Path, ...]
    options: tuple[GraphOptions, ...]
    share_weights: bool
    blobs: tuple[str, ...]
    memory_bytes: int
    """An estimate of the worker's peak."""
    output: Path

    def key(self) -> str:
        contents = (part for path in self.graphs for part in (path.name, path.read_bytes()))
        return cache.key_of(sdk_digest(), self.soc, self.options, self.share_weights, *contents)


Builder: TypeAlias = Callable[[BinaryJob, Path], Compiled]


def sdk_digest() -> str:
    """Tells one version of Qualcomm's libraries from another, without loading them."""
    return cache.key_of(*map(cache.digest_of, sorted(require_libraries().glob("*QnnHtp.*"))))


def build_with(backend: Backend, job: BinaryJob, path: Path) -> Compiled:
    with backend:
        graphs = [read_graph(file) for file in job.graphs]
        return backend.compile(graphs, path, job.options, job.share_weights)


def build_here(job: BinaryJob, path: Path) -> Compiled:
    return build_with(Backend(job.soc), job, path)


def run_job(job: BinaryJob, build: Builder = build_here) -> Compiled:
    """Write the job's output, building it only if the cache has no sound copy."""
    key = job.key()
    binary, note = (cache.folder("binaries") / f"{key}.{end}" for end in ("bin", "json"))
    with locked(key), eviction.leasing():
        if not cache.has(binary) or (text := cache.read(note)) is None:
            text = json.dumps(cattrs.unstructure(build(job, binary)))
            cache.seal(binary)
            cache.write(note, text)
        shutil.copyfile(binary, job.output)
    return cattrs.structure(json.loads(text), Compiled)
