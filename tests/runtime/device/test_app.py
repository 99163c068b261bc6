"""`npuc deploy --app`, and what it writes: the library, npuc-chat and the Kotlin class."""

import json
import os
import shutil
import subprocess
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import npuc
from npuc.runtime.device.build import build_program
from npuc.runtime.device.maven import maven_version
from npuc.targets.cpu.build import Compiler
from npuc.targets.htp.library import find_libraries
from npuc.tools.device.app import PROJECT
from tests.adapters import write_lora
from tests.assistants import WEATHER, write_assistant
from tests.checkpoints import write_checkpoint
from tests.commands import files_of, refusal, succeeds
from tests.commands import npuc as command
from tests.runtime.device.stand_ins import SOC
from tests.seers import PICTURES, write_seer
from tests.targets.cpu.native import SANITIZED
from tests.whispers import SPEECH, write_whisper

HERE = Path(__file__).parent
TURNS = "\ufeffHello\r\n\n  Où? 😀 <|end|>\xa0\n/clear\n" + "Tell me more\n" * 9


def run(*words, stdin="", status=0, libraries=()):
    with stdin.open() if isinstance(stdin, Path) else nullcontext() as file:
        done = subprocess.run(
            [*map(str, words)],
            **({"stdin": file} if file else {"input": stdin.encode()}),
            capture_output=True,
            env=os.environ
            | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, [find_libraries(), *libraries]))},
        )
    assert done.returncode == status, (done.stdout + done.stderr).decode(errors="replace")
    return (done.stderr if status else done.stdout).decode()


def written(source, folder, *flags):
    succeeds("deploy", source, "--app", folder, *flags)
    return folder


def with_fallback(bundles, kind, folder):
    shutil.copytree(bundles(kind).path, folder / bundles(kind).manifest.soc)
    shutil.copytree(bundles("cpu").path, folder / "cpu")
    return folder


