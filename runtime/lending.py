"""What Python lends libnpuc: an executor of NPU graphs, a mask, a plugin's drafter and a log."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from npuc.dialects.step import host
from npuc.dialects.step.program import Buffer
from npuc.ir import progress, remarks
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError
from npuc.runtime.binding import Errand, native
from npuc.runtime.decoding import Record, Request, follow_log
from npuc.runtime.drafter import Draft, Drafter
from npuc.runtime.executors import Executor
from npuc.targets.bundle.manifest import Manifest

_LASTING = ("cache_read", "held")


def serving(run: Callable[[Errand], None], failures: list[BaseException]) -> Callable[[Any], None]:
    """A callback that lets no exception reach C, where it would be lost.

    Ctrl-C that comes while C runs is raised on entering the next Python function, before any `try`
    in it. So the callback is a generator's `send`, which resumes within one.
    """

    def errands() -> Generator[None, Any, None]:
        while True:
            try:
                while True:
                    errand = (yield).contents
                    run(errand)
                    errand.is_done = True
            except GeneratorExit:
                return
            except BaseException as error:
                failures.append(error)

    generator = errands()
    next(generator)
    return generator.send


class Lender:
    """Runs one model's errands. The model is closed when the last reference to `model` goes."""

    def __init__(self, *bundles: tuple[Manifest, Executor | None]) -> None:
        """The model's own, and then its draft model's."""
        self.model = Handle()
        self.request, self.record = Request(()), Record()
        """Those of the reply under way."""
        self.facts: dict[str, str] = {}
        self._manifest, self._bundles = bundles[0][0], bundles
        self._calls: dict[tuple[int, int, int], _Call] = {}

    def run(self, errand: Errand) -> None:
        self._WORK[errand.kind](self, errand)
        if self.record.is_cancelled:
            native().npuc_cancel(self.model)

    def logits(self, rows: int) -> Array:
        """Those of the last step, which wanted so many rows."""
        logits = np.empty((rows, self._manifest.vocabulary), np.float32)
        native().npuc_host_logits(self.model, logits.ctypes)
        return logits

    def _log(self, errand: Errand) -> None:
        kind, *fields = errand.line.decode("utf-8", "replace").split(" ")
        if kind == "warning":
            remarks.warn(" ".join(fields))
        elif kind == "fact":
            self.facts[fields[0]] = " ".join(fields[1:])
        follow_log(self.record, kind, fields)

    def _advance(self, errand: Errand) -> None:
        progress.advance(errand.done, errand.total)

    def _run_graph(self, errand: Errand) -> None:
        manifest, npu = self._bundles[errand.of_draft]
        assert npu
        if (place := (errand.of_draft, errand.step, errand.instruction)) not in self._calls:
            self._calls[place] = _Call(self.model, manifest, *place)
        self._calls[place].run(npu, errand.rows)

    def _fill_mask(self, errand: Errand) -> None:
        assert self.request.mask
        if (bits := self.request.mask(_text(errand))) is not None:
            size = (self._manifest.vocabulary + 7) // 8
            ctypes.memmove(errand.allowed, bits, min(size, len(bits)))

    def _fill_draft(self, errand: Errand) -> None:
        drafter, text, filled = self.request.drafter, _text(errand), errand.draft.contents
        assert isinstance(drafter, Drafter)
        draft = drafter.draft(text, errand.rows)
        if fault := _fault_of(draft, filled.tokens[0], errand.rows, self._manifest.vocabulary):
            raise InputError(f"the drafter '{drafter.name}' {fault}")
        filled.count, errand.gives_chances = len(draft), None not in draft.chances
        for row in range(1, len(draft)):
            filled.tokens[row], filled.parents[row] = draft.tokens[row], draft.parents[row]
            filled.chances[row] = draft.chances[row] or 0

    def _observe(self, errand: Errand) -> None:
        drafter, checked = self.request.drafter, errand.draft.contents
        assert isinstance(drafter, Drafter)
        if getattr(drafter.observe, "__func__", None) is Drafter.observe:
            return  # and no logits are converted for it
        rows = checked.count
        chances = checked.chances[:rows] if errand.gives_chances else [1.0, *[None] * (rows - 1)]
        draft = Draft(checked.tokens[:rows], checked.parents[:rows], chances)
        drafter.observe(_text(errand), draft, self.logits(rows))

    _WORK = (_log, _advance, _run_graph, _fill_mask, _fill_draft, _observe)
    """In the order of the library's `ErrandKind`."""


