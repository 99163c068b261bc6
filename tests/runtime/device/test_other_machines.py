"""Arm Linux and Windows on Arm: their libraries' names, and the runner built for them."""

import platform
import struct
import subprocess
import sys

import pytest

from npuc.ir.diagnostics import InputError
from npuc.runtime.decoding import Record, Request
from npuc.runtime.device import in_place
from npuc.runtime.device.build import INCLUDED_FOLDERS, SOURCES, build_library, build_runner
from npuc.runtime.device.runner import RunnerDecoder
from npuc.runtime.device.sites import Here
from npuc.runtime.sampling import Sampling
from npuc.targets.cpu.build import Compiler
from npuc.tools.running.model import Model
from tests.commands import refusal, succeeds

# The QNN files in onnxruntime-qnn 2.7.0's wheels for manylinux_2_34_aarch64 and win_arm64.
WHEELS = {
    "Linux": [
        "libQnnHtp.so",
        "libQnnSystem.so",
        *(f"libQnnHtpV{v}{side}.so" for v in (68, 69, 73, 75, 79, 81) for side in ("Stub", "Skel")),
    ],
    "Windows": [
        "QnnHtp.dll",
        "QnnSystem.dll",
        *(f"QnnHtpV{v}Stub.dll" for v in (68, 73, 81)),
        *(f"libQnnHtpV{v}Skel.so" for v in (68, 73, 81)),
        *(f"libqnnhtpv{v}.cat" for v in (73, 81)),
    ],
}


def zig(target):
    return Compiler((sys.executable, "-m", "ziglang", "cc", "-target", target))


def pretend(monkeypatch, system, root, files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: "ARM64" if system == "Windows" else "aarch64")
    monkeypatch.delenv("ADSP_LIBRARY_PATH", raising=False)


@pytest.mark.parametrize(
    ("system", "variable"), [("Linux", "LD_LIBRARY_PATH"), ("Windows", "PATH")]
)
def test_the_wheels_hold_what_an_npu_needs(monkeypatch, tmp_path, system, variable):
    pretend(monkeypatch, system, tmp_path, WHEELS[system])
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.setattr(in_place, "_wheel_folder", lambda: tmp_path)
    for arch in (68, 73, 81):
        variables = in_place.npu_environment(arch)
        assert variables[variable].startswith(str(tmp_path))
        assert variables["ADSP_LIBRARY_PATH"] == str(tmp_path)
    (tmp_path / "libQnnHtpV73Skel.so").unlink()
    with pytest.raises(InputError, match=r"lacks libQnnHtpV73Skel\.so"):
        in_place.npu_environment(73)


def test_an_sdk_takes_the_wheels_place(monkeypatch, tmp_path):
    libraries = [
        f"lib/aarch64-windows-msvc/Qnn{name}.dll" for name in ("Htp", "System", "HtpV73Stub")
    ]
    skel = [
        f"lib/hexagon-v73/unsigned/{name}" for name in ("libQnnHtpV73Skel.so", "libqnnhtpv73.cat")
    ]
    pretend(monkeypatch, "Windows", tmp_path, libraries + skel)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    variables = in_place.npu_environment(73)
    assert variables["PATH"].startswith(f"{tmp_path}/lib/aarch64-windows-msvc")
    assert variables["ADSP_LIBRARY_PATH"] == f"{tmp_path}/lib/hexagon-v73/unsigned"


def test_a_machine_with_no_npu_says_so(bundles, monkeypatch):
    bundle = bundles("hybrid").path
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert "--on npu needs Linux or Windows on a Snapdragon" in refusal("run", bundle, "--on=npu")


@pytest.mark.exhaustive
def test_the_arm_build_gives_the_same_tokens_under_qemu(bundles):
    bundle, prompt = bundles("cpu"), list(b"a rose is a rose is a")
    runner = str(build_runner(zig("aarch64-linux-musl")))
    settings = {"temperature": 0.8, "top_k": 20, "seed": 3}
    with Model(bundle) as python:
        expected = python.generate(prompt, max_tokens=20, **settings).tokens
    for core, kernels in [
        ("max", "neon_i8mm"),
        ("cortex-a76", "neon_dot"),
        ("cortex-a53", "portable"),
    ]:
        site = Here(("qemu-aarch64", "-cpu", core, runner), bundle.path, None)
        decoder = RunnerDecoder(bundle.manifest, site)
        request = Request(prompt, 20, Sampling(**settings), drafter="retrieval")
        got = [*decoder.generate(request, Record())]
        decoder.close()
        assert (got, decoder.facts["cpu_kernels"].replace("-", "_")) == (expected, kernels)


@pytest.mark.exhaustive
def test_the_runner_and_the_kernels_build_for_windows_on_arm(bundles, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", " ".join(zig("aarch64-windows-gnu").command))
    runner = tmp_path / "npuc-runner.exe"
    succeeds("deploy", bundles("cpu").path, "--on=npu", "--write-runner", runner)
    image = runner.read_bytes()
    (header,) = struct.unpack_from("<I", image, 0x3C)
    assert struct.unpack_from("<4sH", image, header) == (b"PE\0\0", 0xAA64)
    assert b"LoadLibraryA" in image
    assert b"neon-i8mm" in image


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "magic"), [("aarch64-windows-gnu", b"MZ"), ("aarch64-macos", b"\xcf\xfa\xed\xfe")]
)
def test_the_library_builds_for_other_systems(target, magic):
    assert build_library(zig(target)).read_bytes().startswith(magic)


def test_the_sources_draw_no_warnings():
    flags = ("-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fsyntax-only")
    flags += tuple(f"-I{folder}" for folder in INCLUDED_FOLDERS)
    done = subprocess.run(["cc", *flags, *SOURCES.rglob("*.c")], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
