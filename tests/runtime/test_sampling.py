import ctypes
import itertools
import re

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npuc
from npuc.ir.diagnostics import InputError
from npuc.runtime.binding import native
from npuc.runtime.device.build import SOURCES
from npuc.runtime.sampling import Sampling
from npuc.runtime.stepper import Stepper
from tests.runtime.plain_sampler import PlainSampler, distribution, penalized

LOGITS = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, {0: 0.1, 1: 0.4, 2: 0.05, 3: 0.3, 4: 0.15}),
        ({"temperature": 0.5, "top_k": 2}, {1: 0.16, 3: 0.09}),
        ({"top_p": 0.75}, {1: 0.4, 3: 0.3, 4: 0.15}),
        ({"min_p": 0.5}, {1: 0.4, 3: 0.3}),
        ({"top_p": 0.01}, {1: 1}),
        ({"top_k": 3, "top_p": 0.8}, {1: 0.4, 3: 0.3}),
        ({"top_k": 99, "temperature": 1e-30}, {0: 0, 1: 1, 2: 0, 3: 0, 4: 0}),
    ],
)
def test_distribution(settings, weights):
    tokens, shares = distribution(LOGITS, Sampling(**{"temperature": 1.0} | settings))
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert dict(zip(tokens.tolist(), shares, strict=True)) == pytest.approx(expected, abs=1e-6)


def test_penalties_follow_their_definitions():
    settings = Sampling(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    logits = np.array([4, -4, 4, 4], np.float32)
    assert penalized(logits, settings, [0, 1, 1], [2, 2]).tolist() == [2, -8, 1, 4]


@pytest.fixture(scope="module")
def opened(assistant):
    with npuc.load(assistant, threads=1) as model, Stepper(model.bundle, threads=1) as stepper:
        yield model, stepper


@given(
    temperature=st.sampled_from([0, 0.8]),
    top_k=st.sampled_from([0, 20]),
    top_p=st.sampled_from([1, 0.7]),
    min_p=st.sampled_from([0, 0.2]),
    repetition_penalty=st.sampled_from([1, 0.5, 1.3]),
    presence_penalty=st.sampled_from([0, -1, 0.7]),
    frequency_penalty=st.sampled_from([0, -0.3, 0.1]),
    seed=st.integers(0, 2**65),
)
def test_a_reply_is_drawn_by_those_definitions(opened, **settings):
    (model, stepper), prompt, sampling = opened, list(b"a rose is a rose"), Sampling(**settings)
    reply, draw = model.generate(prompt, max_tokens=20, **settings).tokens, PlainSampler(sampling)
    stepper.rewind(0)
    rows = enumerate(stepper.prefill([*prompt, *reply[:-1]], len(prompt) - 1))
    assert reply == [draw(penalized(row, sampling, prompt, reply[:at])) for at, row in rows]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": -1}, {"seed": -1}],
)
def test_settings_that_mean_nothing_are_refused(settings):
    with pytest.raises(InputError, match="must be"):
        Sampling(**settings)


def test_the_library_and_kotlin_have_each_setting():
    """Whatever lies between them and `Sampling` passes settings on by name."""
    name_at = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(("npuc_setting_name", native()))
    in_c = {name.decode() for name in itertools.takewhile(bool, map(name_at, itertools.count()))}
    kotlin = next(SOURCES.parent.rglob("Types.kt")).read_text()
    in_kotlin = {*re.findall(r'"(\w+)" to ', kotlin)}
    assert {*attrs.fields_dict(Sampling)} - (in_c & in_kotlin) == {"seed"}
