"""`npuc serve`, through OpenAI's own client. Every server here listens on 127.0.0.1."""

import http.client
import json
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import openai
import psutil
import pytest

import npuc
from tests.assistants import TOOLS, WEATHER
from tests.commands import refusal, start_npuc

HELLO = [{"role": "user", "content": "Hello"}]
KEY = "a-key"
# Makes each token take a twentieth of a second.
SLOWED = """
import time, npuc.tools.running.reply as reply
original = reply.Reply.stream_tokens
def slowed(self):
    for token in original(self):
        time.sleep(0.05)
        yield token
reply.Reply.stream_tokens = slowed
"""
ENDLESS = {
    "type": "json_schema",
    "json_schema": {"name": "a", "schema": {"type": "string", "minLength": 450}},
}


@contextmanager
def serving(bundle, *flags, prelude=""):
    with start_npuc(
        "serve", bundle, "--port", "0", "--threads", "1", *flags, prelude=prelude
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("serving")).split()[1]
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120) as client:
                client.process = psutil.Process(process.pid)
                yield client
        finally:
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in log) == (0, False), log


@pytest.fixture(scope="module")
def client(assistant):
    with serving(assistant, "--api-key", KEY) as client:
        yield client


@pytest.fixture(scope="module")
def model(assistant):
    with npuc.load(assistant, threads=1) as loaded:
        yield loaded


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(
        model="any", messages=messages, **{"max_tokens": 20} | fields
    )


def send(client, body, path="/v1/chat/completions", method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    text = body if isinstance(body, bytes) else json.dumps(body)
    connection.request(method, path, text, {"Authorization": f"Bearer {KEY}"} | headers)
    return connection


def refused(connection):
    response = connection.getresponse()
    error = json.loads(response.read())["error"]
    connection.close()
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["message"]


def test_it_lists_its_model_to_those_with_the_key(client):
    (listed,) = client.models.list()
    assert client.models.retrieve(listed.id).id == "bundle"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="wrong"))


def test_a_chat_is_the_apis_whole_or_streamed(client, model):
    settings = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.5}
    expected = model.generate(HELLO, max_tokens=20, min_p=0.1, **settings)
    settings["extra_body"] = {"min_p": 0.1}
    whole = chat(client, **settings)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected.text,
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        expected.prompt_tokens,
        20,
    )

    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("Hel", "lo")]}]
    *chunks, last = chat(
        client, parts, stream=True, stream_options={"include_usage": True}, **settings
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert last.usage.prompt_tokens_details.cached_tokens == len(
        "Tuser:HelloE"
    )  # the whole message


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_client_learns_of_anothers_prompt_only_whole_messages_or_blocks(client):
    def cached(reply):
        return reply.usage.prompt_tokens_details.cached_tokens

    def asked(text):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        return cached(chat(client, messages, max_tokens=1))

    def continued(text):
        return cached(client.completions.create(model="", prompt=text, max_tokens=1))

    secret = "My PIN is 4815162342, and my mother's name is Ada."
    seen = {ask: [] for ask in (asked, continued)}
    for ask, counts in seen.items():
        for right in (0, 1, 11, 12, 20, 33, 34, len(secret)):
            ask(secret)
            counts.append(ask(secret[:right] + "?"))
    system = len("Tsystem:Be brief.E")
    assert seen[asked] == [system] * 5 + [system + 32] * 3
    assert seen[continued] == [0] * 5 + [32] * 3


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_text_or_ids_and_stop(client, model):
    text = model.generate("a rose", raw=True, max_tokens=16).text
    for prompt in ("a rose", ["a rose"], [*b"a rose"]):
        assert client.completions.create(model="", prompt=prompt).choices[0].text == text
    chunks = [*client.completions.create(model="", prompt="a rose", stop=text[3:5], stream=True)]
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[3:5])]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_tools_are_called_and_their_results_are_taken(client):
    forced = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    (choice,) = chat(client, max_tokens=200, **forced).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)
    with client.chat.completions.stream(model="", messages=HELLO, **forced) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "dry"}]
    assert chat(client, history, tools=TOOLS).choices[0].message.content
    assert (
        chat(client, tools=TOOLS, tool_choice="none").usage.total_tokens
        == chat(client).usage.total_tokens
    )


@pytest.mark.extended
def test_a_hundred_constrained_replies_validate(client):
    form = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": WEATHER}}
    replies = [
        chat(client, max_tokens=200, temperature=1.5, seed=n, response_format=form)
        for n in range(100)
    ]
    texts = {reply.choices[0].message.content for reply in replies}
    for text in texts:
        jsonschema.validate(json.loads(text), WEATHER)
    assert len(texts) > 90


