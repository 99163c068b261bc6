"""Loading as a device demands it, under a shim that holds the emulator to the documented rules."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest

import npuc
from npuc.runtime.device.build import SOURCES, build_program, build_runner
from npuc.targets.cpu.build import Compiler
from npuc.targets.htp.library import require_libraries
from npuc.tools.running.model import Model
from tests.checkpoints import write_checkpoint
from tests.runtime.device.conftest import ON_NPU
from tests.runtime.device.stand_ins import HERE

PROMPT = list(b"a rose is a rose is a")
REQUEST = json.dumps({"prompt": PROMPT, "max_tokens": 4, "drafter": "retrieval"})


@pytest.fixture(scope="module")
def eleven_shards(tmp_path_factory, bundles):
    bundles("sharded")  # which skips without Qualcomm's libraries
    folder = tmp_path_factory.mktemp("eleven")
    model = write_checkpoint(folder / "model", num_hidden_layers=11, vocab_size=260)
    options = ON_NPU | {"max_shard_size": "60kB", "verify_rows": 4, "calibration_tokens": 64}
    return npuc.compile(model, folder / "bundle", **options)


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    folder, real = tmp_path_factory.mktemp("shim"), require_libraries()
    flags = ["-shared", "-fPIC", f'-DREAL_BACKEND="{real}/libQnnHtp.so"', "-I", SOURCES]
    Compiler.of_host().write(folder / "libQnnHtp.so", *flags, HERE / "device_shim.c")
    (folder / "memory-only").mkdir()
    for place in (folder, folder / "memory-only"):
        shutil.copy(folder / "libQnnHtp.so", place / "libcdsprpc.so")
    return folder


def run(bundle, libraries, *options, folder=None, request=REQUEST, **settings):
    settings["LD_LIBRARY_PATH"] = f"{libraries}:{require_libraries()}"
    return subprocess.run(
        [build_runner(Compiler.of_host()), folder or bundle.path, *options],
        input=request,
        capture_output=True,
        text=True,
        env=os.environ | {name: str(value) for name, value in settings.items()},
    )


def tokens_of(done):
    return [*map(int, re.findall(r"(?m)^token (\d+)", done.stdout))]


def pythons_tokens(bundle):
    with Model(bundle, "emulator") as python:
        return python.generate(PROMPT, max_tokens=4).tokens


def brim_full(bundle, shim, count):
    """Sessions scaled to the model: this many binaries just fit, without the last one's buffers."""
    held = re.findall(r"which holds (\d+)", run(bundle, shim, request="").stderr)
    return {"SHIM_SESSION_BYTES": held[count - 1], "SHIM_SESSIONS": 8}


def check_every_rule(bundle, shim, sessions):
    done = run(bundle, shim, **sessions)
    assert "shim: broken" not in done.stderr
    assert "warning QNN" not in done.stdout
    assert tokens_of(done) == pythons_tokens(bundle)
    return re.findall(r"loaded into session (\d+)", done.stderr)


def test_a_shard_goes_to_the_next_session_if_its_buffers_would_not_fit(bundles, shim):
    bundle = bundles("sharded")
    sessions = brim_full(bundle, shim, 2)
    assert check_every_rule(bundle, shim, sessions) == ["0", "1"]
    assert (
        "refused a shared buffer (error 8003)" in run(bundle, shim, SHIM_DEAF=1, **sessions).stdout
    )
    alone = run(bundle, shim, **sessions | {"SHIM_SESSIONS": 1})
    assert "error qnn QNN cannot load model_2_of_2.bin (error 1002)" in alone.stdout


@pytest.mark.extended
def test_eleven_shards_load_into_several_sessions_by_every_rule(eleven_shards, shim):
    places = check_every_rule(eleven_shards, shim, brim_full(eleven_shards, shim, 4))
    assert len(places) == len(eleven_shards.manifest.binaries) == 11
    assert len(set(places)) > 2


@pytest.mark.extended
def test_shards_share_one_spill_fill_buffer(bundles, shim, tmp_path):
    bundles("sharded")
    cramped = {"context": 2048, "chunk": 128, "vtcm": 1, "max_shard_size": "60kB"}
    bundle = npuc.compile(bundles.model, tmp_path / "bundle", **ON_NPU | cramped)
    done = run(bundle, shim, request="")
    assert len(re.findall(r"spill-fill [1-9]\d+, shared", done.stderr)) == 2
    assert "shim: broken" not in done.stderr


@pytest.mark.extended
def test_conversations_take_turns_at_registered_memory(bundles, shim):
    done = subprocess.run(
        [build_program(Compiler.of_host(), HERE / "opener.c", "opener"), bundles("sharded").path],
        capture_output=True,
        text=True,
        env=os.environ | {"LD_LIBRARY_PATH": f"{shim}:{require_libraries()}"},
    )
    assert "shim: broken" not in done.stderr
    with Model(bundles("sharded"), "emulator") as alone:
        expected = " ".join(map(str, alone.generate([72, 105], max_tokens=3).tokens))
    assert f"tokens {expected}" in done.stdout.splitlines()


def test_ordinary_buffers_serve_if_qnn_takes_no_shared_ones(bundles, shim):
    done = run(bundles("sharded"), shim / "memory-only")
    assert "fact performance_mode yes" in done.stdout
    assert "warning QNN refused the options that save its memory" in done.stdout
    assert "warning QNN refused a shared buffer" in done.stdout
    assert tokens_of(done) == pythons_tokens(bundles("sharded"))


def test_decode_and_verify_read_the_cache_at_one_length(bundles):
    steps = bundles("hybrid").manifest.steps
    assert {step.kind: step.past for step in steps} == {"prefill": 48, "decode": 63, "verify": 63}


def test_a_file_is_checked_once_and_again_when_it_changes(bundles, tmp_path):
    bundle, receipts = bundles("hybrid"), tmp_path / "receipts"
    folder = shutil.copytree(bundle.path, tmp_path / "bundle")
    binary = folder / bundle.manifest.binaries[0]
    receipts.mkdir()

    def start():
        return run(bundle, tmp_path, "--receipts", receipts, folder=folder).stdout

    time.sleep(max(0, binary.stat().st_ctime + 3.1 - time.time()))
    assert start().endswith("done\n")
    (receipt,) = receipts.iterdir()
    os.utime(receipt, (0, 0))
    assert start().endswith("done\n")
    assert receipt.stat().st_mtime == 0, "each check writes its receipt anew"

    before, contents = binary.stat(), binary.read_bytes()
    binary.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))
    os.utime(binary, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "does not match its checksum" in start()
