import json

import attrs
import pytest

from npuc.runtime.device.runner import RunnerDecoder
from tests.commands import npuc, refusal, succeeds
from tests.runtime.device.stand_ins import SERIAL


def statuses(*words):
    result = npuc("doctor", *words, "--format=json")
    document = json.loads(result.out)
    assert document["ok"] == (result.status == 0)
    return result.status, {check["subject"]: check["status"] for check in document["checks"]}


def test_it_opens_the_npu_of_a_sound_phone(phone):
    out = succeeds("doctor").out
    assert f"{SERIAL}, Stand-in, Android 14" in out
    assert "htp version: 68, vtcm mb: 4" in out


def test_it_runs_a_bundle(phone, bundles):
    status, checks = statuses(bundles("hybrid").path)
    assert (status, checks["first token"], {*checks.values()}) == (0, "ok", {"ok"})


def test_it_lists_every_fault_at_once(phone, bundles, sdk, monkeypatch):
    monkeypatch.delenv("ANDROID_NDK_HOME")
    assert statuses() == (0, statuses()[1] | {"Android NDK": "warning"})
    phone.set_chip("SM8650")
    (sdk / "lib/aarch64-android/libQnnHtpV68Stub.so").unlink()
    status, checks = statuses(bundles("hybrid").path)
    failed = [subject for subject, each in checks.items() if each == "failed"]
    assert (status, failed) == (1, ["Android NDK", "SoC", "QAIRT SDK"])
    phone.set({})
    result = npuc("doctor")
    assert result.status == 1
    assert "failed  phone         adb sees no device" in result.out
    assert phone.files() == []


# These lines follow the logs in public bug reports against mllm, ExecuTorch and AI Hub's apps.
def test_it_explains_a_code_or_a_log(tmp_path):
    assert "ADSP_LIBRARY_PATH" in succeeds("doctor", "--error=14001").out
    assert "VTCM" in succeeds("doctor", "5005").out
    (log := tmp_path / "log.txt").write_text("\ufeffstart\r\nUnable to load Skel Library\r\n")
    assert "lib/hexagon-vNN/unsigned" in succeeds("doctor", "--log", log).out
    assert "no error that npuc knows" in refusal("doctor", "--error=7", status=1)


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["hybrid", "genie"])
def test_the_report_has_speed_and_agreement_and_nothing_private(
    phone, bundles, tmp_path, kind, monkeypatch
):
    monkeypatch.setattr("npuc.tools.device.doctor_report._REPLY_TOKENS", 4)
    succeeds("doctor", bundles(kind).path, "--report", path := tmp_path / "report.json")
    report = json.loads(text := path.read_text())
    assert min(report["load_s"], report["prefill_tokens_per_s"], report["decode_tokens_per_s"]) > 0
    assert report["tokens"] == 12
    assert report["tokens_as_the_twin"] >= 11
    assert report["largest_shortfall"] < 0.5
    assert report["device"]["soc"] == "SM8350"
    assert SERIAL not in text
    assert "/" not in text


def test_the_report_shows_a_device_that_disagrees(bundles, tmp_path, monkeypatch):
    words = ("doctor", bundles("cpu").path, "--on=npu", "--report", tmp_path / "r", "--format=json")
    sound = npuc(*words).json
    assert (sound["tokens_as_the_twin"], sound["largest_logit_error"]) == (sound["tokens"], 0)
    generate = RunnerDecoder.generate
    monkeypatch.setattr(
        RunnerDecoder,
        "generate",
        lambda self, asked, record: generate(
            self, attrs.evolve(asked, prompt=asked.prompt[::-1]), record
        ),
    )
    misled = npuc(*words).json
    assert misled["tokens_as_the_twin"] < misled["tokens"]
    assert misled["largest_logit_error"] > 0.1
