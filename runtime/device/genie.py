"""Generating through `genie-t2t-run`, which loads the model afresh for each prompt."""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Generator, Iterator, Sequence

import attrs

from npuc.ir import progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.decoding import LARGEST_COUNT, Record, Request, check_prompt
from npuc.runtime.device.sdk import GENIE_PROGRAM
from npuc.runtime.device.sites import OnPhone, Process
from npuc.runtime.samples import Sample
from npuc.runtime.sampling import Sampling, TokenOptions
from npuc.targets import genie
from npuc.targets.bundle.manifest import Bundle

REQUEST = "request.json"
PROMPT = "prompt.txt"
ARGUMENTS = ("--config", REQUEST, "--tokens_file", PROMPT)
_SETTINGS = ("temperature", "top_k", "top_p", "seed")
_USE_RUNNER = "compile without --runtime genie"
_LOADED, _BEGIN, _END = "[PROMPT TOKENS]: ", "[BEGIN]: ", "[END]"
# Genie's log shares standard output with the tokens.
_PIECE = re.compile(r"\s*(?:(?P<token>\d+) |\[END\]|\[(?!END\])[^\n]*\n|[^\d\s\[][^\n]*\n)")


def request_files(bundle: Bundle, request: Request) -> dict[str, str]:
    """Genie takes its sampler and its limit from its configuration, so each prompt gets its own."""
    manifest, prompt, sampling = bundle.manifest, request.prompt, request.sampling
    if request.drafter not in (None, "default"):
        raise InputError("Genie runs without drafts", help="use --speculate none")
    if request.mask:
        raise InputError("Genie cannot keep a reply to a schema or a tool", help=_USE_RUNNER)
    for given, kind in ((sampling, Sampling), (request.token_options, TokenOptions)):
        for name, usual in attrs.asdict(kind()).items():
            if name not in _SETTINGS and getattr(given, name) != usual:
                raise InputError(f"npuc gives Genie no {name.replace('_', '-')}", help=_USE_RUNNER)
    if len(prompt) > (most := genie.longest_prompt(manifest)):
        raise InputError(
            f"the prompt has {len(prompt)} tokens, and Genie takes at most {most} in a context of "
            f"{manifest.context}",
            help="shorten it, or compile with a larger --context or a smaller --chunk",
        )
    bundle.check([genie.CONFIGURATION])
    document = json.loads((bundle.path / genie.CONFIGURATION).read_bytes())
    seed = secrets.randbits(31) if sampling.seed is None else sampling.seed % (LARGEST_COUNT + 1)
    top_k = min(sampling.top_k, manifest.vocabulary)
    document["dialog"] |= {
        "max-num-tokens": min(request.max_tokens, manifest.context),
        "sampler": genie.sampler(sampling.temperature, top_k, sampling.top_p, seed),
    }
    return {REQUEST: json.dumps(document), PROMPT: " ".join(map(str, prompt))}


class GenieDecoder:
    """Generates as `Library` does, but with Genie's sampler, and with times taken on the host."""

    def __init__(self, bundle: Bundle, site: OnPhone) -> None:
        self.site, self._bundle = site, bundle
        self.load_seconds = 0.0
        """That of the last prompt."""
        self.facts: dict[str, str] = {}
        self.logits: list[float] = []
        """Genie gives none."""
        self._process: Process | None = None

    def generate(self, request: Request, record: Record) -> Generator[int, None, None]:
        manifest, prompt, max_tokens = self._bundle.manifest, request.prompt, request.max_tokens
        check_prompt(prompt, manifest.context, manifest.vocabulary)
        files = request_files(self._bundle, request)
        if max_tokens == 0:
            record.stop = "max_tokens"
            return
        for name, text in files.items():
            self.site.write(name, text)
        started = time.perf_counter()
        process = self._process = self.site.start(ARGUMENTS)
        try:
            for token in self._reply(process, started, record):
                yield token
                if record.is_cancelled:
                    record.stop = "cancelled"
                    return
            status, record.prefilled = process.wait(), len(prompt)
            if len(record.tokens) == max_tokens:
                record.stop = "max_tokens"
            elif len(prompt) + len(record.tokens) >= manifest.context:
                record.stop = "context"  # which Genie may report as a failure
            elif status:
                raise self.site.sudden_end(GENIE_PROGRAM, process)
            else:
                record.stop = "stop_token"
        finally:
            process.close(at_once=True)
        # Genie keeps the stop token to itself, so it is known only where a model has just one.
        if record.stop == "stop_token" and len(request.stop_tokens) == 1:
            record.tokens += request.stop_tokens
            yield from request.stop_tokens

    def run(self, entry: str, samples: Sequence[Sample]) -> Array:
        raise InputError(f"Genie only generates, and cannot {entry}", help=_USE_RUNNER)

    def close(self) -> None:
        if self._process:
            self._process.close(at_once=True)

    def _reply(self, process: Process, started: float, record: Record) -> Iterator[int]:
        with progress.stage("load the model"):
            self._read_until(process, _LOADED)
        loaded = time.perf_counter()
        with progress.stage("read the prompt"):
            has_tokens = self._read_until(process, _BEGIN, _END) == _BEGIN
        begun = time.perf_counter()
        self.load_seconds, record.first_token_s = loaded - started, begun - loaded
        text = ""
        while has_tokens and text.strip() != _END:
            if piece := _PIECE.fullmatch(text):
                text = ""
                if piece["token"]:
                    if record.tokens:
                        record.step_rows.append(1)
                        record.decode_s = time.perf_counter() - begun
                    record.tokens.append(int(piece["token"]))
                    yield record.tokens[-1]
            text += self._next_character(process, text)

    def _read_until(self, process: Process, *markers: str) -> str:
        text = ""
        while not text.endswith(markers):
            text += self._next_character(process, text)
        return next(marker for marker in markers if text.endswith(marker))

    def _next_character(self, process: Process, so_far: str) -> str:
        if character := process.read_character():
            return character
        raise self.site.sudden_end(GENIE_PROGRAM, process, so_far.splitlines())
