"""Models whose caches forget: rings for sliding windows, and recurrent state."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc
from npuc.dialects import llm
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.decoder import DecoderConfig
from npuc.importers.model import import_model
from npuc.ir.diagnostics import NpucError
from npuc.ir.interpreter import run_function
from npuc.ir.rewriting import functions
from npuc.ir.text import save_module
from npuc.runtime.executors import open_npu
from npuc.runtime.stepper import Stepper
from npuc.tools.running.model import Model
from tests.checkpoints import write_checkpoint
from tests.importers.families import write_case

WINDOW = 11
SMALL = {"context": 64, "chunk": 24, "verify_rows": 4}
ON_NPU = SMALL | {"soc": "SM8650", "extra_graphs": False, "calibration_tokens": 512}
MODES = {
    "cpu": SMALL | {"mode": "cpu", "quant": "f32", "verify_rows": 8},
    "hybrid": ON_NPU | {"emulator_check": "none", "max_shard_size": "100kB"},
    "npu-prefill": ON_NPU | {"emulator_check": "none", "mode": "npu-prefill"},
}
KINDS = ["windows", "lfm2", "qwen3_5"]
TOKENS = np.random.RandomState(0).choice([*b"abcdefghijklmnopqrstuvwxyz ,."], 60).tolist()


@attrs.frozen(kw_only=True)
class Windowed(DecoderConfig):
    """A sliding layer, a full one with heads of twice the size, and one that shares the first's."""

    shared: list = attrs.field(factory=list, eq=False)

    def attention(self, net, path, layer, x, rope):
        size, window = (2 * self.head_size, None) if layer == 1 else (self.head_size, WINDOW)

        def heads(letter, count):
            module = f"{path}.{letter}_proj"
            y = self.linear(net, module, x, count * self.head_size)
            y = net.heads(module, y, count * self.head_size // size)
            return y if letter == "v" or layer == 1 else net.op(module, llm.RopeOp, y, *rope)

        query = heads("q", self.heads)
        entries = self.shared if layer == 2 else [heads(each, self.kv_heads) for each in "kv"]
        if layer == 0:
            self.shared[:] = entries
        mixed = net.attention(path, layer, query, *entries, window=window)
        return self.linear(net, f"{path}.o_proj", mixed, self.width)


def write_windowed(folder):
    checkpoint = open_checkpoint(write_checkpoint(folder, num_hidden_layers=3))
    config = Windowed(**attrs.asdict(checkpoint.config, recurse=False))
    save_module(attrs.evolve(checkpoint, config=config).to_module("windows"), folder / "m.mlir")
    return folder / "m.mlir"


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, private_cache):
    @functools.cache
    def model(kind):
        folder = tmp_path_factory.mktemp(kind)
        return write_windowed(folder) if kind == "windows" else write_case(folder, kind)

    @functools.cache
    def of(kind, mode):
        return npuc.compile(model(kind), tmp_path_factory.mktemp(mode) / "b", **MODES[mode])

    of.model = model
    return of


def float_logits(model, tokens):
    arguments = [np.array(tokens, np.int32), np.arange(len(tokens), dtype=np.int32)]
    return run_function(next(functions(import_model(model))), arguments)[0]


def error_of(logits, exact):
    return np.sqrt(np.mean((logits - exact) ** 2)) / exact.std()


@pytest.mark.extended
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("mode", "most"), [("cpu", 1e-3), ("hybrid", 0.06), ("npu-prefill", 0.06)])
def test_steps_of_any_length_give_the_whole_texts_logits(bundles, kind, mode, most):
    bundle, exact = bundles(kind, mode), float_logits(bundles.model(kind), TOKENS)
    with ExitStack() as stack:
        stepper = Stepper(bundle, open_npu(bundle, "twin", stack), 1)
        for end in (5, 6, 27, 28, 29, 34, 59, 60):
            start = stepper.cached
            assert error_of(stepper.prefill(TOKENS[start:end], 0), exact[start:end]) < most


def test_a_window_sizes_its_cache_and_shared_entries_are_kept_once(bundles):
    manifest = bundles("windows", "hybrid").manifest
    assert {cache.name: cache.type.shape for cache in manifest.caches} == {
        "key.0": (2, 16, WINDOW),
        "value.0": (2, WINDOW, 16),
        "key.1": (1, 32, 64),
        "value.1": (1, 64, 32),
    }
    assert len(manifest.binaries) > 1


def test_a_window_that_holds_the_context_needs_no_ring(bundles, tmp_path):
    options = {"mode": "cpu", "context": WINDOW, "chunk": 4, "verify_rows": 0, "gate": False}
    caches = npuc.compile(bundles.model("windows"), tmp_path, **options).manifest.caches
    assert not any(cache.forgets for cache in caches)


@pytest.fixture(scope="module", params=KINDS)
def on_cpu(bundles, request):
    """A model that keeps its cache, and one to start afresh."""
    bundle = bundles(request.param, "cpu")
    with ExitStack() as stack:
        yield [stack.enter_context(Model(bundle, threads=1)) for _ in range(2)]


