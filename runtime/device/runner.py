"""The host's end of the native runner: a request a line, and a stream of token ids back."""

from __future__ import annotations

import json
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, cast

import attrs
import numpy as np

from npuc.ir import progress, remarks
from npuc.ir.diagnostics import InputError, NpucError, RefusalError
from npuc.runtime.decoding import LARGEST_COUNT, Record, Stop, check_prompt, follow_log
from npuc.runtime.device import compatibility, failures
from npuc.runtime.device.sites import Process, Site
from npuc.runtime.drafters.drafter import Drafter
from npuc.runtime.drafters.lookahead import Lookahead
from npuc.runtime.drafters.retrieval import Retrieval
from npuc.runtime.sampling import Mask, Sampler, Sampling
from npuc.targets.bundle.manifest import Manifest


def request_line(
    prompt: Sequence[int],
    max_tokens: int,
    sample: Sampler,
    stop_tokens: Collection[int],
    drafter: Drafter | None,
    listens: bool = False,
) -> str:
    request: dict[str, Any] = {
        "prompt": [*map(int, prompt)],
        "max_tokens": min(max_tokens, LARGEST_COUNT),
        "stop_tokens": sorted(token for token in stop_tokens if 0 <= token <= LARGEST_COUNT),
        "drafter": drafter.name if drafter else "none",
    }
    if type(drafter) is Lookahead:
        request["lookahead"] = attrs.asdict(drafter.shape)
    elif drafter and type(drafter) is not Retrieval:
        raise InputError(
            f"the drafter '{drafter.name}' is written in Python, which does not run on the device",
            help="use --speculate retrieval or lookahead",
        )
    usual = attrs.asdict(Sampling())
    for name, value in attrs.asdict(sample.settings).items():
        if value != usual[name] and name != "seed":
            request[name] = int(min(value, LARGEST_COUNT)) if name == "top_k" else float(value)
    if sample.settings.temperature:
        request["seed"] = divmod(sample.seed, 2**32)
    flags = {"listens": listens, "masked": sample.mask}
    return json.dumps(request | {name: True for name, value in flags.items() if value})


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
    """Generates as `Decoder` does. The runner stays up between prompts, and keeps its KV cache."""

    def __init__(self, manifest: Manifest, site: Site, options: Sequence[str] = ()) -> None:
        self.site, self._manifest, self._options = site, manifest, options
        self.logits: list[float] = []
        """That of each token in the last reply."""
        self._runner: Runner | None = None
        runner = self._started()
        self.load_seconds, self.facts = runner.load_seconds, runner.facts

    def generate(
        self,
        prompt: Sequence[int],
        record: Record,
        *,
        max_tokens: int,
        sample: Sampler,
        stop_tokens: Collection[int] = (),
        drafter: Drafter | None = None,
    ) -> Generator[int, None, None]:
        check_prompt(prompt, self._manifest.context, self._manifest.vocabulary)
        request = request_line(prompt, max_tokens, sample, stop_tokens, drafter, listens=True)
        if max_tokens == 0:
            record.stop = "max_tokens"
            return
        runner, self.logits = self._started(), []
        try:
            runner.process.send(request)
            tokens = self._tokens(runner, record, sample.mask)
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

    def close(self, at_once: bool = False) -> None:
        if self._runner:
            self._runner.process.close(at_once)
            self._runner = None

    def _started(self) -> Runner:
        if self._runner is None:
            with progress.stage("load the model"):
                self._runner = Runner(self.site, [".", *self._options], self._manifest)
        return self._runner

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
