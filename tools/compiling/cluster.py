"""Context binaries built on a Dask cluster, whose machines need npuc but no shared disk."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs

from npuc.ir import blobs
from npuc.ir.diagnostics import InputError
from npuc.ir.files import replacing
from npuc.targets.bundle.binaries import BinaryJob, Builder, Built, local_builder, sdk_digest

_CONNECT_SECONDS = 10
_TRIES = 3
_RESTART_SECONDS = 60


@contextmanager
def cluster_builder(address: str) -> Iterator[tuple[Builder, int]]:
    """A builder that sends each job to the cluster, and the number of its workers."""
    try:
        from distributed import Client, KilledWorker
        from distributed.client import FutureCancelledError
    except ImportError:
        raise InputError("--cluster needs Dask", help="install npuc's `cluster` extra") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None

    def build(job: BinaryJob, path: Path) -> Built:
        files = [*job.graphs, *map(blobs.find, job.blobs)]
        parcel = _Parcel({file.name: file.read_bytes() for file in files})
        # The parcel dies with the worker that holds it, so Dask cannot try again by itself.
        for _ in range(_TRIES):
            try:
                (sent,) = client.scatter([parcel], hash=False, timeout=_RESTART_SECONDS)
                task = client.submit(_build_from, job, sent, sdk_digest(job.target), pure=False)
                compiled, contents = task.result()
            except (KilledWorker, FutureCancelledError, OSError) as error:
                if client.status != "running":
                    raise InputError(f"the Dask scheduler at {address} has gone") from None
                cause = str(error).strip().partition("\n")[0]
                continue
            with replacing(path) as partial:
                partial.write_bytes(contents)
            assert isinstance(compiled, Built)
            return compiled
        raise InputError(
            f"the cluster's workers failed {_TRIES} times to compile {job.output.name}: {cause}",
            help="if they died, give them more memory, or lower --max-shard-size",
        )

    with client:
        if not (workers := len(client.nthreads())):
            raise InputError(f"the Dask scheduler at {address} has no workers")
        yield build, workers


@attrs.frozen
class _Parcel:
    """A job's files by name. Dask would take a bare dictionary apart."""

    files: dict[str, bytes]


def _build_from(job: BinaryJob, parcel: _Parcel, versions: str) -> tuple[Built, bytes]:
    """Runs on a worker."""
    if versions != sdk_digest(job.target):
        raise InputError(
            "a worker of the cluster has another version of npuc or of Qualcomm's libraries",
            help="install the same ones everywhere",
        )
    with tempfile.TemporaryDirectory() as name, local_builder() as build:
        folder = Path(name)
        for file, contents in parcel.files.items():
            (folder / file).write_bytes(contents)
        here = attrs.evolve(job, graphs=tuple(folder / path.name for path in job.graphs))
        compiled = build(here, folder / "binary")
        return compiled, (folder / "binary").read_bytes()
