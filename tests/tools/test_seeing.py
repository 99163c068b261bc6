"""Replies about images: from Python, `run`, `serve` and C, with seeded models that see."""

import base64
import functools
import subprocess
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import Image

import npuc
from npuc.dialects.step.simulate import Simulation
from npuc.importers.media.images import port_in
from npuc.importers.model import import_model
from npuc.runtime.device.build import build_program
from npuc.tools.running.settings import Settings
from tests import seers
from tests.commands import SMALL, refusal, succeeds
from tests.commands import npuc as command
from tests.importers.processors import picture
from tests.importers.test_images import claiming, saved
from tests.runtime.device.test_app import chat_program, run, written
from tests.seers import PICTURES, TOKEN, write_seer
from tests.targets.cpu.native import SANITIZED
from tests.tools.test_serve import serving

pytestmark = pytest.mark.extended
FIRST, SECOND = PICTURES
ASKED = {"max_tokens": 6, "logprobs": 0}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    @functools.cache
    def compiled(name):
        folder = tmp_path_factory.mktemp(name)
        flags = {"mode": "cpu", "quant": "f32", "context": 192, "chunk": 24, "verify_rows": 8}
        return npuc.compile(
            write_seer(folder / "model", name), folder / "b", gate=False, **flags
        ).path

    return compiled


@pytest.fixture
def model(bundles):
    with npuc.load(bundles("idefics3"), threads=1) as loaded:
        yield loaded


def user(*parts):
    typed = ({"type": "text", "text": x} if isinstance(x, str) else {"image": x} for x in parts)
    return {"role": "user", "content": [{"type": "image"} | part for part in typed]}


def views_seen(model, reply):
    steps = (step for step in model.bundle.manifest.steps if step.entry == "see")
    graphs = {[x for x in s.instructions if x.op == "call"][-1].options["graph"] for s in steps}
    return sum(name in graphs for name in reply.record.prefill_graphs)


def assert_as_if_fresh(model, reply, chat, **settings):
    with model.conversation() as fresh:
        expected = fresh.generate(chat, **ASKED | settings)
    assert reply.tokens == expected.tokens
    found, wanted = ([each.logprob for each in x.logprobs] for x in (reply, expected))
    np.testing.assert_allclose(found, wanted, atol=2e-3)


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_vl", "qwen3_5", "lfm2_vl"])
def test_a_reply_is_the_float_models_however_it_is_reached(bundles, name):
    """test_towers.py holds that model to transformers, on this same chat."""
    text = seers.CHAT[0]["content"][1]["text"]
    chat, folder = [user(FIRST, text, SECOND, text)], bundles(name).with_name("model")
    with npuc.load(bundles(name), threads=1) as model:
        reply = model.generate(chat, **ASKED, prompt_logprobs=True, logit_bias={TOKEN: -100})
        floats, port = Simulation(import_model(folder)), port_in(model.bundle.manifest.entries)
        tokens, views = seers.prompt(folder, port)
        generate, tokens = next(e for e in floats.entries if e.generates), tokens + reply.tokens
        logits = floats.logits(generate.showing(port, tokens, [(v, floats.see(v)) for v in views]))
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        found = [each.logprob for each in (*reply.prompt_logprobs, *reply.logprobs)]
        np.testing.assert_allclose(found, logprobs[range(len(found)), tokens[1:]], atol=0.01)
        assert views_seen(model, reply) == len(views)

        for turn in ([reply.message, user("More?")], [reply.message, user(FIRST, "Again?")]):
            settings = {"speculate": "retrieval", "repetition_penalty": 1.1, "max_tokens": 12}
            later = model.generate(chat + turn, **ASKED | settings)
            assert views_seen(model, later) == 0
            assert later.record.prefilled < later.prompt_tokens - 20
            assert_as_if_fresh(model, later, chat + turn, **settings | {"speculate": "none"})