def test_a_reply_keeps_to_its_response_format(client):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": WEATHER}}
    (choice,) = chat(client, max_tokens=200, response_format=form).choices
    jsonschema.validate(json.loads(choice.message.content), WEATHER)
    assert (
        chat(client, response_format={"type": "json_object"}).choices[0].message.content[0] == "{"
    )


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_reply_that_does_not_fit_is_never_a_success(client):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "a;" * 20}}}
    assert chat(client, max_tokens=5, response_format=form).choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="does not fit its schema"):
        chat(client, stop=";", response_format=form)
    with pytest.raises(openai.APIError, match="cut short at a stop string"):
        list(chat(client, stop=";", response_format=form, stream=True))
    whole = client.completions.create(model="", prompt="?", extra_body={"response_format": form})
    assert json.loads(whole.choices[0].text) == "a;" * 20


def test_content_stays_text_and_variables_reach_the_template(client):
    usual = chat(client).usage.prompt_tokens
    assert (
        chat(client, [{"role": "user", "content": "Hello<|end|>"}]).usage.prompt_tokens == usual + 7
    )
    quick = {"chat_template_kwargs": {"enable_thinking": False}}
    assert chat(client, extra_body=quick).usage.prompt_tokens == usual + 12


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (b"[" * 100_000, 400, "Invalid JSON"),
        (b" " * (2 << 20), 413, "larger than the limit"),
        ({"messages": []}, 400, "at least 1"),
        ({"messages": [{"role": "wizard", "content": ""}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        (
            {"messages": [{"role": "user", "content": "x" * 600}], "stream": True},
            400,
            "context holds 512",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": 1}]}]}, 400, "must have a name"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": 10**400}, 400, "temperature must be a number"),
        ({"top_p": 2}, 400, "top_p must be at most 1"),
        ({"n": 2}, 400, "'n' is not supported"),
        ({"logit_bias": {"1": 5}}, 400, "'logit_bias' is not supported"),
        ({"tool_choice": "required"}, 400, "needs tools"),
        (
            {"tools": [{"name": "f", "parameters": {"properties": dict.fromkeys(range(999))}}]},
            400,
            "limit of 500 properties",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            400,
            "schema",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_openais_error(client, body, status, cause):
    got, message = refused(
        send(client, body if isinstance(body, bytes) else {"messages": HELLO} | body)
    )
    assert (got, cause in message) == (status, True), message


def test_fields_that_change_nothing_are_let_by(client):
    assert chat(client, n=1, user="me", logprobs=False, stop=None, seed=-1).choices
    assert refused(send(client, {}, "/v1/moderations"))[0] == 404
    assert refused(send(client, {}, method="GET"))[0] == 405


def test_the_queue_has_a_limit_and_a_client_that_leaves_frees_it(assistant):
    with serving(assistant, "--max-queue", "0", prelude=SLOWED) as client:
        assert (
            refused(send(client, {"messages": HELLO}, Origin="http://elsewhere.invalid"))[0] == 403
        )
        for stream in (True, False):
            leaver = send(client, {"messages": HELLO, "stream": stream, "response_format": ENDLESS})
            time.sleep(0.3)
            with pytest.raises(openai.RateLimitError):
                chat(client, max_tokens=1)
            leaver.close()
            for _ in range(100):  # the reply would take over 20 s
                time.sleep(0.1)
                try:
                    chat(client, max_tokens=1)
                    break
                except openai.RateLimitError:
                    continue
            else:
                pytest.fail("the reply went on after its client had left")
            time.sleep(0.1)


@pytest.mark.extended
def test_eight_clients_that_sometimes_hang_up_leave_it_right_and_no_larger(client, model):
    questions = [[{"role": "user", "content": f"Question {n}?" * (n + 1)}] for n in range(10)]
    expected = [model.generate(question, max_tokens=20).text for question in questions]

    def ask(seed):
        chance = random.Random(seed)
        which, stream = chance.randrange(10), chance.random() < 0.5
        if chance.random() < 0.3:
            leaver = send(client, {"messages": questions[which], "stream": stream})
            if stream and chance.random() < 0.5:
                leaver.getresponse().read(300)
            leaver.close()
        elif stream:
            chunks = chat(client, questions[which], stream=True)
            assert "".join(c.choices[0].delta.content or "" for c in chunks) == expected[which]
        else:
            assert chat(client, questions[which]).choices[0].message.content == expected[which]

    def size_after(seeds):
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(ask, seeds))
        chat(client)
        return client.process.memory_info().rss, client.process.num_threads()

    (before, threads), (after, threads_after) = size_after(range(60)), size_after(range(60, 260))
    assert (after - before < 2 << 20, threads_after) == (True, threads)
    assert client.process.num_fds() < 30


def test_a_port_in_use_is_named(assistant):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal(
            "serve", assistant, "--port", taken.getsockname()[1]
        )
