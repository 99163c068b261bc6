"""`--on adb` and `npuc deploy`, against a stand-in adb that really runs what is pushed."""

import json
import shutil
import subprocess

import attrs
import pytest

from npuc.ir.diagnostics import InputError
from npuc.tools.running.model import Model
from tests.commands import npuc, refusal, succeeds
from tests.runtime.device.stand_ins import SERIAL, write_program, write_sdk

LIBRARIES = ["libQnnHtp.so", "libQnnHtpV68Skel.so", "libQnnHtpV68Stub.so", "libQnnSystem.so"]
AWKWARD = 'it\'s "$(touch x)" `ls`;\n\\ é'


def run(bundle, *words, prompt="a rose is a"):
    return ("run", bundle, "--raw", f"--prompt={prompt}", "--max-tokens=4", "--format=json", *words)


@pytest.fixture
def hybrid(bundles):
    return bundles("hybrid").path


def edited(bundle, folder, **fields):
    shutil.copytree(bundle.path, folder)
    attrs.evolve(bundle.manifest, **fields).write(folder)
    return folder


def test_one_command_pushes_exactly_what_is_needed_and_only_once(phone, hybrid):
    expected = npuc(*run(hybrid, "--on=emulator", prompt=AWKWARD)).json
    got = npuc(*run(hybrid, "--on=adb", prompt=AWKWARD)).json
    for field in ("text", "tokens", "steps", "prompt_tokens", "prefill_graphs"):
        assert got[field] == expected[field]
    assert min(got["load_s"], got["prefill_tokens_per_s"], got["decode_tokens_per_s"]) > 0
    own = [f"bundles/hybrid/{name}" for name in ("manifest.json", "model.bin", "npuc-runner")]
    assert phone.files() == [*own, *(f"qnn/{name}" for name in LIBRARIES)]
    *_, launch = calls = phone.take_calls()
    assert 'ADSP_LIBRARY_PATH="/data/local/tmp/npuc/qnn;' in launch[-1]
    assert "touch x" not in json.dumps(calls)

    assert "up to date\nit loads in" in succeeds("deploy", hybrid).out
    assert phone.take_pushes() == []
    (phone.storage / "npuc/qnn/libQnnHtpV68Stub.so").write_text("replaced by hand")
    (phone.storage / "npuc/bundles/hybrid/manifest.json").unlink()
    succeeds("deploy", hybrid)
    assert phone.take_pushes() == ["libQnnHtpV68Stub.so", "manifest.json"]


@pytest.mark.extended
def test_a_new_bundle_of_the_same_name_replaces_the_old_files(phone, bundles, tmp_path):
    succeeds("deploy", shutil.copytree(bundles("sharded").path, tmp_path / "old" / "my $model"))
    phone.take_calls()
    succeeds("deploy", shutil.copytree(bundles("hybrid").path, tmp_path / "new" / "my $model"))
    assert phone.take_pushes() == ["manifest.json", "model.bin"]
    assert [name for name in phone.files() if name.endswith(".bin")] == [
        "bundles/my__model/model.bin"
    ]


@pytest.mark.extended
def test_a_cpu_bundle_needs_no_sdk_and_no_snapdragon_and_a_chat_loads_once(
    phone, bundles, monkeypatch
):
    monkeypatch.delenv("QNN_SDK_ROOT")
    phone.set_chip("Tensor G4")
    words = ("run", bundles("cpu").path, "--max-tokens=3")
    chat = npuc(*words, "--on=adb", stdin="hi\nand\n")
    assert (chat.status, chat.out) == (0, npuc(*words, stdin="hi\nand\n").out)
    assert [name.removeprefix("bundles/cpu/") for name in phone.files()] == [
        "cpu/calls.json",
        "cpu/weights.pack",
        "manifest.json",
        "npuc-runner",
    ]
    assert sum("exec ./npuc-runner" in call[-1] for call in phone.take_calls()) == 1


