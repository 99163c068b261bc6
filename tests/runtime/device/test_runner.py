"""The runner against the library in this process, on Qualcomm's emulator and on the CPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.ir.diagnostics import InputError
from npuc.runtime.decoding import Record, Request
from npuc.runtime.device.build import build_runner
from npuc.runtime.device.runner import RunnerDecoder
from npuc.runtime.device.sites import Here
from npuc.runtime.drafter import Draft, Drafter
from npuc.targets.cpu.build import Compiler
from npuc.tools.running.model import Model

PROMPT = list(b"a rose is a rose is a")


def outcome(reply):
    return reply.tokens, reply.stop, reply.record.prefilled


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "speculate"),
    [
        ("hybrid", ("none", "retrieval")),
        ("sharded", ("none",)),
        ("lookahead", ("lookahead",)),
        ("npu-prefill", ("none",)),
        ("pinned", ("none",)),
        ("cpu", ("none", "retrieval", "lookahead")),
    ],
)
def test_it_gives_the_emulators_tokens_in_every_mode(bundles, kind, speculate):
    bundle = bundles(kind)
    with (
        Model(bundle, "emulator") as here,
        Model(bundle, "emulator", native=True) as native,
    ):
        for drafter in speculate:
            expected, got = (
                model.generate(PROMPT, max_tokens=10, speculate=drafter) for model in (here, native)
            )
            assert outcome(got) == outcome(expected)
            assert len(set(got.tokens)) > 2
    assert (len(bundle.manifest.binaries) > 1) == (kind == "sharded")


@pytest.fixture(scope="module")
def on_cpu(bundles):
    with (
        Model(bundles("cpu"), threads=1) as here,
        Model(bundles("cpu"), "npu", 2) as native,
    ):
        yield here, native


@given(
    prompt=st.lists(st.sampled_from([*b"abc "]), min_size=1, max_size=64),
    max_tokens=st.integers(0, 70),
    temperature=st.sampled_from([0, 1e-30, 0.3, 1, 4, 1e30]),
    top_k=st.sampled_from([0, 0, 1, 5, 200, 10**12]),
    top_p=st.sampled_from([1, 1, 0.9, 0.01]),
    seed=st.integers(0, 2**70),
    speculate=st.sampled_from(["none", "retrieval", "lookahead"]),
)
def test_any_request_gives_the_same_tokens_from_a_cache_that_is_reused(on_cpu, prompt, **settings):
    expected, got = (model.generate(prompt, **settings) for model in on_cpu)
    assert outcome(got) == outcome(expected)


@pytest.mark.parametrize("drafter", ["retrieval", "lookahead"])
def test_drafts_save_steps(on_cpu, drafter):
    plain, drafted = (
        on_cpu[1].generate(PROMPT, max_tokens=40, speculate=name) for name in ("none", drafter)
    )
    assert drafted.tokens == plain.tokens
    assert drafted.steps < plain.steps - 3


def test_a_stop_token_ends_the_reply_even_within_a_draft(bundles, on_cpu):
    tokens = on_cpu[0].generate(PROMPT, max_tokens=12).tokens
    site = Here((str(build_runner(Compiler.of_host())),), bundles("cpu").path, {})
    decoder, record = RunnerDecoder(bundles("cpu").manifest, site), Record()
    got = decoder.generate(
        Request(PROMPT, 40, stop_tokens=[tokens[-1]], drafter="retrieval"), record
    )
    assert [*got] == tokens[: tokens.index(tokens[-1]) + 1]
    assert record.stop == "stop_token"
    decoder.close()


def test_a_reply_that_is_abandoned_leaves_the_next_one_right(bundles, on_cpu):
    with Model(bundles("cpu"), "npu") as native:
        next(native.stream(list(b"left unread"), max_tokens=30).stream_tokens())
        assert native.generate(PROMPT).tokens == on_cpu[0].generate(PROMPT).tokens


def test_a_drafter_in_python_is_refused(on_cpu):
    class Idle(Drafter):
        name = "idle"

        def draft(self, text, rows):
            return Draft([text[-1]])

    with pytest.raises(InputError, match="'idle' is written in Python"):
        on_cpu[1].generate(PROMPT, speculate=Idle())
