"""Generating through libnpuc in this process. `native/npuc.h` describes what is declared here."""

from __future__ import annotations

import contextvars
import ctypes
import os
import weakref
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int32, c_void_p
from typing import Any

import attrs

from npuc.ir import cache, progress
from npuc.ir.diagnostics import InputError, NpucError, RefusalError
from npuc.runtime.cpu import VARIANT_VARIABLE, check_threads, default_threads, load_library
from npuc.runtime.decoding import LARGEST_COUNT, Record, Stop, check_prompt, follow_log
from npuc.runtime.device.build import build_library
from npuc.runtime.drafters.drafter import Drafter
from npuc.runtime.drafters.lookahead import Lookahead
from npuc.runtime.drafters.retrieval import Retrieval
from npuc.runtime.sampling import Mask, Sampler
from npuc.targets.bundle.manifest import Bundle, damaged
from npuc.targets.bundle.released_cpu import table_for
from npuc.targets.cpu.build import Compiler

DRAFTERS: dict[type, int] = {type(None): 1, Lookahead: 2, Retrieval: 3}
"""Those that the library has."""
_ENDINGS: Sequence[Stop | None] = (None, "stop_token", None, "max_tokens", "context", "cancelled")
_DAMAGED, _LOGITS = 3, 9
_Progress = CFUNCTYPE(None, c_void_p, c_int, c_int)
_Log = CFUNCTYPE(None, ctypes.py_object, c_char_p)
_Mask = CFUNCTYPE(None, c_void_p, POINTER(c_int32), c_int, c_void_p)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("threads", c_int),
        *_fields(c_char_p, "kernels soc"),
        ("emulated_soc", c_int),
        ("receipts", c_char_p),
        ("progress", _Progress),
        ("log", _Log),
        ("user", ctypes.py_object),
        ("cpu_table", c_char_p),
    )


class _Settings(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *_fields(c_int, "max_tokens top_k"),
        *_fields(c_double, "temperature top_p min_p"),
        *_fields(c_double, "repetition_penalty presence_penalty frequency_penalty"),
        ("has_seed", c_bool),
        ("seed", ctypes.c_uint64),
        ("stop", c_void_p),
        ("stop_count", c_int),
        ("stop_tokens", POINTER(c_int32)),
        ("stop_token_count", c_int),
        ("template_variables", c_char_p),
        ("drop_turns", c_bool),
        *_fields(c_int, "drafter ngram window gcap"),
        ("mask", _Mask),
        ("user", c_void_p),
    )


class _Piece(ctypes.Structure):
    _fields_ = (
        ("token", c_int32),
        ("logit", ctypes.c_float),
        ("text", c_void_p),
        ("length", ctypes.c_size_t),
        ("ending", c_int),
    )


class LibraryDecoder:
    """Generates as `Decoder` does, for a bundle that is wholly on the CPU."""

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        check_threads(threads)
        bundle.check(bundle.manifest.files, contents=False)
        self._bundle, self._record = bundle, Record()
        self._library = load_library(build_library(Compiler.of_host()))
        self._library.npuc_error.restype = c_char_p
        self._model, self._log = c_void_p(), list[bytes]()
        self._failure: Exception | None = None
        self._is_closed = False
        self._helper = ThreadPoolExecutor(1, "libnpuc")
        self._options = _Options(
            size=ctypes.sizeof(_Options),
            threads=threads or default_threads(),
            kernels=os.fsencode(os.environ.get(VARIANT_VARIABLE, "")) or None,
            receipts=os.fsencode(cache.folder("receipts")),
            progress=_Progress(self._guarded(lambda _, done, total: progress.advance(done, total))),
            log=_Log(list.append),  # it runs no Python code, in which Ctrl-C would be lost
            user=self._log,
            cpu_table=os.fsencode(table_for(bundle) or "") or None,
        )
        folder = os.fsencode(bundle.path)
        self._call("npuc_open", folder, byref(self._options), byref(self._model))
        self._close = weakref.finalize(self, self._library.npuc_close, c_void_p(self._model.value))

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
        check_prompt(prompt, self._bundle.manifest.context, self._bundle.manifest.vocabulary)
        stops = [token for token in stop_tokens if 0 <= token <= LARGEST_COUNT]
        settings = _Settings(
            size=ctypes.sizeof(_Settings),
            max_tokens=min(max_tokens, LARGEST_COUNT),
            **attrs.asdict(sample.settings)
            | {"top_k": min(sample.settings.top_k, LARGEST_COUNT), "seed": sample.seed},
            has_seed=True,
            stop_tokens=(c_int32 * len(stops))(*stops),
            stop_token_count=len(stops),
            drafter=DRAFTERS[type(drafter)],
            **(attrs.asdict(drafter.shape) if isinstance(drafter, Lookahead) else {}),
            mask=self._masking(sample.mask) if sample.mask else _Mask(),
        )
        self._record, piece = record, _Piece()
        tokens = (c_int32 * len(prompt))(*prompt)
        self._call("npuc_continue", self._model, tokens, len(prompt), byref(settings))
        with progress.stage("read the prompt"):
            self._call_aside("npuc_next", self._model, byref(piece))
        while True:
            record.stop = _ENDINGS[piece.ending]
            if piece.token >= 0:
                record.tokens.append(piece.token)
                yield piece.token
            if record.stop:
                return
            if record.is_cancelled:
                self._library.npuc_cancel(self._model)
            (self._call_aside if sample.mask else self._call)(
                "npuc_next", self._model, byref(piece)
            )

    def close(self) -> None:
        self._helper.shutdown()
        self._model.value, self._is_closed = None, True
        self._close()

    def _masking(self, mask: Mask) -> Any:
        size = (self._bundle.manifest.vocabulary + 7) // 8

        def fill(_: None, reply: Any, count: int, allowed: int) -> None:
            if (bits := mask(reply[:count])) is not None:
                ctypes.memmove(allowed, bits, min(size, len(bits)))

        return _Mask(self._guarded(fill))

    def _guarded(self, callback: Callable[..., None]) -> Callable[..., None]:
        """No exception can pass through C, so it cancels the reply and is raised afterwards."""
        owner = weakref.proxy(self)  # so that a model that is dropped is freed at once

        def guarded(*arguments: Any) -> None:
            try:
                callback(*arguments)
            except Exception as error:
                owner._failure = error
            if owner._failure or owner._record.is_cancelled:
                owner._library.npuc_cancel(owner._model)

        return guarded

    def _check_open(self) -> None:
        if self._is_closed:
            raise ValueError("the model is closed")

    def _call_aside(self, name: str, *arguments: Any) -> None:
        """For a call that runs Python callbacks. Ctrl-C comes only to the main thread."""
        self._check_open()
        call = self._helper.submit(contextvars.copy_context().run, self._call, name, *arguments)
        try:
            call.result()
        except KeyboardInterrupt:
            self._library.npuc_cancel(self._model)
            call.exception()
            raise

    def _call(self, name: str, *arguments: Any) -> None:
        self._check_open()
        result = getattr(self._library, name)(*arguments)
        for kind, *fields in (line.decode().split() for line in self._log):
            follow_log(self._record, kind, fields)
        self._log.clear()
        failure, self._failure = self._failure, None
        if failure or result:
            raise failure or self._error(result)

    def _error(self, result: int) -> NpucError:
        message = self._library.npuc_error().decode(errors="replace")
        if result == _LOGITS:
            return RefusalError(message, help="look with `npuc diff`")
        return damaged(self._bundle.path, message) if result == _DAMAGED else InputError(message)