@pytest.mark.extended
def test_a_model_is_compiled_for_the_phones_own_soc(phone, bundles):
    phone.set_chip("SM8350P")
    options = ("--context=32", "--no-extra-graphs", "--verify-rows=0", "--calibration-tokens=512")
    got = npuc(*run(bundles.model, "--on=adb", "--no-gate", *options)).json
    assert got["tokens"] == npuc(*run(got["bundle"], "--on=emulator")).json["tokens"]


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        ({}, "adb sees no device"),
        ({"A1": "device", "B2": "device"}, "more than one device: A1, B2"),
        ({"A1": "unauthorized"}, "accept the USB debugging prompt"),
        ({"A1": "offline"}, "A1 is offline"),
        ({"A1": "no permissions (user in plugdev group; are your udev rules wrong?)"}, "udev"),
        ({"A1": "recovery"}, "not ready (adb says: recovery)"),
    ],
)
def test_a_phone_that_cannot_be_used_is_explained(phone, hybrid, devices, cause):
    phone.set(devices)
    assert cause in refusal(*run(hybrid, "--on=adb"))
    assert phone.take_calls() == [["devices"]]


def test_one_of_several_phones_can_be_chosen(phone, bundles, monkeypatch):
    phone.set({"A1": "unauthorized", "B2": "device"})
    bundle = bundles("cpu").path
    assert "serial number C3" in refusal("deploy", bundle, "--serial=C3")
    assert npuc("deploy", bundle, "--serial=B2", "--format=json").json["serial"] == "B2"
    monkeypatch.setenv("ANDROID_SERIAL", "B2")
    succeeds(*run(bundle, "--on=adb"))


def test_the_wrong_phone_is_refused_before_anything_is_pushed(phone, bundles, hybrid, tmp_path):
    greedy = edited(bundles("hybrid"), tmp_path / "greedy", vtcm_mb=8)
    assert "needs 8 MB of VTCM, and the device has 4 MB" in refusal("deploy", greedy, status=1)
    phone.set_chip("SM8650")
    said = refusal("deploy", hybrid, status=1)
    assert "compiled for SM8350 (HTP v68), and the device has SM8650 (HTP v75)" in said
    assert "--soc SM8650" in said
    for soc, abi, cause in [
        ("MT6989", "arm64-v8a", "the SoC MT6989, which npuc does not know"),
        ("", "arm64-v8a", "does not name its SoC"),
        ("SM8350", "x86_64", "needs arm64-v8a"),
    ]:
        phone.set_chip(soc, abi)
        assert cause in refusal("deploy", hybrid)
    assert phone.files() == []


@pytest.mark.extended
def test_the_runner_checks_the_chip_and_the_sdk_again(phone, bundles, sdk, monkeypatch, tmp_path):
    monkeypatch.setenv("NPUC_DEVICE_SOC", "8gen3")
    said = refusal("deploy", bundles("lookahead").path, status=1)
    assert "compiled for SM8650 (HTP v75), and the device has SM8350 (HTP v68)" in said
    monkeypatch.delenv("NPUC_DEVICE_SOC")
    (sdk / "sdk.yaml").unlink()
    said = refusal("deploy", edited(bundles("hybrid"), tmp_path / "new", sdk="98.0.0"), status=1)
    assert "has no sdk.yaml" in said
    assert "QNN 98.0.0, which is newer" in said


def test_an_older_sdk_is_refused(phone, hybrid, tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_SDK_ROOT", str(write_sdk(tmp_path / "old", "2.9.0")))
    assert "newer than the SDK that would run it, 2.9.0" in refusal("deploy", hybrid, status=1)
    assert phone.files() == []


def test_whatever_the_host_lacks_is_named(phone, hybrid, sdk, monkeypatch, tmp_path):
    monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path))
    assert "is not an Android NDK" in refusal("deploy", hybrid)
    monkeypatch.delenv("ANDROID_NDK_HOME")
    assert "--runtime genie, which needs no NDK" in refusal("deploy", hybrid)
    lost = ["lib/aarch64-android/libQnnSystem.so", "lib/hexagon-v68/unsigned/libQnnHtpV68Skel.so"]
    for name in lost:
        (sdk / name).unlink()
    for words in ((), ("--dry-run",)):
        said = refusal("deploy", hybrid, *words)
        assert all(f"comes from {sdk / name}" in said for name in lost)
    monkeypatch.delenv("QNN_SDK_ROOT")
    assert "QNN_SDK_ROOT is not set" in refusal("deploy", hybrid)
    assert phone.files() == []
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "adb is not on PATH" in refusal("deploy", hybrid)


