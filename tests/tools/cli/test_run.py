import json
import shutil

import numpy as np
import pytest

import npuc
from npuc.runtime.stepper import Stepper
from tests.checkpoints import FAMILIES, PlainModel, write_checkpoint
from tests.commands import SMALL, refusal, start_npuc, succeeds
from tests.commands import npuc as command


def reply(*words, prompt, tokens=6):
    flags = ("--prompt", prompt, "--raw", "--max-tokens", tokens, "--format", "json")
    return command("run", *words, *flags).json


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES)
def test_the_emulator_and_the_twin_give_the_float_models_tokens(tmp_path, family):
    """Over two prefill chunks and five decode steps, from a bundle that has been moved."""
    model = write_checkpoint(tmp_path / "model", family)
    prompt, expected = PlainModel(model).clear_prompt(length=24)
    succeeds("compile", model, *SMALL, "-o", tmp_path / "bundle")
    shutil.rmtree(model)
    bundle = (tmp_path / "bundle").rename(tmp_path / "moved")
    for on in ("twin", "emulator"):
        result = reply(bundle, "--on", on, prompt=prompt)
        assert (result["tokens"], result["steps"]) == (expected, 5)
    chunk = "graphs/prompt_ar16_cl64_1_of_1.json"
    assert result["prefill_graphs"] == [chunk, chunk, "graphs/head_ar1_1_of_1.json"]
    assert json.loads((bundle / chunk).read_text())["graph"]["nodes"]


@pytest.mark.extended
@pytest.mark.parametrize(("size", "shards"), [("55kB", 3), ("12kB", None)])
def test_shards_give_the_same_tokens(small_model, small_bundle, tmp_path, size, shards):
    succeeds("compile", small_model, *SMALL, "--max-shard-size", size, "-o", tmp_path)
    count = len(list(tmp_path.glob("*.bin")))
    assert count == shards if shards else ".part1" in (tmp_path / "model.mlir").read_text()
    for on in ("twin", "emulator"):
        options = {"prompt": "a prompt of two chunks", "tokens": 12}
        whole = reply(small_bundle, "--on", on, **options)["tokens"]
        assert reply(tmp_path, "--on", on, **options)["tokens"] == whole


def test_running_a_bundle_does_not_load_the_compiler(small_bundle):
    prelude = "import sys; sys.modules['xdsl'] = None"
    process = start_npuc("run", small_bundle, "--prompt", "a", "--max-tokens", "2", prelude=prelude)
    assert ("2 generated" in process.communicate()[1], process.returncode) == (True, 0)


def test_a_model_is_compiled_once(small_model):
    first = reply(small_model, *SMALL, prompt="abc")
    manifest = npuc.load(first["bundle"]).bundle.path / "manifest.json"
    written = manifest.stat().st_mtime_ns
    assert reply(small_model, *SMALL, prompt="abc")["tokens"] == first["tokens"]
    assert manifest.stat().st_mtime_ns == written


def test_every_length_of_prompt_gives_the_float_models_logits(small_model, small_bundle):
    tokens = list(b"Random bytes would clip keys, whose range is that of real text...")[:64]
    expected = PlainModel(small_model).logits(tokens)
    with npuc.load(small_bundle) as model:
        stepper = Stepper(model.bundle, model._runtime.npu)
        for length in (1, 15, 16, 17, 48, 49, 63, 64):
            stepper.rewind(0)
            (logits,) = stepper.prefill(tokens[:length], length - 1)
            np.testing.assert_allclose(logits, expected[length - 1], atol=0.25)


def test_the_context_bounds_the_prompt_and_the_reply(small_bundle):
    full = reply(small_bundle, prompt="x" * 64)
    assert (len(full["tokens"]), full["stop"]) == (1, "context")
    message = refusal("run", small_bundle, "--raw", "--prompt", "x" * 65)
    assert "the prompt has 65 tokens, but the context holds 64" in message
    assert "the prompt is empty" in refusal("run", small_bundle, "--raw", "--prompt", "")


@pytest.mark.extended
def test_the_chat_template_and_stop_tokens(small_model, tmp_path):
    model = shutil.copytree(small_model, tmp_path / "model")
    templated = "<|turn|>user: hi<|end|><|turn|>assistant:"
    tokens = reply(model, *SMALL, prompt=templated)["tokens"]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[2]]}))
    stopped = command("run", model, *SMALL, "--prompt", "hi", "--format", "json").json
    end = tokens.index(tokens[2])
    assert (stopped["tokens"], stopped["stop"]) == (tokens[: end + 1], "stop_token")
    assert stopped["text"] == bytes(tokens[:end]).decode(errors="replace")


def test_a_seed_repeats_a_sample(small_bundle):
    def sample(seed):
        flags = ("--temperature", "1.5", "--top-k", "50", "--top-p", "0.95", "--seed", seed)
        return reply(small_bundle, *flags, prompt="abc", tokens=12)["tokens"]

    assert sample(1) == sample(1) != sample(2)


