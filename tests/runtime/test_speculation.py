"""Drafts change how many steps a reply takes, and never the reply."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc
from npuc.dialects.step.lookahead import LookaheadShape
from npuc.runtime.decoding import LARGEST_COUNT, Record, Request
from npuc.runtime.drafter import Draft, Drafter
from npuc.runtime.library import Library
from npuc.runtime.sampling import Sampling
from tests.checkpoints import PlainModel, write_checkpoint
from tests.commands import npuc as command
from tests.commands import refusal

CONTEXT = 40
PLACES = {
    "twin": ("hybrid", "twin"),
    "cpu": ("cpu", "twin"),
    "npu-prefill": ("npu-prefill", "twin"),
    "emulator": ("hybrid", "emulator"),
}


class Seer(Drafter):
    """Knows the reply, and hides it in a random tree of wrong guesses."""

    name = "seer"

    def __init__(self, whole_text, seed):
        self.whole_text, self.random = whole_text, np.random.RandomState(seed)

    def draft(self, text, rows):
        draft, right, ahead = Draft([text[-1]]), 0, list(self.whole_text[len(text) :])
        while len(draft) < rows:
            if ahead and self.random.rand() < 0.6:
                right = draft.add(ahead.pop(0), right)
            else:
                draft.add(self.random.randint(256), self.random.randint(len(draft)))
        return draft


@pytest.fixture(scope="module")
def bundles(small_model, tmp_path_factory):
    shapes = {"context": CONTEXT, "chunk": 8, "verify_rows": 8, "extra_graphs": False}
    folder = tmp_path_factory.mktemp("bundles")
    for mode in ("hybrid", "cpu", "npu-prefill"):
        npuc.compile(small_model, folder / mode, mode=mode, soc="SM8650", gate=False, **shapes)
    return folder


@pytest.fixture(scope="module", params=PLACES)
def model(request, bundles):
    mode, on = PLACES[request.param]
    with npuc.load(bundles / mode, on=on, threads=1) as loaded:
        yield loaded


def generate(model, prompt, drafter=None, stop_tokens=(), max_tokens=CONTEXT, **sampling):
    """From an empty cache."""
    request = Request(
        prompt, max_tokens, Sampling(**sampling), stop_tokens, drafter, reuse_block=LARGEST_COUNT
    )
    tokens = list(model._runtime.generate(request, record := Record()))
    assert tokens == record.tokens
    return record


@pytest.mark.extended
@settings(max_examples=12)
@given(
    prompt=st.lists(st.integers(0, 255), min_size=1, max_size=CONTEXT - 20),
    padding=st.integers(0, 20),
    max_tokens=st.integers(1, 24),
    stop_at=st.none() | st.integers(0, 12),
    seed=st.integers(0, 99),
)
def test_greedy_replies_are_the_same(model, prompt, padding, max_tokens, stop_at, seed):
    prompt = [*prompt, *[prompt[0]] * padding]
    free = generate(model, prompt, max_tokens=max_tokens).tokens
    assert len(free) == min(max_tokens, CONTEXT + 1 - len(prompt))
    stop_tokens = [] if stop_at is None else [free[stop_at % len(free)]]
    expected = free[: free.index(stop_tokens[0]) + 1] if stop_tokens else free
    for drafter in (Seer([*prompt, *free], seed), "retrieval", LookaheadShape()):
        assert generate(model, prompt, drafter, stop_tokens, max_tokens).tokens == expected


def test_right_guesses_save_steps_and_leave_the_cache_right(model):
    prompt = list(b"a prompt")
    plain = generate(model, prompt)
    assert (plain.stop, len(plain.step_rows)) == ("context", CONTEXT - len(prompt))
    seen = generate(model, prompt, Seer([*prompt, *plain.tokens], 0))
    assert seen.tokens == plain.tokens
    assert len(seen.step_rows) < len(plain.step_rows) / 2


def test_sampling_keeps_the_models_distribution(bundles, small_model):
    """Pairs of a first and second token come as often as the float model says they should."""
    prompt, plain, draws = list(b"abab"), PlainModel(small_model), 600

    def likeliest_two(tokens):
        logits = plain.logits(tokens)[-1]
        best = np.argsort(-logits)[:2]
        return zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True)

    chances = {(): 1.0}
    for _ in range(3):
        chances = {
            (*start, token): chance * share
            for start, chance in chances.items()
            for token, share in likeliest_two([*prompt, *start])
        }
    favourite = [*prompt, *max(chances, key=chances.get)]
    with npuc.load(bundles / "cpu", threads=1) as model:
        options = {"max_tokens": 3, "temperature": 1, "top_k": 2}
        records = [
            generate(model, prompt, Seer(favourite, n), seed=n, **options) for n in range(draws)
        ]
        unaided = [generate(model, prompt, seed=n, **options).tokens for n in range(20)]
    assert [record.tokens for record in records[:20]] == unaided
    assert sum(len(record.step_rows) == 1 for record in records) > draws / 10
    counts = Counter(tuple(record.tokens) for record in records)
    chi_squared = sum(
        (counts[reply] - draws * p) ** 2 / (draws * p) for reply, p in chances.items()
    )
    assert chi_squared < 24.3  # 7 degrees of freedom, p = 0.001


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["hybrid", "cpu"])
def test_a_context_of_4096_works_to_its_end(tmp_path, mode):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = write_checkpoint(tmp_path / "model", **shape)
    options = {"mode": mode, "soc": "SM8650", "context": 4096, "verify_rows": 16, "gate": False}
    prompt = np.random.RandomState(0).randint(97, 103, size=4050).tolist()
    with npuc.load(model, threads=1, **options) as loaded:
        plain, drafted = (loaded.generate(prompt, speculate=name) for name in ("none", "retrieval"))
    assert (len(plain.tokens), plain.stop) == (47, "context")
    assert drafted.tokens == plain.tokens
    assert drafted.steps < plain.steps


class Boaster(Drafter):
    name = "boaster"

    def draft(self, text, rows):
        draft = Draft([text[-1]])
        while len(draft) < rows:
            draft.add(287, len(draft) - 1, chance=0.9 ** len(draft))
        return draft


def test_drafts_that_do_not_pay_give_way_to_the_one_token_step(bundles):
    with npuc.load(bundles / "cpu", threads=1) as model:
        rows = generate(model, [5], Boaster()).step_rows
    assert rows[0] == 8
    assert rows[24:30] == [1] * 6


def drafts_of(bundles, prompt, drafter, first_token):
    """The tokens of each step after the prompt, as the NPU gets them, and the reply."""
    with npuc.load(bundles / "hybrid") as model:
        twin, record, steps = model._runtime.npu, Record(), []

        class Spy:
            def run(self, graph, inputs):
                ids = [x.ravel().tolist() for x in inputs.values() if x.dtype == np.int32]
                steps.extend(ids[:1] if record.tokens else ())
                return twin.run(graph, inputs)

        def mask(reply):
            return None if reply else (1 << first_token).to_bytes(36, "little")

        request = Request(prompt, 4, drafter=drafter, mask=mask)
        return steps, [*Library(model.bundle, Spy()).generate(request, record)]


def test_lookahead_builds_the_papers_window(bundles, small_model):
    prompt = [7, 1, 2, 7, 3, 4, 7, 5, 6]
    (first, second, *_), reply = drafts_of(bundles, prompt, LookaheadShape(3, 2, 2), 7)
    assert first[4:] == [5, 6, 3, 4]
    # The newest level moves up, and the model's answers on it take its place.
    assert second[:2] == [reply[1], first[3]]
    for answer, path in zip(second[2:4], ([first[2]], [first[1], first[3]]), strict=True):
        logits = PlainModel(small_model).logits([*prompt, 7, *path])[-1]
        assert logits[answer] > logits.max() - 0.2


def test_retrieval_copies_the_text(bundles):
    (first, *_), _ = drafts_of(bundles, [1, 2, 3, 4, 5, 6, 9, 1, 2], "retrieval", 3)
    assert first[:4] == [3, 4, 5, 6]


def test_a_drafter_sees_the_logits_of_each_row_that_was_checked(bundles, small_model):
    seen = []

    class Watcher(Drafter):
        name = "watcher"

        def draft(self, text, rows):
            return Draft([text[-1], 8, 9], [-1, 0, 0], [1.0, None, None]).first(rows)

        def observe(self, text, checked, logits):
            seen.append((text, checked, logits))

    with npuc.load(bundles / "cpu", threads=1) as model:
        token = model.generate([5, 6], max_tokens=3, speculate=Watcher()).tokens[0]
    text, checked, logits = seen[0]
    assert (text, checked) == ([5, 6, token], Watcher().draft(text, 3))
    expected = [PlainModel(small_model).logits(text + more)[-1] for more in ([], [8], [9])]
    np.testing.assert_allclose(logits, expected, atol=0.3)


def test_settings_that_the_graph_cannot_hold_are_refused_with_the_numbers(bundles, small_bundle):
    run = ("run", bundles / "hybrid", "--prompt", "a", "--speculate")
    message = refusal(*run, "lookahead", "--ngram", "4", "--window", "3")
    assert "(window 3 + gcap 2) × (ngram 4 − 1) = 15 rows" in message
    assert "verify step has 8" in message
    assert "did you mean 'retrieval'" in refusal(*run, "retreival")
    assert "--verify-rows" in refusal(
        "run", small_bundle, "--prompt", "a", "--speculate", "retrieval"
    )


@pytest.mark.extended
def test_lookahead_mode_rounds_its_rows_up_and_is_the_default(small_model, tmp_path):
    flags = ("--soc", "SM8650", "--context", "64", "--chunk", "16", "--no-extra-graphs")
    shape = ("--mode", "lookahead", "--ngram", "3", "--window", "3", "--gcap", "2")
    run = ("--prompt", "aaaaaaaa", "--raw", "--max-tokens", "30", "--format", "json")
    ahead = command("run", small_model, *flags, *shape, *run).json
    steps = npuc.load(ahead["bundle"]).bundle.manifest.steps
    assert [step.rows for step in steps if step.kind == "verify"] == [16]
    plain = command("run", ahead["bundle"], *run, "--speculate", "none").json
    assert ahead["tokens"] == plain["tokens"]
    assert ahead["steps"] < plain["steps"] == 29


@pytest.mark.parametrize(("guess", "outcome"), [("text[-1]", None), ("9999", "outside the vocab")])
def test_a_plugin_adds_a_drafter(bundles, tmp_path, guess, outcome):
    (tmp_path / "echo.py").write_text(
        "from npuc.plugin import Draft, Drafter\n"
        "class Echo(Drafter):\n"
        "    name = 'echo'\n"
        "    def draft(self, text, rows):\n"
        "        draft = Draft([text[-1]])\n"
        f"        rows > 1 and draft.add({guess})\n"
        "        return draft\n"
    )
    run = ("run", bundles / "hybrid", "--prompt", "ab", "--raw", "--format", "json")
    result = command(*run, "--load", tmp_path / "echo.py", "--speculate", "echo")
    if outcome:
        assert (result.status, outcome in result.err) == (2, True)
    else:
        assert result.json["tokens"] == command(*run).json["tokens"]