@given(
    shared=st.integers(0, 44),
    ending=st.lists(st.sampled_from([*b"ab"]), min_size=1, max_size=20),
    max_tokens=st.integers(1, 30),
    speculate=st.sampled_from(["none", "retrieval"]),
)
def test_reuse_and_drafts_change_no_token(on_cpu, shared, ending, max_tokens, speculate):
    model, afresh = on_cpu
    prompt = TOKENS[:shared] + ending
    afresh.generate([287], max_tokens=1)
    expected = afresh.generate(prompt, max_tokens=max_tokens, speculate="none").tokens
    assert model.generate(prompt, max_tokens=max_tokens, speculate=speculate).tokens == expected


def test_a_prompt_that_goes_on_or_changes_its_end_is_not_read_again(on_cpu):
    model, prompt = on_cpu[0], TOKENS[::-1][:50]
    reply = model.generate(prompt, max_tokens=4, speculate="none").tokens
    assert model.generate([*prompt, *reply, 5], max_tokens=1).record.prefilled == 2
    assert model.generate([*prompt[:45], 5], max_tokens=1).record.prefilled <= 24


def test_a_saved_cache_goes_on_as_the_model_that_saved_it(on_cpu, tmp_path):
    saving, restoring = on_cpu
    prompt, path = TOKENS[3:43], os.fsencode(tmp_path / "saved")
    text = prompt + saving.generate(prompt, max_tokens=3, speculate="none").tokens
    saving._runtime.call("npuc_save", path)
    restoring._runtime.call("npuc_restore", path)
    for following in (text, [*prompt[:38], 5]):
        expected, got = (m.generate(following, max_tokens=8) for m in (saving, restoring))
        assert (got.tokens, got.record.prefilled) == (expected.tokens, expected.record.prefilled)
        assert got.record.prefilled < 30


@pytest.mark.extended
@pytest.mark.parametrize("kind", KINDS)
def test_the_native_runner_gives_the_emulators_tokens(bundles, kind):
    prompt = list(b"a rose is a rose is a")
    with (
        Model(bundles(kind, "hybrid"), "emulator") as here,
        Model(bundles(kind, "hybrid"), "emulator", native=True) as native,
    ):
        expected, got = (m.generate(prompt, max_tokens=8).tokens for m in (here, native))
    assert got == expected


def test_a_tree_of_guesses_sees_only_its_window(bundles):
    with Model(bundles("windows", "cpu"), threads=1) as model:
        plain, drafted = (
            model.generate(TOKENS[:9], max_tokens=40, speculate=drafter).tokens
            for drafter in ("none", "lookahead")
        )
    assert drafted == plain


def test_genie_refuses_windows_by_name(bundles, tmp_path):
    options = ON_NPU | {"runtime": "genie", "verify_rows": 0}
    with pytest.raises(NpucError, match="sliding windows"):
        npuc.compile(bundles.model("windows"), tmp_path / "b", **options)


MOVES = st.lists(st.tuples(st.integers(0, 2), st.integers(-9, 26).filter(bool)), max_size=12)


def moved(stepper, who, count):
    """Each conversation has a text of its own, which differs again after each rewind."""
    if count < 0 or stepper.cached + count > len(TOKENS):
        stepper.rewind(stepper.cached - abs(count))
        return stepper.cached
    return stepper.prefill([token + who + count for token in TOKENS[:count]], 0).tobytes()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("windows", "hybrid"),
        pytest.param("lfm2", "npu-prefill", marks=pytest.mark.extended),
        pytest.param("qwen3_5", "cpu", marks=pytest.mark.extended),
    ],
)
def test_conversations_that_take_turns_get_what_each_would_alone(bundles, kind, mode):
    bundle = bundles(kind, mode)
    with ExitStack() as stack:
        npu = open_npu(bundle, "twin", stack)
        shared = Stepper(bundle, npu, 1)

        @settings(max_examples=12)
        @given(MOVES)
        def check(moves):
            together = [shared.conversation() for _ in range(3)]
            alone = [Stepper(bundle, npu, 1) for _ in range(3)]
            for who, count in [(0, 14), (1, 25), (0, -2), (0, 5), (1, 1), *moves, (0, 1), (1, 1)]:
                assert moved(together[who], who, count) == moved(alone[who], who, count)

        check()
        shared.step([1], [0], [-1], [0])
        shared.conversation().step([2], [0], [-1], [0])
        with pytest.raises(NpucError, match="no rows to keep"):
            shared.commit([0])


def test_replies_on_several_threads_keep_their_tokens_and_their_caches(bundles):
    prompts = [TOKENS[:40], TOKENS[9:20], TOKENS[30:]]
    chosen = {"max_tokens": 12, "temperature": 0.9, "seed": 1, "speculate": "retrieval"}
    with Model(bundles("windows", "hybrid"), threads=1) as model:
        expected = [model.generate(prompt, **chosen).tokens for prompt in prompts]
        conversations = [model.conversation() for _ in prompts]

    def reply(conversation, prompt):
        with conversation:
            first = conversation.generate(prompt, **chosen).tokens
            second = conversation.generate([*prompt, *first, 7], max_tokens=1)
            return first, second.record.prefilled

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(reply, conversations, prompts)] == [(each, 2) for each in expected]
