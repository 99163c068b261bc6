"""Bundles of formats 1 and 2 hold their CPU functions as C, which is never compiled or run."""

import json
import re
import shutil
import subprocess

import attrs
import pytest

from npuc.ir.files import FileCheck
from npuc.runtime.device.build import build_runner
from npuc.targets.bundle.manifest import MANIFEST, Bundle, sealed
from npuc.targets.bundle.released_cpu import table_for
from npuc.targets.cpu.build import Compiler
from tests.commands import refusal, succeeds
from tests.compatibility.test_releases import release
from tests.runtime.device.conftest import ndk, phone, sdk

__all__ = ["ndk", "phone", "release", "sdk"]


@pytest.fixture
def bundle(release, tmp_path):
    if not (release.folder / "bundles/cpu/cpu/model.c").exists():
        pytest.skip("this release wrote no C")
    return shutil.copytree(release.folder / "bundles/cpu", tmp_path / "cpu")


def rewrite(bundle, name, text):
    """Change a file as its author could, so that the checksums hold."""
    (bundle / name).write_text(text)
    document = json.loads((bundle / MANIFEST).read_text())
    document.pop("checksum", None)
    document["files"][name] = attrs.asdict(FileCheck.of(bundle / name))
    (bundle / MANIFEST).write_bytes(sealed(json.dumps(document)))


def runner_reply(folder):
    words = [build_runner(Compiler.of_host()), folder]
    done = subprocess.run(words, input='{"prompt": [1]}', capture_output=True, text=True)
    return done.stdout.splitlines()[-1]


def test_their_c_plays_no_part(release, bundle):
    for name in ("cpu/model.c", "cpu/kernels/pool.c"):
        rewrite(bundle, name, "#error this must not be compiled\n")
    assert release.reply(bundle)["tokens"] == release.facts["bundles"]["cpu"]


@pytest.mark.extended
def test_the_table_finds_the_weights_where_the_c_did(release):
    for code in release.folder.glob("bundles/*/cpu/model.c"):
        table = json.loads(table_for(Bundle.open(code.parents[1])).read_text())
        bodies = code.read_text().split("static npuc_status")[1:]
        for function, body in zip(table["functions"], bodies, strict=True):
            used = (function["tensors"][n] for call in function["calls"] for n in call["operands"])
            offsets = re.findall(r"(?:MATRIX\(|CONSTANT\(\w+,\s+)(\d+)", body)
            assert [str(tensor["at"]) for tensor in used if tensor["in"] == "weights"] == offsets


def test_ir_that_is_not_the_weights_own_is_refused(bundle):
    text = (bundle / "model.mlir").read_text()
    rewrite(bundle, "model.mlir", text.replace('"q8_0"', '"q4_0"'))
    assert "does not describe cpu/weights.pack" in refusal("run", bundle, "--prompt", "a")


@pytest.mark.extended
def test_the_bare_library_says_how_to_upgrade_and_deploy_does(bundle, tmp_path):
    assert re.match("error version .*`npuc deploy`", runner_reply(bundle))
    succeeds("deploy", bundle, "--app", tmp_path / "app")
    assert runner_reply(tmp_path / "app/bundle") == "done"


@pytest.mark.extended
def test_a_phone_and_a_script_get_the_upgrade(release, bundle, phone):
    expected = release.facts["bundles"]["cpu"]
    assert release.reply(bundle, "--on", "adb")["tokens"] == expected
    assert not [name for name in phone.files() if name.endswith(".c")]
    shutil.rmtree(phone.storage / "npuc")
    flags = ("--raw", "--prompt", release.facts["prompt"], "--max-tokens", len(expected))
    succeeds("deploy", bundle, "--script", *flags)
    moved = bundle.rename(bundle.with_name("moved"))
    lines = subprocess.check_output([moved / "deploy.sh"], text=True).splitlines()
    assert [int(line.split()[1]) for line in lines if line.startswith("token ")] == expected
