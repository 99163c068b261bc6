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
def serving(*words, prelude=""):
    with start_npuc("serve", *words, "--port", "0", "--threads", "1", prelude=prelude) as process:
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


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_request_may_have_several_prompts_and_several_replies_to_each(client, model):
    prompts, drawn = ["a rose", "a nose is"], {"max_tokens": 6, "temperature": 1}
    texts = [model.generate(p, raw=True, seed=s, **drawn).text for p in prompts for s in (3, 4)]
    asked = {"model": "", "prompt": prompts, "n": 2, "seed": 3, **drawn}
    whole = client.completions.create(**asked)
    assert [(each.index, each.text) for each in whole.choices] == [*enumerate(texts)]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (15, 24)
    streamed = [""] * 4
    for (choice,) in (chunk.choices for chunk in client.completions.create(**asked, stream=True)):
        streamed[choice.index] += choice.text
    assert streamed == texts
    assert len({each.message.content for each in chat(client, n=3, temperature=1).choices}) == 3


@pytest.mark.filterwarnings("ignore:deprecated")
def test_an_echo_scores_the_prompt_as_a_harness_reads_it(client, model):
    (stop,), prompt = model.tokenizer.stop_tokens, "é rose"
    asked = {"model": "", "prompt": prompt, "echo": True, "logprobs": 1}
    (choice,) = client.completions.create(**asked, max_tokens=1, logit_bias={stop: 100}).choices
    scored = choice.logprobs
    expected = model.generate(prompt, raw=True, max_tokens=0, prompt_logprobs=True, logprobs=1)
    assert (choice.text, scored.tokens) == (
        prompt,
        ["bytes:\\xc3", "bytes:\\xa9", *" rose", "<|end|>"],
    )
    assert scored.text_offset == [0, 1, 1, 2, 3, 4, 5, 6]
    assert scored.token_logprobs[:-1] == [None, *(e.logprob for e in expected.prompt_logprobs)]
    best = [max(each.values()) for each in scored.top_logprobs[1:-1]]
    assert best == [max(each.likeliest.values()) for each in expected.prompt_logprobs]
    (chunk, _) = client.completions.create(**asked, max_tokens=0, stream=True)
    assert chunk.choices[0].logprobs.token_logprobs == scored.token_logprobs[:-1]


def test_a_chat_gives_log_probabilities_whole_or_streamed(client, model):
    expected = model.generate(HELLO, max_tokens=20, logprobs=2).logprobs
    whole = chat(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [(bytes(each.bytes), each.logprob) for each in whole] == [
        (bytes([each.token]), pytest.approx(each.logprob, abs=1e-4)) for each in expected
    ]
    assert {len(each.top_logprobs) for each in whole} == {2}
    choices = (c.choices[0] for c in chat(client, logprobs=True, top_logprobs=2, stream=True))
    streamed = [each for choice in choices if choice.logprobs for each in choice.logprobs.content]
    assert [each.bytes for each in streamed] == [each.bytes for each in whole]


def test_only_an_allowed_tool_is_called(client):
    for tool in TOOLS:
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        asked = {"tools": TOOLS, "tool_choice": allowed, "parallel_tool_calls": False}
        (call,) = chat(client, max_tokens=200, **asked).choices[0].message.tool_calls
        assert call.function.name == tool["function"]["name"]


def test_a_response_is_a_chats_reply_and_can_be_continued(client):
    asked = {"model": "", "max_output_tokens": 20}
    system = [{"role": "system", "content": "Be brief."}]
    first = client.responses.create(input="Hello", instructions="Be brief.", **asked)
    openai.types.responses.Response.model_validate(first.to_dict())
    assert first.output_text == chat(client, system + HELLO).choices[0].message.content
    assert (first.status, first.usage.output_tokens) == ("incomplete", 20)
    assert client.responses.retrieve(first.id) == first

    so_far = [*HELLO, {"role": "assistant", "content": first.output_text}, *HELLO]
    text = chat(client, so_far).choices[0].message.content
    by_id = client.responses.create(input="Hello", previous_response_id=first.id, **asked)
    by_items = client.responses.create(input=[*HELLO, *first.output, *HELLO], store=False, **asked)
    assert by_id.output_text == by_items.output_text == text
    client.responses.delete(first.id)
    for gone in (first, by_items):
        with pytest.raises(openai.NotFoundError):
            client.responses.create(input="Hello", previous_response_id=gone.id, **asked)
    with pytest.raises(openai.BadRequestError, match="item_reference"):
        client.responses.create(input=[{"type": "item_reference", "id": "a"}], **asked)


def test_a_response_streams_its_text_and_its_calls(client):
    form = {"format": {"type": "json_schema", "name": "a", "schema": WEATHER}}
    with client.responses.stream(model="", input="Hello", text=form) as stream:
        events = [*stream]
        text = stream.get_final_response().output_text
    assert [each.sequence_number for each in events] == [*range(len(events))]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == text
    jsonschema.validate(json.loads(text), WEATHER)

    tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
    with client.responses.stream(model="", input="Hello", **forced) as stream:
        (call,) = (called := stream.get_final_response()).output
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
    after = client.responses.create(
        model="", input=[result], previous_response_id=called.id, tools=tools, max_output_tokens=1
    )
    assert after.usage.input_tokens > called.usage.total_tokens + len("dry")


@pytest.mark.extended
def test_several_bundles_answer_by_their_names(assistant, embedder):
    with serving(f"talk={assistant}", embedder) as client:
        assert [each.id for each in client.models.list()] == ["talk", "embedder"]
        assert client.embeddings.create(model="embedder", input="a rose").model == "embedder"
        asked = {"messages": HELLO, "max_tokens": 2}
        assert client.chat.completions.create(model="talk", **asked).model == "talk"
        with pytest.raises(openai.NotFoundError, match="one of talk, embedder"):
            client.chat.completions.create(model="other", **asked)
        with pytest.raises(openai.BadRequestError, match="it can embed"):
            client.chat.completions.create(model="embedder", **asked)
    assert "both be called 'bundle'" in refusal("serve", assistant, assistant)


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
    efforts = [chat(client, reasoning_effort=each).usage.prompt_tokens for each in ("none", "low")]
    assert efforts == [usual + 12, usual]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (b"[" * 100_000, 400, "Invalid JSON"),
        (b" " * (2 << 20), 413, "larger than the limit"),
        ({"messages": []}, 400, "at least 1"),
        ({"messages": [{"role": "wizard", "content": ""}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "its url"),
        (
            {"messages": [{"role": "user", "content": "x" * 600}], "stream": True},
            400,
            "context holds 512",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": 1}]}]}, 400, "must have a name"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": 10**400}, 400, "temperature must be a number"),
        ({"top_p": 2}, 400, "top_p must be at most 1"),
        ({"n": 257}, 400, "less than or equal to 256"),
        ({"verbosity": "low"}, 400, "'verbosity' is not supported"),
        ({"logit_bias": {"rose": 5}}, 400, "by their ids"),
        ({"logit_bias": {"99999": 5}, "stream": True}, 400, "outside the model's vocabulary"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"tool_choice": {"type": "allowed_tools"}}, 400, "needs a mode"),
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
    assert chat(client, prompt_cache_options={"mode": "implicit"}).choices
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