class Handle(ctypes.c_void_p):
    """An `npuc_model *`. Arrays that look into the model's memory keep it open."""

    def __init__(self) -> None:
        super().__init__()
        self._close = native().npuc_close

    def __del__(self) -> None:
        if self.value:
            self._close(self)


def _text(errand: Errand) -> list[int]:
    tokens: list[int] = errand.text.tokens[: errand.text.count]
    return tokens


def _fault_of(draft: Draft, last_token: int, rows: int, vocabulary: int) -> str | None:
    if not isinstance(draft, Draft) or [*draft.tokens[:1]] != [last_token]:
        return "must return a Draft that starts from the text's last token"
    if len(draft) > rows:
        return f"gave {len(draft)} rows where there is room for {rows}"
    if not all(0 <= token < vocabulary for token in draft.tokens):
        return f"guessed a token outside the vocabulary of {vocabulary}"
    if not len(draft) == len(draft.parents) == len(draft.chances) or not all(
        0 <= parent <= row for row, parent in enumerate(draft.parents[1:])
    ):
        return "must give each row a chance, and a parent that comes before it"
    return None


class _Call:
    """One instruction that calls an NPU graph, with views of its buffers."""

    def __init__(
        self, model: Handle, manifest: Manifest, of_draft: int, step: int, number: int
    ) -> None:
        program = manifest.steps[step]
        call = program.instructions[number]
        self._name, self._batch = call.options["graph"], call.options.get("batch")
        self._graph = manifest.graphs[self._name]
        lasting = {each.outputs[0] for each in program.instructions if each.op in _LASTING}
        self._lasts = [slot in lasting for slot in call.inputs]
        self._inputs, self._outputs = (
            [
                _view(model, (of_draft, step, slot), program.buffers[slot], program.rows)
                for slot in slots
            ]
            for slots in (call.inputs, call.outputs)
        )

    def run(self, executor: Executor, wanted: int) -> None:
        """An executor may keep any input but a cache or a held tensor: those are not copied."""

        def run_each(calls: Sequence[Sequence[Array]]) -> Iterator[list[Array]]:
            named = [*map(self._named, calls)]
            if len(calls) > 1 and hasattr(executor, "run_many"):
                results = executor.run_many(self._name, named)
            else:
                results = (executor.run(self._name, inputs) for inputs in named)
            return ([outputs[name] for name in self._graph.outputs] for outputs in results)

        if self._batch:
            results = host.call_by_rows(run_each, [x[:wanted] for x in self._inputs], self._batch)
        else:
            pairs = zip(self._inputs, self._lasts, strict=True)
            results = next(run_each([[x if lasts else x.copy() for x, lasts in pairs]]))
        for output, result in zip(self._outputs, results, strict=True):
            filled = output[:wanted] if self._batch else output
            np.copyto(filled, result.reshape(filled.shape), "no")

    def _named(self, inputs: Sequence[Array]) -> dict[str, Array]:
        ports = zip(self._graph.inputs, self._graph.input_shapes, inputs, strict=True)
        return {name: array.reshape(shape) for name, shape, array in ports}


def _view(model: Handle, place: tuple[int, int, int], buffer: Buffer, rows: int) -> Array:
    shape = [rows if size < 0 else size for size in buffer.shape]
    kind = ctypes.c_uint8 * (math.prod(shape) * np.dtype(buffer.dtype).itemsize)
    memory: Any = kind.from_address(native().npuc_host_buffer(model, *place))
    memory.owner = model
    return np.frombuffer(memory, buffer.dtype).reshape(shape)
