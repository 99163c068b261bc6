"""Running the vendor's compiler on several binaries side by side, within a memory limit."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

import attrs
import psutil
from threadpoolctl import threadpool_limits

from npuc.ir import progress
from npuc.ir.options import as_text, option
from npuc.ir.parallel import cores
from npuc.ir.sizes import parse_size
from npuc.targets.bundle.binaries import BinaryJob, Builder, Built, local_builder, run_job

_MEMORY_BESIDE = 2 * 10**9


@attrs.frozen
class JobOptions:
    """How to use the host. Only its memory changes a bundle, by allowing larger shards."""

    jobs: int = option(1, "compile this many shards or SoCs side by side", metavar="N", least=1)
    max_memory: str | None = option(
        None,
        "the host's memory to use, such as 8GB; more can give fewer shards (default: at most 3/4)",
        metavar="SIZE",
        converter=as_text,
    )
    cluster: str | None = option(None, "run the jobs on this Dask scheduler", metavar="ADDRESS")

    def __attrs_post_init__(self) -> None:
        if self.max_memory is not None:
            parse_size(self.max_memory, "--max-memory")

    @property
    def memory_limit(self) -> int:
        if self.max_memory is None:
            return psutil.virtual_memory().total * 3 // 4
        return parse_size(self.max_memory, "--max-memory")


def run_jobs(
    jobs: Sequence[BinaryJob], options: JobOptions, meanwhile: Callable[[], None] = lambda: None
) -> list[Built]:
    """`meanwhile` runs beside the jobs if there is room, or else first. Its failure ends them."""
    spare = options.memory_limit - psutil.Process().memory_info().rss
    largest = max((job.memory_bytes for job in jobs), default=0)
    is_beside = bool(options.cluster or (cores() > 1 and largest + _MEMORY_BESIDE <= spare))
    if not (jobs and is_beside):
        meanwhile()
    if not jobs:
        return []
    relay = progress.Relay()
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        if options.cluster:
            from npuc.tools.compiling.cluster import cluster_builder

            (build, slots), memory = stack.enter_context(cluster_builder(options.cluster)), None
        else:
            build, slots = stack.enter_context(local_builder()), options.jobs
            memory = spare - is_beside * _MEMORY_BESIDE
        stack.callback(relay.stop)
        with progress.listening(relay):
            context = contextvars.copy_context()
        work = pool.submit(context.run, _run_all, jobs, build, slots, memory)
        if is_beside:
            with threadpool_limits(max(1, cores() - slots * (not options.cluster))):
                meanwhile()
        relay.connect()
        return work.result()


def _run_all(
    jobs: Sequence[BinaryJob], build: Builder, slots: int, memory: int | None
) -> list[Built]:
    if min(slots, len(jobs)) > 1:
        return _side_by_side(jobs, build, slots, memory)
    results = []
    for job in jobs:
        with progress.stage(f"compile {job.output.name} for {job.soc}"):
            results.append(run_job(job, build))
    return results


def _side_by_side(
    jobs: Sequence[BinaryJob], build: Builder, slots: int, memory: int | None
) -> list[Built]:
    """The largest first. A job that would not fit beside the others waits, or else runs alone."""
    waiting = sorted(jobs, key=lambda job: -job.memory_bytes)
    running: dict[Future[Built], BinaryJob] = {}
    results: dict[BinaryJob, Built] = {}
    with progress.stage(f"compile {len(jobs)} binaries"), ExitStack() as stack:
        pool = ThreadPoolExecutor(slots)
        # Not waiting lets the builder's own exit stop the jobs that are still running.
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        while waiting or running:
            progress.advance(len(results), len(jobs))
            for job in list(waiting):
                used = sum(other.memory_bytes for other in running.values())
                fits = not running or memory is None or used + job.memory_bytes <= memory
                if fits and len(running) < slots:
                    waiting.remove(job)
                    running[pool.submit(run_job, job, build)] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                results[running.pop(future)] = future.result()
    return [results[job] for job in jobs]
