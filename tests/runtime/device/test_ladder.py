"""Rungs change what a token costs, and never the token."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.passes.htp.ladder import ladders
from npuc.runtime.planning import cheapest
from npuc.tools.running.model import Model
from tests.commands import SMALL, refusal

PROMPT = list(b"a rose is a")


@pytest.mark.extended
def test_each_token_takes_the_lowest_rung_that_holds_it(bundles):
    steps = bundles("ladder").manifest.steps
    for rows in (1, 8):
        contexts = [cheapest(steps, cached, rows).context for cached in range(65 - rows)]
        assert contexts == [24] * (25 - rows) + [40] * 16 + [64] * 24


@pytest.mark.parametrize("speculate", ["none", "retrieval"])
def test_a_reply_that_climbs_every_rung_is_the_one_without_them(bundles, speculate):
    settings = {"max_tokens": 50, "temperature": 1, "seed": 5, "speculate": speculate}
    with Model(bundles("hybrid"), "twin") as plain, Model(bundles("ladder"), "twin") as ladder:
        for prompt in (PROMPT, PROMPT * 4, PROMPT[:5]):  # up, far up, and down again
            expected, got = (each.generate(prompt, **settings) for each in (plain, ladder))
            assert got.tokens == expected.tokens
    assert len(expected.tokens) > 40


@pytest.mark.extended
def test_so_it_is_in_the_native_runner(bundles):
    settings = {"max_tokens": 50, "temperature": 1, "seed": 5, "speculate": "retrieval"}
    with (
        Model(bundles("hybrid"), "emulator", native=True) as plain,
        Model(bundles("ladder"), "emulator", native=True) as ladder,
    ):
        for prompt in (PROMPT * 3, PROMPT[:5]):
            expected, got = (each.generate(prompt, **settings) for each in (plain, ladder))
            assert got.tokens == expected.tokens
    assert len(expected.tokens) > 40


@given(st.integers(2, 131072), st.integers(1, 10**10), st.integers(0, 10**6))
def test_any_ladder_ascends_below_the_context(context, weights, a_token):
    for rungs in ladders(context, weights, lambda tokens: tokens * a_token):
        assert min(np.diff([0, *rungs, context])) > 0


def test_rungs_are_built_only_where_the_cache_costs_time():
    assert ladders(4096, 596 * 10**6, lambda tokens: tokens * 57344)[0] == (512, 2048)
    assert ladders(4096, 596 * 10**6, lambda tokens: min(tokens, 256) * 57344) == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rung", 65], "at most --context 64"),
        (["--rung", 16], "more than a step's 16 rows"),
        (["--rung", 32, "--mode", "cpu"], "no use with --mode cpu"),
    ],
)
def test_a_rung_that_cannot_serve_is_refused(small_model, flags, cause):
    assert cause in refusal("compile", small_model, *SMALL, *flags, "--print-pipeline")
