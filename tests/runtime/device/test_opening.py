"""How an app's models open: several under one budget, on the CPU for want of an NPU, from a zip."""

import json
import os
import re
import shutil
import subprocess
import zipfile

import pytest

import npuc
from npuc.runtime.device.build import build_program
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu.build import Compiler
from npuc.targets.htp.library import find_libraries
from npuc.tools.compiling.compile import requests_for
from tests.commands import files_of, refusal, succeeds
from tests.commands import npuc as command
from tests.runtime.device.stand_ins import HERE, SOC
from tests.runtime.device.test_app import run, with_fallback, written, zipped
from tests.targets.cpu.native import SANITIZED

REQUEST, DAMAGED, VERSION, CHIP, LIBRARY, QNN, MEMORY = 1, 3, 4, 5, 6, 7, 8


def opened(*words, compiler=None, has_qnn=True):
    """What opener.c says, by each line's first word."""
    done = subprocess.run(
        [
            build_program(compiler or Compiler.of_host(), HERE / "opener.c", "opener"),
            *map(str, words),
        ],
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"LD_LIBRARY_PATH": str(find_libraries()) if has_qnn else ""},
    )
    assert done.returncode in (0, 2), done.stderr
    said = {kind: [] for kind in ("opened", "tokens", "progress", "log", "error")}
    for kind, _, rest in (line.partition(" ") for line in (done.stdout + done.stderr).splitlines()):
        said.get(kind, []).append(rest)
    return said


def tokens_of(bundle, on="twin"):
    with npuc.Model(bundle, on, threads=1) as model:
        return " ".join(map(str, model.generate([72, 105], max_tokens=3).tokens))


@pytest.mark.extended
def test_several_models_share_one_budget(bundles, embedder, tmp_path):
    sources = [bundles("hybrid").path, bundles("sharded").path, embedder]
    facts = succeeds("deploy", *sources, "--app", app := tmp_path / "app", "--format", "json").json
    first, second, third = (app / each["folder"] for each in facts["models"])
    assert first == app / "bundles/hybrid"
    assert facts["npu_memory"] == 3_750_000_000
    sizes = [*facts["npu_bytes"]["v68"].values()]
    assert sizes[2] == 0
    assert sizes[0] > sum(f.stat().st_size for f in first.glob("*.bin"))

    said = opened("--budget", sum(sizes), first, second, third)
    assert [line.split()[0] for line in said["opened"]] == [SOC, SOC, "cpu"]
    assert said["tokens"][0] == said["tokens"][1] == tokens_of(bundles("hybrid"), "emulator")
    (error,) = opened("--budget", sum(sizes) - 1, first, second)["error"]
    assert error.startswith(f"{MEMORY} the model needs")
    assert "close one" in error
    assert not opened("--budget", max(sizes), first, "--close", second)["error"]

    before = files_of(app)
    refused = command("deploy", *sources, "--app", app, "--npu-memory", sum(sizes) - 1)
    assert refused.status == 1
    assert "bundles/sharded" in refused.err
    assert files_of(app) == before
    written(sources[0], app, "--npu-memory", sizes[0])
    assert not files_of(app / "bundles")
    assert opened(app / "bundle", app / "bundle")["error"][0].startswith(f"{MEMORY} ")
    assert "would both be bundles/hybrid" in refusal("deploy", *sources[:1] * 2, "--app", app)
    assert "only --app" in refusal("deploy", *sources)


