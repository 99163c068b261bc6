"""The host's end of the native runner: a request a line, and a stream of token ids back."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import cast

import attrs
import numpy as np

from npuc.ir import cache, progress, remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, NpucError, RefusalError
from npuc.runtime.decoding import Mask, Record, Request, Stop, check_prompt, follow_log
from npuc.runtime.device import compatibility, failures
from npuc.runtime.device.sites import Process, Site
from npuc.runtime.drafter import Drafter
from npuc.runtime.samples import Sample, run_in_parts
from npuc.targets.bundle.adapters import carried_as
from npuc.targets.bundle.manifest import Manifest


def request_line(request: Request, listens: bool = False) -> str:
    if isinstance(drafter := request.drafter, Drafter):
        raise InputError(
            f"the drafter '{drafter.name}' is written in Python, which does not run on the device",
            help="leave --speculate out, or name one of npuc's own",
        )
    return request.line(listens=listens)


class Runner:
    """A running `npuc-runner`. `facts` is what it has said of the device."""

    def __init__(self, site: Site, arguments: Sequence[str], manifest: Manifest | None) -> None:
        self._site, self._manifest = site, manifest
        self.facts: dict[str, str] = {}
        self.process: Process = site.start(arguments)
        try:
            self.load_seconds = next(
                float(fields[0]) for kind, fields in self.lines() if kind == "ready"
            )
        except BaseException:
            self.process.close(at_once=True)
            raise

    def lines(self) -> Iterator[tuple[str, list[str]]]:
        """Each line's first word and its others, but for those that are dealt with here."""
        while line := self.process.read_line():
            kind, _, rest = line.strip().partition(" ")
            name, _, value = rest.partition(" ")
            if kind == "error":
                raise self._error(name, value)
            if kind == "fact":
                self.facts[name] = value
                if self._manifest:
                    compatibility.check_facts(self._manifest, self.facts)
            elif kind == "warning":
                remarks.warn(rest)
            elif kind == "progress":
                progress.advance(int(name), int(value))
                yield kind, []
            else:
                yield kind, rest.split()
        raise self._site.sudden_end("the runner", self.process)

    def _error(self, kind: str, message: str) -> NpucError:
        self.process.wait()
        match kind:
            case "damaged":
                return self._site.damaged(message)
            case "qnn" | "library":
                return InputError(failures.diagnose(message, self.process.log()))
            case "logits":
                return RefusalError(message, help="look with `npuc diff`")
            case "memory":
                remedy = "compile with a smaller --context, or with 4-bit weights"
                return InputError(f"the device ran out of memory: {message}", help=remedy)
        return InputError(message)


class RunnerDecoder:
    """Works as `Library` does. The runner stays up between prompts, and keeps its KV cache."""

    def __init__(self, manifest: Manifest, site: Site, options: Sequence[str] = ()) -> None:
        self.site, self._manifest, self._options = site, manifest, options
        self.logits: list[float] = []
        """That of each token in the last reply."""
        self._runner: Runner | None = None
        self._adapters: dict[str, str] = {}
        runner = self._started()
        self.load_seconds, self.facts = runner.load_seconds, runner.facts

    def generate(self, request: Request, record: Record) -> Generator[int, None, None]:
        check_prompt(request.prompt, self._manifest.context, self._manifest.vocabulary)
        adapter = request.adapter and self._sent(Path(request.adapter))
        line = request_line(attrs.evolve(request, adapter=adapter), listens=True)
        if request.max_tokens == 0:
            record.stop = "max_tokens"
            return
        runner, self.logits = self._started(), []
        try:
            runner.process.send(line)
            tokens = self._tokens(runner, record, request.mask)
            with progress.stage("read the prompt"):
                token = next(tokens, None)
            while token is not None and record.stop is None:
                try:
                    yield token
                except GeneratorExit:
                    self._abandon(runner)
                    return
                token = next(tokens, None)
            next(tokens, None)
        except BaseException:
            self.close(at_once=True)  # it is partway through a reply, and starts again for the next
            raise
        record.stop = record.stop or "cancelled"
        if token is not None:
            yield token

    def run(self, entry: str, samples: Sequence[Sample]) -> Array:
        return run_in_parts(self._manifest, entry, samples, self._run_part)

    def close(self, at_once: bool = False) -> None:
        if self._runner:
            self._runner.process.close(at_once)
            self._runner = None

    def _sent(self, adapter: Path) -> str:
        """Its path at the site. Each goes there once."""
        place = carried_as(cache.key_of(adapter, cache.digest_of(adapter)))
        if place not in self._adapters:
            self._adapters[place] = self.site.put(adapter, place)
        return self._adapters[place]

    def _started(self) -> Runner:
        if self._runner is None:
            with progress.stage("load the model"):
                self._runner = Runner(self.site, [".", *self._options], self._manifest)
        return self._runner

    def _run_part(self, line: str, results: Array) -> None:
        runner, rows = self._started(), iter(results)
        try:
            runner.process.send(line)
            for kind, fields in runner.lines():
                if kind == "done":
                    return
                if kind == "result":
                    next(rows)[:] = np.array(fields, np.float32)
        except BaseException:
            self.close(at_once=True)
            raise

    def _tokens(self, runner: Runner, record: Record, mask: Mask | None) -> Iterator[int]:
        """Follows a reply to its end. An empty line cancels it, and does nothing after it."""
        drafted: list[int] = []  # a step chooses its tokens before it gives any out
        for kind, fields in runner.lines():
            follow_log(record, kind, fields)
            if kind == "done":
                return
            if record.is_cancelled:
                runner.process.send("")
            elif kind == "mask" and mask:
                drafted += [int(token) for token in fields]
                runner.process.send((mask(drafted) or b"\xff").hex())
            if kind == "token":
                record.tokens.append(int(fields[0]))
                self.logits.append(float(np.float32(fields[1])))
                record.stop = None if fields[2] == "more" else cast(Stop, fields[2])
                yield record.tokens[-1]

    def _abandon(self, runner: Runner) -> None:
        if self._runner is not runner:
            return
        runner.process.send("")
        try:
            for _ in self._tokens(runner, Record(is_cancelled=True), None):
                pass
        except NpucError:
            self.close(at_once=True)
