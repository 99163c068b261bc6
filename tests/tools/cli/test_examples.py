"""A user's own examples: `eval --examples` and `compile --examples`."""

import json

import numpy as np
import pytest

from npuc.importers.calibration import calibration_sequences
from npuc.importers.examples import Example, read_examples, split_examples
from npuc.tools.running.examples import _Reply
from tests.checkpoints import SPECIAL_TOKENS, PlainModel, write_checkpoint
from tests.commands import SMALL, npuc, refusal, succeeds

END = SPECIAL_TOKENS["<|end|>"]


def write(path, records):
    path.write_text("".join(f"{json.dumps(each)}\n" for each in records))
    return path


def chat(question, answer):
    turns = [("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.fixture(scope="module")
def plain(small_model):
    return PlainModel(small_model)


@pytest.fixture(scope="module")
def pairs(plain):
    """Six prompts whose completions are the float model's, and which it then ends or leaves."""
    found = []
    for number in range(400):
        tokens = [*(prompt := f"Case {number}:").encode()]
        for _ in range(3):
            tokens.append(int(plain.logits(tokens)[-1].argmax()))
        *answer, after = text = bytes(min(t, 255) for t in tokens[-3:])
        if all(32 < byte < 127 for byte in answer) and after < 127 and not text[1:].isalnum():
            found.append({"prompt": prompt, "completion": bytes(answer).decode()})
        if len(found) == 6:
            return found
    raise AssertionError("the model writes too little ASCII")


def test_matches_and_kl_on_the_answers(small_bundle, plain, pairs, tmp_path):
    wrong = {"prompt": "Case 0:", "completion": "no"}
    file = write(tmp_path / "task.jsonl", [*pairs, wrong, chat("Hi", "Hello"), chat("x" * 64, "y")])
    result = succeeds("eval", small_bundle, "--examples", file, "--format", "json")
    scores = result.json
    assert (scores["examples"], scores["float_matches"], scores["too_long"]) == (8, 6, [9])
    assert scores["tokens"] == 7 * 3 + 6
    assert 0 < scores["kl"] < 0.01
    assert "line 9" in result.err
    greedy = ("--raw", "--temperature", 0, "--max-tokens", 2, "--format", "json")
    replies = (npuc("run", small_bundle, "--prompt", p["prompt"], *greedy).json for p in pairs)
    same = sum(r["text"] == p["completion"] for r, p in zip(replies, pairs, strict=True))
    assert scores["matches"] == same >= 5
    limited = npuc("eval", small_bundle, "--examples", file, "--limit", 2, "--format", "json")
    assert limited.json["examples"] == 2


def test_the_examples_that_changed_are_listed(small_bundle, pairs, tmp_path):
    file, other = write(tmp_path / "task.jsonl", pairs), write_checkpoint(tmp_path / "m", seed=1)
    out = succeeds("eval", small_bundle, "--examples", file, "--reference", other).out
    assert "in float        0 of 6" in out
    assert f"line 2, gained: expected {pairs[1]['completion']!r}, float " in out


@pytest.mark.parametrize(
    ("is_chat", "says", "matches"),
    [
        (True, "42", True),
        (True, " 42\n", True),
        (True, "42.", False),
        (True, "4", False),
        (False, "42\nQ:", True),
        (False, "420", False),
    ],
)
def test_a_reply_is_followed_until_it_departs(plain, is_chat, says, matches):
    script = [*says.encode(), *[END] * 4]
    reply = _Reply(Example(1, () if is_chat else "Q", "42"), [1], [*b"42"], "42")
    while reply.matches is None:
        reply.follow(np.eye(288)[script[: len(reply.guess) + 1]], plain.tokenizer, 64)
    assert reply.matches is matches


def test_compile_calibrates_on_some_and_gates_on_the_rest(small_model, plain, tmp_path):
    file = write(tmp_path / "task.jsonl", [chat(f"Q{n % 9}", f"A{n}") for n in range(12)])
    seen, held_out = split_examples(read_examples(file))
    text = "".join(map(plain.tokenizer.decode, calibration_sequences(plain.tokenizer, 400, file)))
    assert all(each.prompt[0]["content"] in text for each in seen)
    assert not any(each.prompt[0]["content"] in text for each in held_out)
    assert "messages" not in text

    flags = ("--examples", file, "--calibration-tokens", 400, "--gate-tokens", 256)
    words = ("compile", small_model, *SMALL, *flags)
    assert str(file) in succeeds(*words, "--print-pipeline").out
    report = succeeds(*words, "-o", tmp_path / "bundle", "--format", "json").json["gate"]
    assert report["examples"]["examples"] == len(held_out) > 0
    assert 0 < report["examples"]["kl"] < 0.01


@pytest.mark.parametrize("name", ["task.jsonl", "task.txt"])
def test_examples_are_never_scored_as_plain_text(small_bundle, tmp_path, name):
    file = write(tmp_path / name, [{"id": 7, **chat("Hi", "Hello")}] * 9)
    assert "--examples" in refusal("eval", small_bundle, "--text", file)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a",', "not a JSON object on one line"),
        ('{"question": "a", "answer": "b"}', "its keys are question, answer"),
        ('{"prompt": "a", "completion": 4}', "must both be strings"),
        ('{"prompt": "a", "completion": ""}', "completion is empty"),
        (json.dumps({"messages": chat("a", "b")["messages"][::-1]}), "is from 'user'"),
        (json.dumps(chat("a", "b")).replace("user", "User"), "the role 'User' is not one of"),
        (json.dumps(chat(None, "b")), "needs a `content`"),
    ],
)
def test_a_bad_example_is_named_by_its_line(small_bundle, tmp_path, line, cause):
    (file := tmp_path / "task.jsonl").write_text(f"{json.dumps(chat('a', 'b'))}\n\n{line}\n")
    message = refusal("eval", small_bundle, "--examples", file)
    assert cause in message
    assert "task.jsonl:3" in message
