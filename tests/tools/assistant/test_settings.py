"""Stop strings, penalties, template variables, dropping turns and cancelling."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import npuc
from npuc.ir import progress
from tests.commands import npuc as command
from tests.commands import refusal, succeeds

PLACES = ("twin", "npu")


@pytest.fixture(scope="module")
def models(assistant):
    """The library in this process, and the runner."""
    bundle = npuc.load(assistant).bundle
    opened = [npuc.Model(bundle, on, 1) for on in PLACES]
    yield opened
    for model in opened:
        model.close()


@given(
    temperature=st.sampled_from([0, 0.8]),
    min_p=st.sampled_from([0, 0.2]),
    top_p=st.sampled_from([1, 0.7]),
    repetition_penalty=st.sampled_from([1, 0.5, 1.3]),
    presence_penalty=st.sampled_from([0, -1, 0.7]),
    frequency_penalty=st.sampled_from([0, -0.3, 0.1]),
    seed=st.integers(0, 2**65),
    speculate=st.sampled_from(["none", "retrieval", "lookahead"]),
)
def test_they_are_alike_everywhere_and_drafts_change_no_token(models, speculate, **settings):
    expected = models[0].generate("a rose is a rose", max_tokens=30, **settings).tokens
    for model in models:
        reply = model.generate("a rose is a rose", max_tokens=30, speculate=speculate, **settings)
        assert reply.tokens == expected


@given(data=st.data(), place=st.integers(0, 1), speculate=st.sampled_from(["none", "retrieval"]))
def test_a_stop_string_cuts_the_text_and_none_of_it_is_shown(models, data, place, speculate):
    settings = {"max_tokens": 40, "speculate": speculate, "repetition_penalty": 1.2}
    whole = models[place].generate("Hello", **settings).text
    start = data.draw(st.integers(0, len(whole) - 1))
    stop = whole[start : start + data.draw(st.integers(1, 4))]
    reply = models[place].stream("Hello", stop=[stop, whole[:3] + "never"], **settings)
    assert ("".join(reply), reply.stop) == (whole[: whole.index(stop)], "stop_string")


@pytest.mark.parametrize("place", range(2))
def test_a_cancelled_reply_ends_early_and_leaves_the_next_right(models, place):
    model, prompt = models[place], [*range(200)]
    expected = model.generate(prompt, max_tokens=5).tokens
    reply = model.stream("Hello", max_tokens=400, json_schema={"type": "string", "minLength": 300})
    next(reply.stream_tokens())
    reply.cancel()
    assert (reply.finish().stop, len(reply.tokens) < 4) == ("cancelled", True)

    class Cancelling(progress.Listener):
        def advanced(self, done, total):
            reply.cancel()

    reply = model.stream(prompt, json_schema={})
    with progress.listening(Cancelling()):
        assert (reply.finish().stop, reply.tokens) == ("cancelled", [])
    assert model.generate(prompt, max_tokens=5).tokens == expected


def test_template_variables_reach_the_template(assistant):
    ask = ("run", assistant, "--prompt", "Hi", "--max-tokens", "1", "--format", "json")
    usual = succeeds(*ask).json["prompt_tokens"]
    for word in ("enable_thinking=false", "enable_thinking=False"):
        assert succeeds(*ask, "--template-var", word).json["prompt_tokens"] == usual + 12
    assert "is not NAME=VALUE" in refusal(*ask, "--template-var", "enable_thinking")
    assert "sets the template variable 'messages'" in refusal(*ask, "--template-var", "messages=1")


def test_the_oldest_turns_go_and_the_system_prompt_stays(assistant, models):
    system = {"role": "system", "content": "Be brief."}
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"{n:40}"} for n in range(21)]
    reply = models[1].generate([system, *turns], max_tokens=8, drop_turns=True)
    kept = models[0].generate([system, *turns[reply.dropped :]], max_tokens=8)
    assert (reply.dropped, reply.tokens, reply.prompt_tokens) == (
        14,
        kept.tokens,
        kept.prompt_tokens,
    )

    chat = ("run", assistant, "--max-tokens", "30")
    assert command(*chat, stdin="Tell me more\n" * 12).status == 2
    assert command(*chat, "--drop-turns", stdin="Tell me more\n" * 12).status == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"stop": [""]},
        {"stop": 3},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"frequency_penalty": float("nan")},
        {"json_schema": "object"},
        {"template_variables": {"a": object()}},
        {"tools": {"name": "a"}},
    ],
)
def test_a_bad_setting_is_refused(models, settings):
    with pytest.raises(npuc.InputError):
        models[1].stream("Hello", **settings)


def test_a_mistake_in_a_schema_is_named(models):
    with pytest.raises(npuc.InputError, match="cannot be enforced: Invalid type: Object"):
        models[1].generate("Hello", json_schema={"type": "Object"})