@pytest.mark.parametrize("block", [0, 32])
def test_only_the_same_pixels_are_reused(model, block):
    first = model.generate("What?", images=[FIRST], **ASKED)
    again = model.generate("Why?", images=[saved(Image.fromarray(FIRST), "PNG")], reuse_block=block)
    assert (views_seen(model, first), views_seen(model, again)) == (5, 0)
    assert again.record.prefilled <= len("Why?") + 1
    (changed := FIRST.copy())[-1, -1, -1] ^= 1
    for other in (changed, 255 - FIRST):
        reply = model.generate("What?", images=[other], reuse_block=block, **ASKED)
        assert views_seen(model, reply) == 5
        assert reply.record.prefilled >= first.prompt_tokens - len("user\n") - 2
        assert_as_if_fresh(model, reply, [user(other, "What?")])
    assert reply.logprobs != first.logprobs
    ids = model._encode("What?", [FIRST], Settings()).tokens
    assert_as_if_fresh(model, model.generate(ids, **ASKED), ids)


def test_a_message_cannot_pose_as_an_image(model):
    spelt = "<fake_token_around_image><image>"
    added = model.count_tokens(spelt, images=[FIRST]) - model.count_tokens("", images=[FIRST])
    assert added == len(spelt)
    assert model.generate([user(spelt, FIRST, spelt)], max_tokens=1).tokens


def test_dropped_turns_take_their_images_along(model):
    answer, images = (
        {"role": "assistant", "content": "Yes."},
        [picture(50, 40 + n) for n in range(5)],
    )
    chat = [each for image in images for each in (user(image, "This?"), answer)][:-1]
    with pytest.raises(npuc.InputError, match="--max-tiles"):
        model.generate(chat)
    assert views_seen(model, model.generate(chat, max_tiles=1, max_tokens=1)) == 5
    reply = model.generate(chat, drop_turns=True, **ASKED)
    assert 0 < reply.dropped < len(chat) - 1
    assert_as_if_fresh(model, reply, chat[reply.dropped :])


@pytest.mark.parametrize(
    ("prompt", "given", "complaint"),
    [
        ("?", {"images": "photo.png"}, "must be a list"),
        ("?", {"images": [FIRST], "raw": True}, "goes with a text"),
        ("?", {"images": [b"text"]}, "cannot read image 1"),
        ("?", {"images": ["https://example.invalid/a.png"]}, "fetches nothing"),
        ("?", {"images": ["data:image/png;base64,#"]}, "not valid base64"),
        ("?", {"images": [FIRST] * 257}, "more than 256 images"),
        ("?", {"images": [FIRST], "max_tiles": -1}, "max.tiles"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "must be like"),
    ],
)
def test_bad_images_are_refused(model, prompt, given, complaint):
    with pytest.raises(npuc.InputError, match=complaint):
        model.generate(prompt, **given)


def test_run_and_npuc_chat_take_files(model, assistant, tmp_path):
    first, second = tmp_path / "a photo.ppm", tmp_path / "b.ppm"
    Image.fromarray(FIRST).save(first)
    second.write_bytes(b"P6\n# by GIMP\n32 80\n255\n" + SECOND.tobytes())
    path, flags = model.bundle.path, ("--image", first, "--max-tokens", "6", "--threads", "1")
    said = succeeds("run", path, *flags, "--image", second, "--prompt", "Hm?", "--format", "json")
    assert said.json["tokens"] == model.generate("Hm?", images=PICTURES, max_tokens=6).tokens

    turns = f"What?\n/image {second}\nAnd <image>?\n" * 4 + f"/image {first}\n/clear\nNone?\n"
    flags += ("--drop-turns", "--system", "Look.", "--max-tiles", "2")
    expected = command("run", path, *flags, stdin=turns)
    assert expected.status == 0
    app, program = written(path, tmp_path / "app") / "bundle", chat_program(SANITIZED)
    assert run(program, app, *flags, stdin=turns) == expected.out
    assert command("run", path, "--max-tokens", "1", stdin=f"/image '{first}'\n?").status == 0

    second.write_bytes(second.read_bytes()[:-1])
    assert "not a whole binary PPM" in run(program, app, "--image", second, status=2)
    assert "truncated" in refusal("run", path, "--image", second)
    assert "takes no images" in refusal("run", assistant, "--image", first)
    assert "cannot go with --raw" in refusal("run", path, "--image", first, "--raw")
    with npuc.Model(model.bundle, "npu") as device, pytest.raises(npuc.InputError, match="runner"):
        device.generate("?", images=[FIRST])