def zipped(folder, path, skew=0, method=zipfile.ZIP_STORED):
    """Each file starts `skew` bytes past a multiple of 64."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in files_of(folder).items():
            entry = zipfile.ZipInfo(f"in/{name}")
            padding = (skew - archive.fp.tell() - 34 - len(entry.filename)) % 64
            entry.extra = b"\x35\xd9" + padding.to_bytes(2, "little") + bytes(padding)
            archive.writestr(entry, contents, method)
        archive.comment = b"PK\x05\x06, and a comment that is long enough to be taken for the end"
    return path


def check_images(java, folder):
    source = write_seer(folder / "seer", "idefics3")
    bundle = npuc.compile(source, folder / "sees", mode="cpu", context=128, gate=False)
    clear = np.dstack([PICTURES[0], PICTURES[0][::-1, :, 0]])
    (file := folder / "image.rgba").write_bytes(clear.tobytes())
    said = run(*java, "ImageChecksKt", written(bundle.path, folder / "eye") / "bundle", file)
    parts = [{"type": "image", "image": clear}] * 2 + [{"type": "text", "text": "Où?"}]
    chat = [{"role": "system", "content": "Look."}, {"role": "user", "content": parts}]
    with npuc.load(bundle.path) as model:
        assert json.loads(said) == model.generate(chat, max_tokens=6, max_tiles=1).tokens


def chat_program(compiler=None):
    return build_program(compiler or Compiler.of_host(), PROJECT / "chat.c", "npuc-chat")


@pytest.fixture(scope="module")
def model(assistant):
    with npuc.load(assistant, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def app(assistant, tmp_path_factory):
    return written(assistant, tmp_path_factory.mktemp("app") / "my app")


@pytest.mark.parametrize(
    "flags",
    [
        ("--system", "Be brief.", "--repetition-penalty", "1.3", "--stop", "e"),
        ("--temperature", "0.8", "--seed", "7", "--min-p", "0.1", "--speculate", "retrieval"),
    ],
)
def test_npuc_chat_gives_the_replies_of_run(app, model, flags):
    flags += ("--max-tokens", "40", "--drop-turns", "--threads", "1")
    expected = command("run", model.bundle.path, *flags, stdin=TURNS[1:]).out
    assert len(expected) > 11
    assert run(chat_program(), app / "bundle", *flags, stdin=TURNS) == expected


def test_one_build_of_npuc_chat_runs_two_families(app, model, tmp_path):
    source = write_checkpoint(tmp_path / "model", "qwen3")
    other = npuc.compile(source, tmp_path / "b", mode="cpu", quant="q4_0", context=64, gate=False)
    other_app, program = written(other.path, tmp_path / "app"), chat_program()
    assert files_of(other_app / "src") == files_of(app / "src")
    for bundle, folder in ((model.bundle, app), (other, other_app)):
        flags = ("--max-tokens", "8", "--threads", "1")
        expected = succeeds("run", bundle.path, "--prompt", "Hi", *flags).out
        assert run(program, folder / "bundle", *flags, stdin="Hi") == expected


def test_the_bundle_has_only_what_a_device_needs(app):
    needed = {"manifest.json", "cpu/calls.json", "cpu/weights.pack", "text.tables"}
    assert {*files_of(app / "bundle")} == needed
    assert "qnn-runtime" not in (app / "android/build.gradle.kts").read_text()


@pytest.mark.parametrize("kind", ["cpu", "hybrid"])
def test_an_app_names_none_of_the_hosts_files(bundles, kind, tmp_path):
    assert bundles(kind).manifest.model == str(bundles.model)
    private = [os.fsencode(path) for path in (tmp_path.parent, Path(npuc.__file__).parents[1])]
    for path in written(bundles(kind).path, tmp_path).rglob("*"):
        assert path.is_dir() or not any(each in path.read_bytes() for each in private), path


def test_writing_again_keeps_what_the_user_added_or_changed(assistant, tmp_path):
    (written(assistant, tmp_path) / "mine.c").write_text("mine")
    assert (written(assistant, tmp_path) / "mine.c").read_text() == "mine"
    (tmp_path / "chat.c").write_text("changed")
    before = files_of(tmp_path)
    assert "chat.c is not as npuc wrote it" in refusal("deploy", assistant, "--app", tmp_path)
    assert files_of(tmp_path) == before
    assert "would mix" in refusal("deploy", assistant, "--app", assistant / "app")
    assert "is not a folder" in refusal("deploy", assistant, "--app", tmp_path / "mine.c")
    assert "Not a directory" in refusal("deploy", assistant, "--app", tmp_path / "mine.c/app")


def test_what_the_library_cannot_do_is_named_and_ids_still_work(tmp_path, app, model):
    source = write_assistant(tmp_path / "model", "{{ messages[0].content | wordwrap }}")
    bundle = npuc.compile(source, tmp_path / "b", mode="cpu", context=512, chunk=16, gate=False)
    assert "the filter 'wordwrap'" in refusal("deploy", bundle.path, "--app", tmp_path / "app")
    assert not (tmp_path / "app").exists()
    folder, program = written(bundle.path, tmp_path / "app", "--ids-only"), chat_program()
    assert "takes only token ids" in run(program, folder / "bundle", stdin="Hi", status=2)

    keeping = ("--system", "Be brief.", "--cache", tmp_path / "cache")
    run(chat_program(), app / "bundle", *keeping)
    assert "from another bundle" in run(program, folder / "bundle", *keeping, status=2)


def test_of_several_bundles_it_opens_the_chips_own(bundles, tmp_path):
    for kind in ("lookahead", "hybrid"):
        shutil.copytree(bundles(kind).path, tmp_path / "all" / bundles(kind).manifest.soc)
    facts = succeeds("deploy", tmp_path / "all", "--app", tmp_path / "app", "--format", "json").json
    assert sorted(facts["socs"]) == [SOC, "SM8650"]
    assert facts["qnn_runtime"] == maven_version(bundles("hybrid").manifest.sdk)
    gradle = (tmp_path / "app/android/build.gradle.kts").read_text()
    assert f'"com.qualcomm.qti:qnn-runtime:{facts["qnn_runtime"]}"' in gradle

    opener = build_program(Compiler.of_host(), HERE / "opener.c", "opener")
    # The other bundle is never looked at.
    shutil.rmtree(tmp_path / "app/bundle/SM8650")
    assert f"opened {SOC} " in run(opener, tmp_path / "app/bundle")
    written(bundles("lookahead").path, tmp_path / "other")
    assert "has bundles for SM8650, and this NPU is HTP v68" in run(
        opener, tmp_path / "other/bundle", status=2
    )
    flags = ("--max-tokens", "3")
    with npuc.Model(bundles("lookahead"), "emulator") as emulated:
        expected = emulated.generate("Hi", max_tokens=3).text
    assert run(chat_program(), tmp_path / "other/bundle", *flags, stdin="Hi") == f"{expected}\n"


@pytest.mark.extended
def test_the_whole_header_is_clean_under_the_sanitizers(app, model, tmp_path):
    wrapped = "-Wl,--wrap=calloc,--wrap=realloc"
    program = build_program(SANITIZED, HERE / "library_checks.c", "checks", wrapped)
    chat = [
        {"role": "system", "content": "You answer in few words, and never in verse."},
        {"role": "user", "content": "Où? 😀"},
    ]
    tokens = run(program, app / "bundle", tmp_path, libraries=app.glob("llguidance/*")).split()
    assert [*map(int, tokens)] == model.generate(chat, max_tokens=12).tokens
    flags = ("--system", "Hm.", "--cache", tmp_path / "cache", "--drop-turns", "--threads", "2")
    assert run(chat_program(SANITIZED), app / "bundle", *flags, stdin=TURNS)


def assisted(model, embedder, whisper):
    """What AssistantChecks.kt does."""
    notes = ["Ana lives in Oslo.", "The key is under the mat.", "Où? 😀"]
    with npuc.load(whisper) as hears, npuc.load(embedder) as embeds:
        question = hears.transcribe(SPEECH, language="de").text[:20]
        vectors = embeds.embed([*notes, question], truncate=True)
    best = int(np.argmax(vectors[:-1] @ vectors[-1]))
    chat = [{"role": "system", "content": notes[best]}, {"role": "user", "content": question}]
    city = WEATHER | {"properties": {"city": WEATHER["properties"]["city"]}, "required": ["city"]}
    tools = [{"name": "weather", "parameters": city}, {"name": "time"}]
    asked = model.generate(chat, tools=tools, tool_choice="weather")
    chat += [asked.message, {"role": "tool", "content": "dry"}]
    answer = model.generate(chat, tools=tools, max_tokens=8)
    return [best, asked.tool_calls[0]["arguments"], answer.tokens]


@pytest.mark.extended
@pytest.mark.skipif(
    not (shutil.which("kotlinc") and shutil.which("cmake") and os.environ.get("JAVA_HOME")),
    reason="needs kotlinc, cmake and JAVA_HOME",
)
def test_kotlin_streams_cancels_and_restores(app, model, bundles, embedder, reranker, tmp_path):
    run("cmake", "-S", app, "-B", build := tmp_path / "build", "-DNPUC_JNI=ON")
    run("cmake", "--build", build)
    flags = ("--max-tokens", "5", "--threads", "1")
    expected = succeeds("run", model.bundle.path, "--prompt", "Hi", *flags).out
    assert run(build / "npuc-chat", app / "bundle", *flags, stdin="Hi") == expected

    home = Path(shutil.which("kotlinc")).resolve().parents[1]
    jars = [home / f"lib/{name}.jar" for name in ("kotlinx-coroutines-core-jvm", "kotlin-stdlib")]
    path = os.pathsep.join(map(str, [*jars, classes := tmp_path / "classes"]))
    quick = "-XX:TieredStopAtLevel=1"
    sources = (app / "android/src/main/kotlin", *HERE.glob("*Checks.kt"))
    run("kotlinc", f"-J{quick}", "-cp", jars[0], "-d", classes, *sources)
    java = (Path(os.environ["JAVA_HOME"], "bin/java"), quick, "-Xcheck:jni", "-cp", path)
    checks = (*java, f"-Djava.library.path={build}", "ModelChecksKt")

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où? 😀"}]
    settings = {"max_tokens": 8, "temperature": 0.7, "seed": 3, "repetition_penalty": 1.2}
    on_cpu = run(*checks, app / "bundle", tmp_path / "cpu.cache")
    assert json.loads(on_cpu) == model.generate(chat, **settings).tokens
    readers = [written(each, tmp_path / each.name) / "bundle" for each in (embedder, reranker)]
    vectors, scores = map(json.loads, run(*checks[:-1], "ReadingChecksKt", *readers).splitlines())
    texts = ["A short one", "", "Où? 😀\0 more", "word " * 40]
    with npuc.load(embedder) as first, npuc.load(reranker) as second:
        expected = first.embed(texts, prompt_name="query", truncate=True, dimensions=8)
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
        np.testing.assert_allclose(scores, second.rerank("Hi", texts, truncate=True), atol=1e-5)
    whisper = npuc.compile(write_whisper(tmp_path / "whisper"), tmp_path / "hears", mode="cpu")
    (sound := tmp_path / "sound.pcm").write_bytes(SPEECH.astype("<f4").tobytes())
    heard = run(
        *checks[:-1], "SpeechChecksKt", written(whisper.path, tmp_path / "ear") / "bundle", sound
    )
    with npuc.load(whisper.path) as third:
        assert heard.strip() == third.transcribe(SPEECH, language="de", prompt="ab").text
    succeeds("deploy", model.bundle.path, embedder, whisper.path, "--app", tmp_path / "three")
    told = run(*checks[:-1], "AssistantChecksKt", tmp_path / "three/bundles", sound)
    assert json.loads(told) == assisted(model, embedder, whisper.path)
    roomy = npuc.compile(bundles.model, tmp_path / "roomy", mode="cpu", context=64, adapter_rank=4)
    file = tmp_path / "a.adapter"
    npuc.adapt(roomy, write_lora(tmp_path / "lora", bundles.model), file, gate=False)
    carrying = written(roomy.path, tmp_path / "carrying", "--adapter", file) / "bundle"
    with npuc.load(roomy.path) as fourth:
        each = ({}, {"adapter": file}, {"adapter": file, "adapter_strength": 0.5})
        adapted = [fourth.generate("Hi", max_tokens=8, **chosen).tokens for chosen in each]
    assert json.loads(run(*checks[:-1], "AdapterChecksKt", carrying, file)) == adapted
    check_images(checks[:-1], tmp_path)
    npu = written(bundles("hybrid").path, tmp_path / "npu") / "bundle"
    on_npu = run(*checks, npu, tmp_path / "npu.cache", tmp_path / "cpu.cache")
    with npuc.Model(bundles("hybrid"), "emulator") as emulated:
        assert str(emulated.generate(chat, **settings).tokens) in on_npu.splitlines()

    both = written(with_fallback(bundles, "hybrid", tmp_path / "both"), tmp_path / "either")
    (skels := classes / "npuc/skels").mkdir()
    (skels / "index").write_text("QnnHtpV68Skel 0123\n")
    (skels / "QnnHtpV68Skel").write_text("a skel")
    said = run(
        *checks[:-1], "OpeningChecksKt", tmp_path, stdin=zipped(both / "bundle", tmp_path / "zip")
    )
    assert "cpu MEMORY the model needs" in said
