"""Whatever a callback raises crosses the library, and leaves the model fit for use."""

import ctypes
import functools
import gc
import operator
import os
import signal
import weakref
from concurrent.futures import CancelledError

import pytest

import npuc
from npuc.ir import progress
from npuc.plugin import import_model, run_pipeline
from npuc.runtime import binding
from npuc.runtime.decoding import Record, Request
from npuc.runtime.drafter import Draft, Drafter
from npuc.runtime.lending import serving
from npuc.runtime.library import Library
from npuc.targets.bundle.manifest import Bundle
from tests.commands import start_npuc

PROMPT = list(b"a rose is a rose, or so")


class Failing:
    """Passes calls on to a function, but for the one with this number."""

    def __init__(self, function, number, error):
        self.function, self.left, self.error = function, number, error

    def __call__(self, *arguments):
        self.left -= 1
        if self.left == 0:
            raise self.error
        return self.function(*arguments)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3), ZeroDivisionError("mine")])
def test_from_the_twin(small_bundle, error):
    with npuc.load(small_bundle) as model:
        expected, twin = model.generate(PROMPT, max_tokens=4).tokens, model._runtime.npu
        run = twin.run
        for number in (1, 2, 5):
            model.generate([1], max_tokens=1)
            twin.run = Failing(run, number, error)
            with pytest.raises(type(error)) as raised:
                model.generate(PROMPT, max_tokens=4)
            assert raised.value is error
            assert model.generate(PROMPT, max_tokens=4).tokens == expected


class Echo(Drafter):
    name = "echo"

    def draft(self, text, rows):
        return Draft([text[-1]] * 2, [-1, 0], [1.0, None]).first(rows)

    def observe(self, text, checked, logits):
        pass


@pytest.mark.parametrize("place", ["draft", "observe", "mask", "progress"])
def test_from_any_other_callback(assistant, place):
    def reply(library, failing=None):
        drafter, listener = Echo(), progress.Listener()
        callbacks = {"draft": drafter.draft, "observe": drafter.observe}
        callbacks |= {"mask": lambda reply: None, "progress": listener.advanced}
        if failing:
            callbacks[failing] = Failing(callbacks[failing], 2, CancelledError())
        drafter.draft, drafter.observe, mask, listener.advanced = callbacks.values()
        with progress.listening(listener):
            return [*library.generate(Request(PROMPT, 8, drafter=drafter, mask=mask), Record())]

    with Library(Bundle.open(assistant), threads=1) as library:
        expected = reply(library)
        with pytest.raises(CancelledError):
            reply(library, place)
        assert reply(library) == expected


@pytest.mark.skipif(os.name != "posix", reason="it calls the C library")
def test_ctrl_c_that_comes_while_c_runs_is_not_lost():
    failures, errand = [], binding.Errand()
    callback = binding.Serve(serving(lambda errand: None, failures))
    # No Python code runs between these two calls, so the signal is still pending at the second.
    calls = (
        functools.partial(getattr(ctypes.CDLL(None), "raise"), signal.SIGINT.value),
        functools.partial(callback, ctypes.pointer(errand)),
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        list(map(operator.call, calls))
    finally:
        signal.signal(signal.SIGINT, before)
    assert ([*map(type, failures)], errand.is_done) == ([KeyboardInterrupt], False)
    callback(ctypes.pointer(errand))
    assert errand.is_done


@pytest.mark.parametrize(
    ("draft", "fault"),
    [
        (lambda last: None, "must return a Draft"),
        (lambda last: Draft([]), "must return a Draft"),
        (lambda last: Draft([last] * 99, [-1, *range(98)], [1.0] * 99), "gave 99 rows"),
        (lambda last: Draft([last, 1], [-1, 1], [1.0, 0.5]), "a parent that comes before it"),
        (lambda last: Draft([last, 1]), "must give each row a chance"),
    ],
)
def test_a_malformed_draft_never_reaches_the_library(assistant, draft, fault):
    drafter = Echo()
    drafter.draft = lambda text, rows: draft(text[-1])
    with npuc.load(assistant, threads=1) as model, pytest.raises(npuc.InputError, match=fault):
        model.generate(PROMPT, speculate=drafter)


def test_the_model_is_freed_with_the_last_array_that_looks_into_it(small_bundle):
    kept = []
    gc.disable()
    try:
        with npuc.load(small_bundle) as model:
            twin, handle = model._runtime.npu, weakref.ref(model._runtime._lender.model)
            twin.run = lambda graph, inputs, run=twin.run: kept.append(inputs) or run(graph, inputs)
            model.generate(PROMPT, max_tokens=2)
        assert handle() is not None
        kept.clear()
        assert handle() is None
    finally:
        gc.enable()
    with pytest.raises(ValueError, match="closed"):
        model.generate(PROMPT)


def test_a_shared_model_reuses_only_whole_blocks_and_messages(assistant):
    secret, stop = [*range(10, 30), 2, *range(30, 45)], 2

    def reused(matching):
        with Library(Bundle.open(assistant), threads=1) as library:
            for prompt in (secret, [*secret[:matching], 99]):
                request = Request(prompt, 1, stop_tokens=[stop], reuse_block=8)
                list(library.generate(request, record := Record()))
        return len(prompt) - record.prefilled

    assert [*map(reused, (7, 8, 15, 20, 21, 28, 29))] == [0, 8, 8, 16, 21, 21, 29]


@pytest.mark.extended
def test_only_running_needs_a_c_compiler(small_model, small_bundle, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    running = start_npuc("run", small_bundle, "--prompt", "a")
    said = running.communicate()[1]
    assert (running.returncode, "'no-such-cc'" in said, "Traceback" in said) == (2, True, False)
    binding.native.cache_clear()
    assert npuc.explain(small_model, "SM8650", offline=True).ok
    run_pipeline(import_model(small_model), "fit-context,calibrate{tokens=16}")
    assert binding.native.cache_info().currsize == 0
