"""Embedding and reranking as users ask for them: from Python, the commands and the server."""

import base64
import json

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npuc
from tests.commands import npuc as command
from tests.commands import refusal, succeeds
from tests.encoders import write_embedder, write_reranker
from tests.tools.test_serve import HELLO, serving

TEXTS = ["A short one", "Où? 😀", "x" * 50, "spaced  out"]
LONG = "word " * 40


def assert_same(found, expected, within=2e-5):
    np.testing.assert_allclose(found, expected, atol=within)


@pytest.fixture(scope="module")
def embedding(embedder):
    with npuc.load(embedder, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def reranking(reranker):
    with npuc.load(reranker, threads=1) as model:
        yield model


@given(st.lists(st.text(max_size=12), max_size=9))
def test_a_text_gets_the_same_row_in_any_company(embedding, texts):
    together = embedding.embed(texts)
    assert (together.shape, together.dtype) == ((len(texts), 64), np.float32)
    for text, row in zip(texts, together, strict=True):
        assert_same(row, embedding.embed(text))


def test_prompts_go_before_the_text(embedding):
    plain, asked = embedding.embed(["Hi", "Q: Hi"])
    assert plain @ asked < 0.9999
    assert_same(embedding.embed("Hi", prompt_name="query"), asked)
    assert_same(embedding.embed("Hi", prompt="Q: "), asked)
    assert_same(embedding.embed("Hi", prompt_name="document"), plain)


def test_a_long_text_is_cut_only_if_asked(embedding, reranking):
    with pytest.raises(npuc.InputError, match="text 2 of 2 has 202 tokens, but the model takes 64"):
        embedding.embed(["Hi", LONG])
    assert_same(embedding.embed(LONG, truncate=True), embedding.embed(LONG[:62]))
    with pytest.raises(npuc.InputError, match="document 1 of 1, with the query, has 205 tokens"):
        reranking.rerank("Hi", [LONG])
    assert_same(reranking.rerank("Hi", [LONG], truncate=True), reranking.rerank("Hi", [LONG[:59]]))


@pytest.mark.parametrize(
    ("texts", "settings", "named"),
    [
        (["a", None], {}, "text 2 of 2 must be a string"),
        ({"a": "b"}, {}, "must be a list"),
        (["\ud800"], {}, "cannot tokenize"),
        ([[5, 6, 7]], {}, "lacks the tokenizer's marks"),
        ([[256, 999, 258]], {}, "token 999"),
        (["a"], {"prompt_name": "quary"}, "did you mean 'query'"),
        (["a"], {"prompt_name": "query", "prompt": ""}, "not both"),
        (["a"], {"dimensions": 65}, "the model gives 64"),
        (["a"], {"truncation": True}, "did you mean 'truncate'"),
    ],
)
def test_bad_input_is_named(embedding, texts, settings, named):
    with pytest.raises(npuc.InputError, match=named):
        embedding.embed(texts, **settings)


def test_a_model_says_what_it_is_for(embedding, embedder, reranker, assistant):
    with pytest.raises(npuc.InputError, match="cannot generate text"):
        embedding.generate("Hi")
    assert "it can embed texts, with `npuc embed`" in refusal("run", embedder)
    assert "it can embed texts" in refusal("deploy", embedder, "--dry-run", "--prompt", "Hi")
    with pytest.raises(npuc.InputError, match="cannot generate text"):
        npuc.evaluate(embedder, "A text to score.")
    assert "cannot rerank documents" in refusal("rerank", embedder, "a", "b")
    assert "it can rerank documents" in refusal("embed", reranker, "a")
    assert "it can generate text" in refusal("embed", assistant, "a")


def test_embed_takes_texts_in_each_way(embedding, embedder, tmp_path):
    expected, as_json = embedding.embed(TEXTS), ("--format", "json")
    (plain := tmp_path / "a.txt").write_bytes(" \r\n".join([*TEXTS, ""]).encode("utf-8-sig"))
    lines = [json.dumps(TEXTS[0]), "", *(json.dumps({"id": 1, "text": t}) for t in TEXTS[1:])]
    (listed := tmp_path / "a.jsonl").write_text("\n".join(lines))
    for given_as in (TEXTS, ("--file", plain), ("--file", listed)):
        assert_same(succeeds("embed", embedder, *as_json, *given_as).json["embeddings"], expected)
    piped = command("embed", embedder, stdin="\n".join(TEXTS)).out
    assert_same(np.loadtxt(piped.splitlines()), expected)
    succeeds("embed", embedder, *TEXTS, "--dimensions", "8", "-o", tmp_path / "out.npy")
    first = expected[:, :8]
    assert_same(np.load(tmp_path / "out.npy"), first / np.linalg.norm(first, axis=1)[:, None])

    assert "--truncate" in refusal("embed", embedder, LONG, "-o", tmp_path / "none.npy")
    assert not (tmp_path / "none.npy").exists()
    assert "must end in .npy" in refusal("embed", embedder, "--file", plain, "-o", plain)
    listed.write_text('"a"\n{"body": "b"}')
    assert "a.jsonl:2" in refusal("embed", embedder, "--file", listed)
    assert "holds no texts" in refusal("embed", embedder)


def test_rerank_lists_the_best_first(reranking, reranker):
    scores = reranking.rerank("Hi", TEXTS)
    order = np.argsort(-scores).tolist()
    document = succeeds("rerank", reranker, "Hi", *TEXTS, "--format", "json").json
    assert_same(document["scores"], scores)
    assert document["ranking"] == order
    lines = succeeds("rerank", reranker, "Hi", "--top", "2", *TEXTS).out.splitlines()
    assert [int(line.split("\t")[1]) for line in lines] == order[:2]


def error_of(call, *arguments, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        call(*arguments, **fields)
    return caught.value.body


@pytest.mark.extended
def test_openais_client_gets_embeddings(embedding, embedder):
    with serving(embedder, "--prompt-name", "query") as client:
        expected, create = embedding.embed(TEXTS, prompt_name="query"), client.embeddings.create
        for chosen in ({}, {"encoding_format": "float"}):
            answer = create(model="any", input=TEXTS, **chosen)
            assert_same([each.embedding for each in answer.data], expected)
        assert [each.index for each in answer.data] == [0, 1, 2, 3]
        assert answer.usage.prompt_tokens == sum(len(text.encode()) + 5 for text in TEXTS)
        packed = create(model="any", input=TEXTS[0], encoding_format="base64").data[0].embedding
        assert_same(np.frombuffer(base64.b64decode(packed), "<f4"), expected[0])
        bare = {"prompt": ""}
        by_ids = create(model="any", input=[256, *b"Hi", 258], dimensions=8, extra_body=bare)
        assert_same(by_ids.data[0].embedding, embedding.embed("Hi", dimensions=8))

        assert error_of(create, model="any", input=LONG)["code"] == "context_length_exceeded"
        assert create(model="any", input=LONG, extra_body={"truncate": True}).data
        assert error_of(create, model="any", input="a", dimensions=0)["param"] == "dimensions"
        for wrong in ([], ["a"] * 2049, ["a", 1], {"a": 1}, [[1.5]]):
            assert error_of(create, model="any", input=wrong)
        with pytest.raises(openai.APITimeoutError):  # a client that hangs up harms no other
            create(model="any", input=["x" * 50] * 2048, timeout=0.05)
        assert_same(create(model="any", input=TEXTS[0]).data[0].embedding, expected[0])
        chat = error_of(client.chat.completions.create, model="any", messages=HELLO)
        assert "/v1/embeddings" in chat["message"]


@pytest.mark.extended
def test_the_server_reranks(reranking, reranker):
    with serving(reranker) as client:
        documents, scores = [{"text": TEXTS[0]}, *TEXTS[1:]], reranking.rerank("Hi", TEXTS)
        body = {"query": "Hi", "documents": documents, "top_n": 3, "return_documents": True}
        results = client.post("/rerank", body=body, cast_to=object)["results"]
        order = np.argsort(-scores)[:3]
        assert [each["index"] for each in results] == [*order]
        assert [each["document"]["text"] for each in results] == [TEXTS[at] for at in order]
        assert_same([each["relevance_score"] for each in results], scores[order])
        unknown = error_of(client.post, "/rerank", body=body | {"rank_fields": []}, cast_to=object)
        assert unknown["code"] == "unsupported_parameter"
        assert "/v1/rerank" in error_of(client.embeddings.create, model="a", input="a")["message"]


@pytest.mark.oracle
def test_sentence_transformers_gives_the_same(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    texts, on_cpu = [*TEXTS, LONG], {"mode": "cpu", "quant": "f32", "gate": False}
    folder = write_embedder(tmp_path / "embedder", prompts={"query": "Q: "})
    theirs = library.SentenceTransformer(str(folder))
    with npuc.load(folder, **on_cpu) as ours:
        for name in (None, "query", "document"):
            found = ours.embed(texts, prompt_name=name, truncate=True)
            assert_same(found, theirs.encode(texts, prompt_name=name), 2e-4)
    theirs = library.CrossEncoder(str(folder := write_reranker(tmp_path / "reranker")))
    with npuc.load(folder, **on_cpu) as ours:
        for query in ("Hi", "y" * 45):
            expected = theirs.predict([(query, text) for text in texts])
            assert_same(ours.rerank(query, texts, truncate=True), expected, 2e-4)
