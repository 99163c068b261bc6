import numpy as np
import pytest

from npuc.ir.diagnostics import InputError
from npuc.runtime.sampling import Sampler, Sampling, distribution

LOGITS = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, {0: 0.1, 1: 0.4, 2: 0.05, 3: 0.3, 4: 0.15}),
        ({"temperature": 0.5, "top_k": 2}, {1: 0.16, 3: 0.09}),
        ({"top_p": 0.75}, {1: 0.4, 3: 0.3, 4: 0.15}),
        ({"top_p": 0.01}, {1: 1}),
        ({"top_k": 3, "top_p": 0.8}, {1: 0.4, 3: 0.3}),
        ({"top_k": 99, "temperature": 1e-30}, {0: 0, 1: 1, 2: 0, 3: 0, 4: 0}),
    ],
)
def test_distribution(settings, weights):
    tokens, shares = distribution(LOGITS, Sampling(**{"temperature": 1.0} | settings))
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert dict(zip(tokens.tolist(), shares, strict=True)) == pytest.approx(expected, abs=1e-6)


def test_draws_follow_the_distribution_and_the_seed():
    first, second = (Sampler(Sampling(temperature=1, seed=7)) for _ in range(2))
    draws = [first(LOGITS) for _ in range(4000)]
    assert np.bincount(draws) / 4000 == pytest.approx(np.exp(LOGITS), abs=0.025)
    assert [second(LOGITS) for _ in range(50)] == draws[:50]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": -1}, {"seed": -1}],
)
def test_settings_that_mean_nothing_are_refused(settings):
    with pytest.raises(InputError, match="must be"):
        Sampling(**settings)