def test_a_c_program_gives_pythons_answer_under_the_sanitizers(model, tmp_path):
    source, app = Path(__file__).with_name("viewer.c"), written(model.bundle.path, tmp_path / "app")
    program = build_program(SANITIZED, source, "viewer", "-Wl,--wrap=calloc")
    lines = np.pad(FIRST.reshape(len(FIRST), -1), ((0, 0), (0, 5))).tobytes()
    words = [program, app / "bundle", tmp_path / "cache"]
    said = subprocess.run(words, input=lines, stdout=subprocess.PIPE, check=True).stdout
    expected = model.generate([user("Où:", FIRST, " <image> this?")], max_tokens=6).tokens
    assert [[*map(int, line.split())] for line in said.splitlines()] == [expected] * 3


def test_on_the_npu_with_a_draft_model_an_app_gives_pythons_answer(tmp_path):
    source, file = write_seer(tmp_path / "model", "qwen3_vl"), tmp_path / "a.ppm"
    flags = ("--draft", source, "--no-gate", "--no-share-weights", "--calibration-tokens", "128")
    succeeds("compile", source, *SMALL, *flags, "-o", tmp_path / "b")
    Image.fromarray(FIRST).save(file)
    with npuc.load(tmp_path / "b", on="emulator") as model:
        expected = model.generate("Hm?", images=[FIRST], max_tokens=12, speculate="none").text
        assert model.generate("Hm?", images=[SECOND], max_tokens=12).text != expected
    app = written(tmp_path / "b", tmp_path / "app") / "bundle"
    said = run(chat_program(), app, "--image", file, "--max-tokens", "12", stdin="Hm?")
    assert said == f"{expected}\n"


def test_the_server_takes_data_urls_and_nothing_else(model, tmp_path):
    def url_of(file):
        return f"data:image/png;base64,{base64.b64encode(file).decode()}"

    def ask(*parts, **image):
        shown = [{"type": "image_url", "image_url": image}] if image else []
        chat = [{"role": "user", "content": [*shown, {"type": "text", "text": "Hm?"}, *parts]}]
        return client.chat.completions.create(model="any", messages=chat, max_tokens=6)

    Image.fromarray(large := picture(900, 700)).save(file := tmp_path / "large.png")
    url = url_of(file.read_bytes())
    assert len(url) > 1 << 20
    with serving(model.bundle.path) as client:
        expected = model.generate("Hm?", images=[large], max_tokens=6)
        assert ask(url=url).choices[0].message.content == expected.text
        assert ask(url=url).usage.prompt_tokens_details.cached_tokens >= expected.prompt_tokens - 4
        assert (
            ask(
                url=url_of(saved(Image.fromarray(large[::-1]), "PNG"))
            ).usage.prompt_tokens_details.cached_tokens
            == 0
        )
        low = model.count_tokens("Hm?", images=[large], max_tiles=1)
        assert ask(url=url, detail="low").usage.prompt_tokens == low < expected.prompt_tokens
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Hm?"}]
        asked = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 6}
        assert client.responses.create(model="any", **asked).output_text == expected.text

        for wrong in (str(file), file.as_uri(), f"{client.base_url}models"):
            with pytest.raises(openai.BadRequestError, match="fetches nothing"):
                ask(url=wrong)
        with pytest.raises(openai.BadRequestError, match="not a part of type 'image'"):
            ask({"type": "image", "image": str(file)}, url=url)
        with pytest.raises(openai.BadRequestError, match="past npuc's limit"):
            ask(url=url_of(claiming(20_000, 20_000)))
        with pytest.raises(openai.APIStatusError, match="text is larger"):
            ask({"type": "text", "text": url})