def test_a_full_phone(phone, bundles):
    bundle = bundles("cpu").path
    phone.set_free_kilobytes(50)
    assert "and has 51.2 kB free" in refusal("deploy", bundle)
    assert phone.files() == []
    phone.set_free_kilobytes(10**6)
    phone.set(no_space_for="weights.pack")
    assert f"{SERIAL} is full: there was no space left to push weights.pack" in refusal(
        "deploy", bundle
    )


def test_a_pulled_cable_costs_only_the_file_under_way(phone, bundles):
    bundle = bundles("cpu").path
    phone.set(unplug_while_pushing="weights.pack")
    assert f"{SERIAL} was disconnected" in refusal("deploy", bundle)
    phone.take_calls()
    phone.set(unplug_after="step")
    cut = npuc("run", bundle, "--on=adb", "--raw", "--prompt=a rose is a")
    assert phone.take_pushes() == ["npuc-runner", "weights.pack"]
    assert cut.status == 2
    assert f"{SERIAL} was disconnected" in cut.err
    assert cut.out.strip()
    assert npuc(*run(bundle)).json["text"].startswith(cut.out.rstrip("\n"))


def test_damage_on_either_side_is_found_and_mended(phone, bundles, tmp_path):
    bundle = shutil.copytree(bundles("cpu").path, tmp_path / "cpu")
    weights, theirs = (
        bundle / "cpu/weights.pack",
        phone.storage / "npuc/bundles/cpu/cpu/weights.pack",
    )
    whole = weights.read_bytes()
    weights.write_bytes(whole[::-1])
    assert "cpu/weights.pack does not match its checksum" in refusal("deploy", bundle)
    assert phone.files() == []
    weights.write_bytes(whole)
    succeeds("deploy", bundle)
    theirs.write_bytes(whole[::-1])
    shutil.copystat(weights, theirs)
    assert "the phone's copy of the bundle is damaged" in refusal("deploy", bundle)
    succeeds("deploy", bundle)


def test_a_library_that_will_not_load_is_reported(phone, hybrid, sdk):
    (library := sdk / "lib/aarch64-android/libQnnHtp.so").unlink()
    library.write_text("half a download")
    assert "cannot load QnnHtp" in refusal("deploy", hybrid)


@pytest.mark.extended
def test_genie_needs_no_ndk_and_gives_the_twins_tokens(phone, bundles, monkeypatch):
    monkeypatch.delenv("ANDROID_NDK_HOME")
    bundle = bundles("genie")
    assert len(bundle.manifest.binaries) > 1
    words = run(bundle.path, "--max-tokens=8", prompt=AWKWARD)
    expected, got = npuc(*words).json, npuc(*words, "--on=adb").json
    assert (got["tokens"], got["stop"], got["steps"]) == (expected["tokens"], "max_tokens", 7)
    assert min(got["load_s"], got["first_token_s"], got["decode_tokens_per_s"]) > 0
    assert {"genie/genie-t2t-run", "genie/libGenie.so"} < {*phone.files()}
    with Model(bundle, "adb") as model:
        with pytest.raises(InputError, match="50 tokens, and Genie takes at most 49"):
            model.generate([97] * 50)
        assert model.generate([97] * 49).stop == "context"


@pytest.mark.extended
def test_genie_samples_by_its_seed(phone, bundles):
    with Model(bundles("genie"), "adb") as model:
        first, again, other = (
            model.generate([97], max_tokens=6, temperature=3, seed=seed).tokens
            for seed in (1, 1, 2)
        )
        assert first == again != other
        assert len(model.generate([97], max_tokens=1).tokens) == 1


def test_genies_failure_is_translated(phone, bundles, sdk):
    said = '[ERROR] \\"Could not create context from binary for context index = 0 : err 5005\\"'
    write_program(sdk / "bin/aarch64-android/genie-t2t-run", f'#!/bin/sh\necho "{said}"; exit 1\n')
    assert "more VTCM" in refusal(*run(bundles("genie").path, "--on=adb"))


