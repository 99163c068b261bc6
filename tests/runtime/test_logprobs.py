"""Log probabilities and biases, against the logits that the same steps give."""

import numpy as np
import pytest

import npuc
from npuc.ir.diagnostics import InputError
from npuc.runtime.scoring import log_softmax
from npuc.runtime.stepper import Stepper

PROMPT = list(b"a rose is a rose, by any other name, or so")


@pytest.fixture(scope="module", params=["assistant", "small_bundle"])
def opened(request):
    with npuc.load(request.getfixturevalue(request.param), threads=1) as model:
        yield model, Stepper(model.bundle, model._runtime.npu, threads=1)


def logits_of(stepper, tokens):
    stepper.rewind(0)
    return stepper.prefill(tokens[:-1], 0)


def test_each_token_is_scored_as_the_model_gave_it(opened):
    model, stepper = opened
    edits = {"temperature": 2, "seed": 1, "repetition_penalty": 3, "logit_bias": {7: 4}}
    model.generate(PROMPT, max_tokens=1)  # and the cache, which has no logits, must not be used
    reply = model.generate(PROMPT, max_tokens=6, logprobs=3, prompt_logprobs=True, **edits)
    assert reply.tokens == model.generate(PROMPT, max_tokens=6, **edits).tokens
    text, scored = PROMPT + reply.tokens, reply.prompt_logprobs + reply.logprobs
    assert [each.token for each in scored] == text[1:]
    for each, row in zip(scored, log_softmax(logits_of(stepper, text)), strict=True):
        assert each.logprob == pytest.approx(row[each.token], abs=1e-4)
        assert [*each.likeliest.values()] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-4)
        assert [*each.likeliest.values()] == pytest.approx(row[[*each.likeliest]], abs=1e-4)


def test_a_prompt_can_be_scored_with_no_reply(opened):
    reply = opened[0].generate(PROMPT, max_tokens=0, prompt_logprobs=True)
    assert (reply.tokens, reply.stop) == ([], "max_tokens")
    assert [each.token for each in reply.prompt_logprobs] == PROMPT[1:]


def test_a_bias_comes_before_the_penalty_and_is_no_sighting(opened):
    model, stepper = opened
    biases = {token: float(token % 7 - 3) for token in range(0, 250, 2)}
    reply = model.generate(PROMPT, max_tokens=8, logit_bias=biases, repetition_penalty=1.5).tokens
    for at, row in enumerate(logits_of(stepper, PROMPT + reply)[len(PROMPT) - 1 :]):
        row[[*biases]] += [*biases.values()]
        seen = sorted({*PROMPT, *reply[:at]})
        row[seen] = np.where(row[seen] > 0, row[seen] / 1.5, row[seen] * 1.5)
        assert reply[at] == row.argmax()


@pytest.mark.parametrize("biases", [{10**6: 1}, {"rose": 1}, {1: 101}, {1: float("nan")}, [1]])
def test_a_bias_that_means_nothing_is_refused(assistant, biases):
    with npuc.load(assistant, threads=1) as model, pytest.raises(InputError, match="bias"):
        model.generate(PROMPT, logit_bias=biases)
