"""Running a bundle through libnpuc, in this process."""

from __future__ import annotations

import copy
import os
from collections.abc import Generator, Sequence
from ctypes import byref, c_int32, c_size_t, sizeof
from typing import Any, Self

import numpy as np

from npuc.dialects.step.program import Program
from npuc.ir import cache, progress
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, NpucError, RefusalError
from npuc.runtime.binding import Hearing, Image, Piece, Serve, Transcript, last_error, native
from npuc.runtime.decoding import Record, Request, Stop, check_prompt
from npuc.runtime.drafter import Drafter
from npuc.runtime.executors import Executor
from npuc.runtime.lending import Lender, serving
from npuc.runtime.samples import Sample, features_of, run_in_parts
from npuc.runtime.threads import check_threads, default_threads
from npuc.targets.bundle.manifest import Bundle, damaged
from npuc.targets.bundle.released_cpu import table_for

VARIANT_VARIABLE = "NPUC_CPU_KERNELS"
_ENDINGS: Sequence[Stop | None] = (None, "stop_token", None, "max_tokens", "context", "cancelled")
_DAMAGED, _LOGITS = 3, 9


class Library:
    """An open bundle. The library runs its CPU graphs, and hands its NPU graphs to `npu`."""

    _open: tuple[Lender, Any] | None

    def __init__(
        self,
        bundle: Bundle,
        npu: Executor | None = None,
        threads: int | None = None,
        draft_npu: Executor | None = None,
    ) -> None:
        """`draft_npu` does the same for its draft model, and is needed only to draft with that."""
        check_threads(threads)
        bundle.check(bundle.manifest.files, contents=False)
        self.bundle, self.manifest, self.npu = bundle, bundle.manifest, npu
        self._drafts = [(draft.manifest, draft_npu)] if (draft := bundle.draft) else []
        lender, serve = self._lend()
        self.facts = lender.facts
        """What the library has said of this machine, such as `cpu_kernels`."""
        paths = (bundle.path, cache.folder("receipts"), table_for(bundle))
        texts = (*paths, os.environ.get(VARIANT_VARIABLE))
        given = (os.fsencode(text) if text else None for text in texts)
        threads = threads or default_threads()
        with progress.stage("load the model"):
            self._check(native().npuc_host_open(*given, threads, serve, byref(lender.model)))

    def conversation(self) -> Self:
        """Another cache and reply over the same weights, which last until both are closed."""
        model, other = self._lender.model, copy.copy(self)
        lender, serve = other._lend()
        other._check(native().npuc_host_converse(model, serve, byref(lender.model)))
        return other

    def generate(self, request: Request, record: Record) -> Generator[int, None, None]:
        """Yields each token as it is chosen, and keeps `record` up to date."""
        check_prompt(request.prompt, self.manifest.context, self.manifest.vocabulary)
        self._lender.request, self._lender.record = request, record
        held = [np.ascontiguousarray(pixels, np.uint8) for pixels in request.images]
        images = (Image * len(held))(*(Image(x.ctypes.data, x.shape[1], len(x)) for x in held))
        lends_drafter = isinstance(request.drafter, Drafter)
        self.call("npuc_host_reply", request.line().encode(), lends_drafter, images, len(held))
        place = byref(piece := Piece())
        with progress.stage("read the prompt"):
            self._next(place)
        while True:
            record.stop = _ENDINGS[piece.ending]
            if (token := piece.token) >= 0:
                record.tokens.append(token)
                yield token
            if record.stop:
                return
            self._next(place)

    def run(self, entry: str, samples: Sequence[Sample], program: Program | None = None) -> Array:
        """A row of the entry's results for each sample, by the cheapest steps or by `program`."""
        self._lender.record = Record()
        features, step = features_of(self.manifest, entry, samples), self._number_of(program)

        def run_part(line: str, results: Array) -> None:
            rows = None if features is None else features.ctypes
            self.call("npuc_host_run", line.encode(), rows, step, results.ctypes)

        return run_in_parts(self.manifest, entry, samples, run_part)

    def transcribe(
        self, sound: Array, language: str | None, prompt: Sequence[int], **switches: bool
    ) -> tuple[str | None, list[tuple[float, float, list[int]]]]:
        """The language, and each segment's start, end and tokens."""
        self._lender.record, found = Record(), Transcript()
        words, code = (c_int32 * len(prompt))(*prompt), language and language.encode()
        hearing = Hearing(sizeof(Hearing), code, words, len(words), **switches)
        samples = np.ascontiguousarray(sound, np.float32)
        count = c_size_t(len(samples))
        self.call("npuc_transcribe", samples.ctypes, count, byref(hearing), byref(found))
        segments = found.segments[: found.count] if found.count else []
        timed = [(each.start, each.end, each.tokens[: each.token_count]) for each in segments]
        return found.language and found.language.decode(), timed

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function of the library that takes the model, and gives an `npuc_result`."""
        lender, _serve = self._lender, self._open  # which another thread's `close` must not free
        self._check(getattr(native(), name)(lender.model, *arguments))

    def close(self) -> None:
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _lender(self) -> Lender:
        if self._open is None:
            raise ValueError("the model is closed")
        return self._open[0]

    def _lend(self) -> tuple[Lender, Any]:
        self._failures: list[BaseException] = []
        lender = Lender((self.manifest, self.npu), *self._drafts)
        lent = lender, Serve(serving(lender.run, self._failures))
        self._open = lent
        return lent

    def _number_of(self, program: Program | None) -> int:
        return [step.name for step in self.manifest.steps].index(program.name) if program else -1

    def _next(self, piece: Any) -> None:
        lender, _serve, library = self._lender, self._open, native()
        if lender.record.is_cancelled:
            library.npuc_cancel(lender.model)
        if result := library.npuc_next(lender.model, piece):
            self._check(result)

    def _check(self, result: int) -> None:
        """What a callback raised has ended the call, and goes on from here."""
        if result and self._failures:
            failure = self._failures[-1]
            self._failures.clear()
            raise failure
        if result:
            raise self._error(result)

    def _error(self, result: int) -> NpucError:
        if result == _LOGITS:
            return RefusalError(last_error(), help="look with `npuc diff`")
        if result == _DAMAGED:
            return damaged(self.bundle.path, last_error())
        return InputError(last_error())
