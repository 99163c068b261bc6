"""The host's end of the native runner: a request a line, and a stream of token ids back."""

from __future__ import annotations

import json
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, Literal, cast

import attrs
import numpy as np

from npuc.ir import progress, remarks
from npuc.ir.diagnostics import InputError, NpucError, RefusalError
from npuc.runtime.decoding import Record, check_prompt
from npuc.runtime.device import compatibility, failures
from npuc.runtime.device.sites import Process, Site
from npuc.runtime.drafters.drafter import Drafter
from npuc.runtime.drafters.lookahead import Lookahead
from npuc.runtime.drafters.retrieval import Retrieval
from npuc.runtime.sampling import Sampler, Sampling
from npuc.targets.bundle.manifest import Manifest

LARGEST_COUNT = 2**31 - 1


def request_line(
    prompt: Sequence[int],
    max_tokens: int,
    sampling: Sampling,
    stop_tokens: Collection[int],
    drafter: Drafter | None,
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
    if sampling.temperature:
        generator = np.random.default_rng(sampling.seed).bit_generator.state["state"]
        request |= {
            "temperature": sampling.temperature,
            "top_k": min(sampling.top_k, LARGEST_COUNT),
            "top_p": sampling.top_p,
            "random_state": _words(generator["state"]),
            "random_increment": _words(generator["inc"]),
        }
    return json.dumps(request)


def _words(number: int) -> list[int]:
    return [number >> shift & 0xFFFFFFFF for shift in (96, 64, 32, 0)]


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
        request = request_line(prompt, max_tokens, sample.settings, stop_tokens, drafter)
        if max_tokens == 0:
            record.stop = "max_tokens"
            return
        runner, self.logits, is_done = self._started(), [], False
        try:
            runner.process.send(request)
            lines = runner.lines()
            with progress.stage("read the prompt"):
                self._follow(lines, record, "token")
            while record.stop is None:
                yield record.tokens[-1]
                self._follow(lines, record, "token")
            self._follow(lines, record, "done")
            is_done = True
        finally:
            # The runner listens only between replies, so one that is cut short takes it along.
            if not is_done and self._runner is runner:
                self.close(at_once=True)
        yield record.tokens[-1]

    def close(self, at_once: bool = False) -> None:
        if self._runner:
            self._runner.process.close(at_once)
            self._runner = None

    def _started(self) -> Runner:
        if self._runner is None:
            with progress.stage("load the model"):
                self._runner = Runner(self.site, [".", *self._options], self._manifest)
        return self._runner

    def _follow(self, lines: Iterator[tuple[str, list[str]]], record: Record, until: str) -> None:
        for kind, fields in lines:
            if kind == "call":
                record.prefill_graphs.append(fields[0])
            elif kind == "prefilled":
                record.prefilled, record.first_token_s = int(fields[0]), float(fields[1])
            elif kind == "step":
                record.step_rows.append(int(fields[0]))
                record.decode_s += float(fields[1])
            elif kind == "token":
                record.tokens.append(int(fields[0]))
                self.logits.append(float(np.float32(fields[1])))
                if fields[2] != "more":
                    record.stop = cast(Literal["stop_token", "max_tokens", "context"], fields[2])
            if kind == until:
                return