def test_the_cpu_takes_over_and_says_why(bundles, tmp_path):
    own = written(with_fallback(bundles, "hybrid", tmp_path / "a"), tmp_path / "own") / "bundle"
    other = written(with_fallback(bundles, "lookahead", tmp_path / "b"), tmp_path / "c") / "bundle"
    on_cpu = tokens_of(bundles("cpu"))

    def falls_back(cause, reason, *words, **how):
        said = opened(*words, **how)
        assert said["opened"][0].startswith(f"cpu {cause} ")
        assert reason in said["opened"][0]
        assert said["tokens"] == [on_cpu]
        return said

    said = opened(own)
    assert said["opened"] == [f"{SOC} 0 "]
    shares = [int(line.split()[0]) for line in said["progress"] if line.endswith(" 1000")]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 1000)
    assert len({*shares}) > 2
    assert any("runs on the CPU" in line for line in falls_back(CHIP, "is HTP v68", other)["log"])
    falls_back(LIBRARY, "cannot load QnnHtp", own, has_qnn=False)
    falls_back(MEMORY, "budget", "--budget", 1, own)
    falls_back(0, "", "--soc", "cpu", own)
    assert opened("--soc", "SM8650", other)["error"][0].startswith(f"{CHIP} ")

    # A binary that QNN refuses, though its checksum is right.
    shipped = Bundle.open(own / SOC)
    binary = shipped.path / shipped.manifest.binaries[0]
    size = binary.stat().st_size
    binary.write_bytes(binary.read_bytes()[: size // 2].ljust(size, b"\0"))
    assert opened(own)["error"][0].startswith(f"{DAMAGED} "), "damage is not hidden"
    shipped.manifest.write(shipped.path)
    said = falls_back(QNN, "QNN cannot", own)
    first = next(line for line in said["log"] if line.startswith("qnn error "))
    assert first.removeprefix("qnn error ") in said["opened"][0]


def test_each_bundle_of_a_compile_gets_the_flags_that_are_for_it(tmp_path):
    flags = {"quant": "w4a16", "cpu_quant": "q4_0", "kv_bits": 8, "rung": (512,), "context": 2048}
    requests = requests_for(["CPU", "8gen3"], tmp_path, **flags)
    assert [path.name for path in requests] == ["SM8650", "cpu"]
    npu, cpu = (request.options for request in requests.values())
    assert (npu.quantization.quant, npu.placement.cpu_quant, npu.context) == ("w4a16", None, 2048)
    assert (cpu.mode, cpu.soc, cpu.placement.cpu_quant, cpu.context) == ("cpu", None, "q4_0", 2048)
    assert "--mode cpu cannot" in refusal("compile", "m", "--soc", "SM8650,cpu", "--mode", "cpu")
    assert "contradicts" in refusal("compile", "m", "--soc", "cpu", "--mode", "hybrid")


@pytest.mark.extended
def test_commands_take_a_folder_that_has_a_fallback(bundles, phone, tmp_path):
    bundles("hybrid")  # which skips without Qualcomm's libraries
    flags = ("--context", 64, "--chunk", 16, "--no-extra-graphs", "--calibration-tokens", 512)
    out = succeeds(
        "compile", bundles.model, "--soc", f"{SOC},cpu", *flags, "-o", both := tmp_path / "b"
    )
    assert "for the CPU" in out.out
    assert f"for {SOC}" in out.out
    asking = ("--prompt", "Hi", "--max-tokens", 3, "--threads", 1)
    expected = succeeds("run", both / "cpu", *asking).out
    assert succeeds("run", both, "--soc", "cpu", *asking).out == expected
    assert f"each of {SOC}, cpu" in refusal("run", both, *asking)
    for chip, cause in (("SM8650", "no bundle is for"), ("Tensor G4", "does not know")):
        phone.set_chip(chip)
        done = succeeds("run", both, "--on", "adb", *asking)
        assert done.out == expected
        assert cause in done.err
    assert "bundles/cpu" in succeeds("deploy", both).out


@pytest.mark.extended
def test_a_zip_opens_by_path_or_descriptor_and_a_broken_one_is_refused(
    bundles, tmp_path, monkeypatch
):
    app, expected = written(bundles("cpu").path, tmp_path / "app"), [tokens_of(bundles("cpu"))]
    whole = zipped(app / "bundle", tmp_path / "a!.zip", skew=4).read_bytes()

    def within(contents, before=0, length=None):
        (tmp_path / "outer").write_bytes(bytes(before) + contents + b"after")
        place = (tmp_path / "outer", before, length or len(contents))
        return opened("--in", *place, "in", compiler=SANITIZED)

    assert opened(f"{tmp_path}/a!.zip!/./in/", compiler=SANITIZED)["tokens"] == expected
    assert within(whole, 70_004)["tokens"] == expected
    assert re.match(f"{REQUEST} .* not aligned.*zipalign", within(whole, 3)["error"][0])
    assert "ends before" in within(whole, length=len(whole) + 6)["error"][0]
    assert "not the descriptor" in opened("--in", tmp_path / "none", 0, -1, "in")["error"][0]
    assert "not a zip" in within(whole[:-100])["error"][0]
    packed = zipped(app / "bundle", tmp_path / "b.zip", method=zipfile.ZIP_DEFLATED)
    assert "noCompress" in opened(f"{packed}!/in")["error"][0]
    assert "manifest.json is missing" in opened(f"{packed}!/out")["error"][0]

    directory = whole.index(b"PK\x01\x02")
    for at in range(directory, len(whole) - 60, 11):
        said = within(whole[:at] + b"\xff" * 4 + whole[at + 4 :])
        assert said["error"] or said["tokens"] == expected

    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)  # as in a zip of over 4 GB
    assert within(zipped(app / "bundle", tmp_path / "c.zip").read_bytes())["tokens"] == expected


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_two_deployed_projects_share_a_cmake_build(assistant, embedder, tmp_path):
    written(assistant, tmp_path / "a"), written(embedder, tmp_path / "b")
    lines = ["cmake_minimum_required(VERSION 3.18)", "project(app C)"]
    lines += [
        "add_subdirectory(a)",
        "add_subdirectory(b)",
        f'add_executable(app "{HERE}/opener.c")',
    ]
    (tmp_path / "CMakeLists.txt").write_text("\n".join([*lines, "target_link_libraries(app npuc)"]))
    configure = ("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run(*configure, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
    compiled = json.loads((tmp_path / "build/compile_commands.json").read_text())
    assert [each["file"] for each in compiled].count(f"{tmp_path}/a/src/tasks/model.c") == 1
    assert not any(each["file"].startswith(f"{tmp_path}/b/") for each in compiled)
    (tmp_path / "b/include/npuc.h").write_text("another")
    assert "different versions" in " ".join(run(*configure, status=1).split())