def test_a_dry_run_looks_only_at_names(phone, hybrid, sdk, monkeypatch):
    monkeypatch.delenv("ANDROID_NDK_HOME")
    (sdk / "sdk.yaml").write_text("version: 1.0.0\n")
    steps = succeeds("deploy", hybrid, "--dry-run").out
    assert phone.take_calls() == []
    pushed = [line.partition("--sync ")[2].rpartition(" ")[0] for line in steps.splitlines()]
    assert [source for source in pushed if source] == [
        *(
            f"'{sdk}/lib/aarch64-android/libQnn{name}.so'"
            for name in ("Htp", "System", "HtpV68Stub")
        ),
        f"'{sdk}/lib/hexagon-v68/unsigned/libQnnHtpV68Skel.so'",
        f"{hybrid}/manifest.json",
        f"{hybrid}/model.bin",
        '"$work"/npuc-runner',
    ]


def tokens_in(output):
    return [int(line.split()[1]) for line in output.splitlines() if line.startswith("token ")]


@pytest.mark.extended
def test_the_printed_steps_really_work(phone, hybrid, tmp_path):
    words = run(hybrid, prompt=AWKWARD)
    (script := tmp_path / "steps.sh").write_text(succeeds("deploy", *words[1:-1], "--dry-run").out)
    output = subprocess.run(["sh", script], capture_output=True, text=True, check=True).stdout
    assert tokens_in(output) == npuc(*words, "--on=emulator").json["tokens"]
    phone.set_chip("SM8650")
    done = subprocess.run(["sh", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "the bundle is for SM8350 and the phone has 'SM8650'\n",
    )


@pytest.mark.extended
def test_a_bundle_carries_its_script_wherever_it_goes(phone, bundles, tmp_path):
    succeeds(
        "deploy", shutil.copytree(bundles("cpu").path, tmp_path / "a"), "--script", "--max-tokens=5"
    )
    script = (tmp_path / "a").rename(tmp_path / "it's moved") / "deploy.sh"
    output = subprocess.run([script, "97", "98"], capture_output=True, text=True, check=True).stdout
    with Model(bundles("cpu")) as model:
        assert tokens_in(output) == model.generate([97, 98], max_tokens=5).tokens


def test_genies_script_passes_its_prompt_on_unchanged(phone, bundles, tmp_path):
    bundle = shutil.copytree(bundles("genie").path, tmp_path / "genie")
    succeeds("deploy", bundle, "--script")
    prompt = AWKWARD + "." * 18  # so that the context soon ends the reply
    done = subprocess.run([bundle / "deploy.sh", prompt], capture_output=True, check=True)
    assert f"[PROMPT]: {prompt}\n\n[BEGIN]: ".encode() in done.stdout


def test_of_a_bundle_for_each_soc_the_phones_is_taken(phone, bundles, tmp_path):
    for bundle in (bundles("hybrid"), bundles("lookahead")):
        shutil.copytree(bundle.path, tmp_path / "both" / bundle.manifest.soc)
    words = run(tmp_path / "both")
    assert npuc("deploy", *words[1:]).json["bundle"].endswith("SM8350")
    assert npuc(*words, "--soc=8gen3").json["bundle"].endswith("SM8650")
    assert "name one, such as" in refusal(*words)
    phone.set_chip("SM8550")
    assert "but none for SM8550" in refusal(*words, "--on=adb")


def test_a_script_of_the_users_is_not_written_over(hybrid, tmp_path):
    bundle = shutil.copytree(hybrid, tmp_path / "bundle")
    (bundle / "runner").mkdir()
    for name in ("runner/app.py", "deploy.sh"):
        (bundle / name).write_text("mine")
    assert "deploy.sh is not as npuc wrote it" in refusal("deploy", bundle, "--script")
    (bundle / "deploy.sh").rename(bundle / "mine.sh")
    succeeds("deploy", bundle, "--script")
    assert (bundle / "runner/app.py").read_text() == "mine"
