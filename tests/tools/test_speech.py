"""Whisper, from its files of sound to its transcripts."""

import io
import subprocess
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc
from npuc.dialects.step.simulate import Simulation
from npuc.importers.media import audio
from npuc.importers.model import import_model
from npuc.runtime.device.build import build_program
from tests.commands import refusal, succeeds
from tests.targets.cpu.native import SANITIZED
from tests.tools.test_serve import serving
from tests.whispers import LANGUAGES, NO_TIMESTAMPS, RATE, SPEECH, START, write_whisper

SHORT = SPEECH[: 3 * RATE // 4]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("speech") / "model")


@pytest.fixture(scope="module")
def bundle(checkpoint):
    flags = {"mode": "cpu", "quant": "f32", "gate_tokens": 48}
    return npuc.compile(checkpoint, checkpoint.parent / "bundle", **flags)


@pytest.fixture(scope="module")
def model(bundle):
    with npuc.load(bundle.path, threads=1) as loaded:
        yield loaded


def saved(samples, rate=RATE, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def tokens_of(transcript):
    return [token for segment in transcript.segments for token in segment.tokens]


def test_the_library_hears_what_the_float_model_does(model, checkpoint):
    port = audio.port_in(model.bundle.manifest.entries)
    (request := Simulation(import_model(checkpoint))).read("listen", audio.window_of(port, SHORT))
    detected, texts = 260 + request.logits([START])[0, 260:263].argmax(), set()
    for asked, opening in (
        ({}, [START, detected, 264]),
        ({"language": "DE", "translate": True}, [START, 261, 263]),
        ({"language": "es", "prompt": "a"}, [266, *b" a", START, 262, 264]),
    ):
        words = tokens_of(transcript := model.transcribe(SHORT, **asked))
        exact = request.logits([*opening, NO_TIMESTAMPS, *words])[len(opening) + 1 : -1]
        assert words[1:] == [*97 + exact[:, 97:123].argmax(axis=1)] != []
        assert LANGUAGES[f"<|{transcript.language}|>"] == opening[-2]
        texts.add(transcript.text)
    assert len(texts) == 3


@pytest.mark.extended
@settings(max_examples=8)
@given(st.integers(0, len(SPEECH)), st.booleans())
def test_segments_stay_in_order_and_within_the_sound(model, count, timestamps):
    transcript = model.transcribe(SPEECH[:count], timestamps=timestamps)
    times = [time for each in transcript.segments for time in (each.start, each.end)]
    assert [0, *times, count / RATE] == sorted([0, *times, count / RATE])
    assert transcript.text == bytes(tokens_of(transcript)).decode()
    assert count < 3 * RATE or transcript.segments[-1].end > 1


@pytest.mark.parametrize("loudness", [0, 1e-4, 0.3])
def test_silence_and_hiss_give_no_text(model, loudness):
    hiss = loudness * np.random.RandomState(0).standard_normal(5 * RATE // 2)
    assert model.transcribe(hiss) == npuc.Transcript("", None, 2.5, ())


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "within"),
    [
        ("WAV", "PCM_U8", 8000, 0.1),
        ("WAV", "PCM_24", 96000, 1e-3),
        ("FLAC", None, 44100, 1e-3),
        ("MP3", None, 22050, 0.15),
        ("OGG", "VORBIS", 11025, 0.15),
        ("OGG", "OPUS", 48000, 0.15),
    ],
)
def test_each_kind_of_file_gives_the_same_sound(kind, subtype, rate, within):
    def tone(rate):
        return np.sin(np.arange(rate) / rate * 2800) * np.hanning(rate) / 2

    stereo = np.stack([1.5 * tone(rate), 0.5 * tone(rate)], axis=1)
    found = audio.read_audio(saved(stereo, rate, kind, subtype))
    np.testing.assert_allclose(found, tone(RATE), atol=within)


@pytest.mark.parametrize(
    ("sound", "given", "named"),
    [
        (b"not sound", {}, "Format not recognised"),
        ("/no/such.wav", {}, "No such file"),
        (np.array([0, np.nan]), {}, "not finite"),
        (np.zeros((2, 100)), {}, r"shape \[2, 100\]"),
        (SHORT, {"rate": 5}, "no rate for speech"),
        (SHORT, {"language": "german"}, "language code"),
        ([0.0], {}, "not list"),
    ],
)
def test_bad_input_is_named(model, sound, given, named):
    with pytest.raises(npuc.InputError, match=named):
        model.transcribe(sound, **given)


def test_run_transcribes_a_file(model, assistant, tmp_path):
    (file := tmp_path / "speech.wav").write_bytes(saved(SPEECH, subtype="FLOAT"))
    run, expected = ("run", model.bundle.path, "--audio", file), model.transcribe(SPEECH)
    assert succeeds(*run, "--format", "json").json["text"] == expected.text
    assert succeeds(*run, "--timestamps").out.count(" --> ") == len(expected.segments) > 1
    assert "--max-tokens has no use with --audio" in refusal(*run, "--max-tokens", "3")
    assert "--translate has no use without --audio" in refusal(*run[:2], "--translate")
    assert "it can transcribe" in refusal(*run[:2], "--prompt", "Hello")
    assert "takes no audio" in refusal("run", assistant, "--audio", file)


@pytest.mark.extended
def test_openais_client_gets_transcripts(model):
    with serving(model.bundle.path) as client:
        asked = {"model": "any", "file": ("speech.wav", saved(SPEECH, subtype="FLOAT"))}
        create, expected = client.audio.transcriptions.create, model.transcribe(SPEECH)
        assert create(**asked, temperature=0).text == expected.text
        timed = create(**asked, response_format="verbose_json")
        assert [each.end for each in timed.segments] == [each.end for each in expected.segments]
        assert create(**asked, response_format="srt").startswith("1\n00:00:00,")
        translated = model.transcribe(SPEECH, translate=True).text
        assert client.audio.translations.create(**asked).text == translated != expected.text
        for wrong in ({"file": b"text"}, {"temperature": 0.5}, {"language": "xx"}):
            with pytest.raises(openai.BadRequestError):
                create(**asked | wrong)


@pytest.mark.extended
@pytest.mark.parametrize("soc", ["SM8650", "SM8450"])
def test_it_runs_on_the_npu_with_no_mask(checkpoint, tmp_path, soc):
    (own := tmp_path / "own.flac").write_bytes(saved(SPEECH, kind="FLAC"))
    flags = {"soc": soc, "calibration_media": [own], "calibration_tokens": 128, "gate_tokens": 96}
    manifest = npuc.compile(checkpoint, tmp_path / "bundle", **flags).manifest
    assert {graph.target for graph in manifest.graphs.values()} == {"npu"}
    assert [x.op for x in manifest.steps[0].instructions if x.op == "mask"] == []
    assert manifest.steps[0].rows == 128
    assert manifest.reports["gate"]["kl"] < 0.02
    assert any("encode" in each["graph"] for each in manifest.reports["emulator"]["checked"])
    assert succeeds("run", tmp_path / "bundle", "--audio", own).out.strip()
    page = ("-o", tmp_path / "diff.html", "--format", "json")
    report = succeeds("diff", tmp_path / "bundle", "--audio", own, *page).json
    for part in ("conv1", "encoder.layers.1.self_attn", "encoder_attn", "lm_head"):
        assert part in str(report["findings"])
    assert succeeds("explain", checkpoint, "--soc", soc, "--format", "json").json["ok"]


@pytest.mark.extended
def test_a_c_program_gives_pythons_answer_under_the_sanitizers(model, tmp_path):
    succeeds("deploy", model.bundle.path, "--app", tmp_path)
    program = build_program(SANITIZED, Path(__file__).with_name("transcriber.c"), "transcriber")
    for sound in (SPEECH, SHORT, SHORT[:100]):
        command, pcm = [program, tmp_path / "bundle"], sound.astype(np.float32).tobytes()
        said = subprocess.run(command, input=pcm, stdout=subprocess.PIPE, check=True).stdout
        segments = model.transcribe(sound).segments
        assert said.decode().splitlines() == [
            f"{x.start:.2f} {x.end:.2f} {x.text}" for x in segments
        ]


@pytest.mark.torch
@pytest.mark.parametrize("sound", [SHORT, SPEECH], ids=["short", "long"])
def test_transformers_gives_the_same(model, checkpoint, sound):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint)
    extract = transformers.WhisperFeatureExtractor(chunk_length=1)
    whole = {"truncation": False, "padding": "longest"} if len(sound) > RATE else {}
    features = extract(sound, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    expected = theirs.generate(features, task="translate", return_timestamps=True)[0].tolist()
    found = model.transcribe(sound, translate=True, timestamps=True)
    assert tokens_of(found) == [token for token in expected if token < 256] != []
    if not whole:
        window = audio.window_of(audio.port_in(model.bundle.manifest.entries), sound)
        (request := Simulation(import_model(checkpoint))).read("listen", window)
        logits = theirs(
            features, decoder_input_ids=torch.tensor([text := [START, *b"words"]])
        ).logits
        np.testing.assert_allclose(request.logits(text), logits[0].detach(), atol=1e-4)