def test_the_api_streams_what_the_command_prints(small_bundle):
    printed = succeeds("run", small_bundle, "--prompt", "hi", "--max-tokens", "9").out
    with npuc.load(small_bundle) as model:
        streaming = model.stream("hi", max_tokens=9)
        first = next(streaming.stream_tokens())
        assert (streaming.tokens, streaming.steps) == ([first], 0)
        assert "".join(model.stream("hi", max_tokens=9)) + "\n" == printed


def test_a_later_turn_runs_only_what_is_new(small_bundle):
    opening = list(b"the first turn")
    with npuc.load(small_bundle) as model, npuc.load(small_bundle) as fresh:
        whole = [*opening, *model.generate(opening, max_tokens=5).tokens, *b"more"]
        later = model.generate(whole, max_tokens=8)
        assert later.record.prefilled == len(b"more") + 1
        assert later.tokens == fresh.generate(whole, max_tokens=8).tokens


def test_a_chat_says_when_the_context_is_full(small_bundle):
    chat = ("run", small_bundle, "--max-tokens", "4")
    alone = succeeds(*chat, "--prompt", "hi").out
    assert command(*chat, stdin="hi\n\n/clear\nhi\n") == (0, alone * 2, "")
    status, out, err = command(*chat, stdin="hi\n" * 5)
    assert status == 2
    assert out.startswith(alone)
    assert "the context is full" in err


def test_a_misspelt_bundle_is_named_and_not_taken_for_a_model(small_bundle):
    err = refusal("run", f"{small_bundle}s", "--prompt", "a")
    assert f"did you mean '{small_bundle}'?" in err
    assert "--soc" not in err


def test_compile_options_are_not_ignored_for_a_bundle(small_bundle):
    assert "already compiled" in refusal("run", small_bundle, "--prompt", "a", "--context", "32")
    assert "already compiled" in refusal("run", small_bundle, "--prompt", "a", "--soc", "SM8450")
    assert reply(small_bundle, "--soc", "8gen3", prompt="a")["tokens"]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def replacing(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("pattern", "damage", "on", "message"),
    [
        ("model.bin", halve, "twin", "model.bin has"),
        ("model.bin", flip_a_byte, "emulator", "model.bin does not match its checksum"),
        ("model.weights/*", flip_a_byte, "twin", "does not match its checksum"),
        ("graphs/token*", lambda path: path.unlink(), "twin", "is missing"),
        ("tokenizer.json", flip_a_byte, "twin", "tokenizer.json does not match"),
        ("manifest.json", lambda path: path.unlink(), "twin", "it has no manifest.json"),
        ("manifest.json", halve, "twin", "manifest.json is malformed"),
        ("manifest.json", replacing('version": 3', 'version": 9'), "twin", "format version 9"),
        ("manifest.json", replacing('"steps"', '"stairs"'), "twin", "its checksum"),
        ("manifest.json", replacing('"cache": "key.0"', '"cache": "x"'), "twin", "lacks 'x'"),
        ("manifest.json", replacing('["model.bin"]', '["../x.bin"]'), "twin", "outside the bundle"),
        ("manifest.json", replacing('"shape": [16]', '"shape": [3]'), "twin", "damaged"),
        ("manifest.json", replacing('"token_axis": 2', '"token_axis": 7'), "twin", "damaged"),
    ],
)
def test_a_damaged_bundle_is_refused(small_bundle, tmp_path, pattern, damage, on, message):
    bundle = shutil.copytree(small_bundle, tmp_path / "bundle")
    damage(min(bundle.glob(pattern)))
    assert message in refusal("run", bundle, "--prompt", "a", "--on", on)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tols": []}, "unknown setting 'tols'"),
        ({"max_token": 1}, "did you mean 'max_tokens'"),
        ({"max_tokens": "5"}, "max_tokens must be of the type integer, not '5'"),
        ({"temperature": "hot"}, "temperature must be of the type"),
        ({"speculate": 3}, "speculate must be of the type text or Drafter, not 3"),
    ],
)
def test_a_wrong_setting_is_bad_input(small_bundle, settings, cause):
    with npuc.load(small_bundle) as model, pytest.raises(npuc.InputError, match=cause):
        model.generate([97], **settings)


def test_a_bundle_replaced_under_a_loaded_model_is_not_mixed_in(small_bundle, tmp_path):
    bundle = shutil.copytree(small_bundle, tmp_path / "bundle")
    with npuc.load(bundle) as model:
        for graph in bundle.glob("graphs/*"):
            graph.write_text(graph.read_text().replace('"scale":0.0', '"scale":0.1'))
        with pytest.raises(npuc.InputError, match="does not match its checksum"):
            model.generate([97])
