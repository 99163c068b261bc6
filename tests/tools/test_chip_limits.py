"""Defaults are what a chip is documented to run, and asking for more gets a warning."""

import json

import pytest

import npuc
from benchmarks.random_checkpoints import SHAPES
from npuc.targets.bundle.manifest import Bundle
from npuc.targets.cpu.build import Compiler
from npuc.targets.htp import versions
from npuc.targets.htp.backend import read_metadata
from npuc.targets.htp.library import require_libraries
from npuc.targets.htp.limits import count_sessions
from npuc.tools.running.model import Model
from tests.commands import refusal, succeeds

PROMPT = list(b"a rose is a rose is a")
ON_V69 = {"soc": "SM8450", "context": 32, "chunk": 8, "gate": False, "calibration_tokens": 64}
TINY = ("--context=32", "--chunk=8", "--no-extra-graphs", "--no-gate", "--calibration-tokens=64")


@pytest.fixture
def shape(tmp_path, monkeypatch):
    """A folder with only a real model's configuration, on a host with room to spare."""
    room = type("Room", (), {"free": 10**12, "total": 16 * 10**9})
    monkeypatch.setattr("shutil.disk_usage", lambda _: room)
    monkeypatch.setattr("psutil.virtual_memory", lambda: room)

    def write(name):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
        return tmp_path

    return write


def test_sessions_are_packed_as_in_qualcomms_example():
    assert count_sessions(int(gb * 1e9) for gb in (1.5, 1.5, 1, 1, 0.25)) == 2
    assert count_sessions([2 * 10**9] * 3) == 3


@pytest.mark.parametrize(
    ("name", "soc", "warning"),
    [
        ("llama-2-7b", "SM8450", "expect the bundle not to load"),
        ("llama-2-7b", "SM8650", "only some chips have more than one"),
        ("qwen1.5-1.8b", "SM8450", None),
    ],
)
def test_shards_are_added_up_against_a_session(shape, name, soc, warning):
    done = succeeds("compile", shape(name), "--soc", soc, "--dry-run", "--format=json")
    assert (done.json["sessions"] > 1) == bool(warning)
    assert warning in done.err if warning else not done.err


@pytest.mark.extended
def test_a_chip_that_cannot_share_weights_holds_them_once(shape):
    def copies(*flags):
        words = ("compile", shape("qwen3-0.6b"), "--dry-run", "--format=json", *flags)
        shards = succeeds(*words).json["shards"]
        return round(sum(s["binary"] for s in shards) / sum(s["weights"] for s in shards))

    assert copies("--soc=SM8450") == copies("--soc=SM8350") == copies("--soc=SM8650") == 1
    assert copies("--soc=SM8450", "--mode=npu-prefill") == 1
    assert copies("--soc=SM8450", "--no-one-graph") == 2


@pytest.fixture(scope="module")
def one(small_model, tmp_path_factory):
    return npuc.compile(small_model, tmp_path_factory.mktemp("one") / "b", one_graph=True, **ON_V69)


@pytest.mark.extended
def test_one_graph_gives_the_usual_tokens_up_to_the_contexts_end(one, small_model, tmp_path):
    usual = npuc.compile(small_model, tmp_path / "usual", extra_graphs=False, **ON_V69)
    (step,) = one.manifest.steps
    assert len(step.graphs(with_logits=False)) == len(step.graphs()) - 1
    with Model(usual) as expected, Model(one) as twin:
        reply = expected.generate(PROMPT)
        assert reply.stop == "context"
        for drafter in ("none", "retrieval"):
            assert twin.generate(PROMPT, speculate=drafter).tokens == reply.tokens


@pytest.mark.extended
def test_the_native_runner_needs_no_other_step(one):
    with Model(one, "emulator") as python, Model(one, "emulator", native=True) as native:
        tokens = python.generate(PROMPT).tokens
        assert native.generate(PROMPT, speculate="retrieval").tokens == tokens


def test_v68_gets_no_blocks_unless_they_are_named():
    for quant in ("w4a16",):
        for soc in ("SM8350", "SM8450"):
            pipeline = succeeds("compile", "--soc", soc, "--quant", quant, "--print-pipeline").out
            assert ("w4a16-pc" in pipeline) == (soc == "SM8350")
            assert "w4a16-b" not in pipeline


@pytest.mark.extended
def test_what_a_chip_is_not_documented_to_run_gets_a_warning(small_model, tmp_path):
    flags = ("--share-weights", "--quant=w4a16-b32", "--rounding=nearest", "--runtime=genie")
    said = succeeds("compile", small_model, "--soc=SM8350", *TINY, *flags, "-o", tmp_path / "b").err
    for feature in ("shared weights", "weights in blocks (LPBQ)", "Genie"):
        assert f"supports {feature} only from HTP" in said


def test_a_binary_asks_for_the_vtcm_that_was_named(small_model, tmp_path):
    done = succeeds("compile", small_model, "--soc=SM8650", *TINY, "--vtcm=2", "-o", tmp_path / "b")
    bundle = Bundle.open(tmp_path / "b")
    assert {graph.vtcm_mb for graph in read_metadata(bundle.path / "model.bin").graphs} == {2}
    assert bundle.manifest.vtcm_mb == 2
    assert f"needs QNN {bundle.manifest.sdk} or later" in done.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--vtcm=9"], "has 8 MB of VTCM"),
        (["--vtcm=0"], "at least 1"),
        (["--vtcm=2", "--mode=cpu"], "no use in --mode cpu"),
        (["--one-graph", "--runtime=genie"], "contradicts --runtime genie"),
    ],
)
def test_options_that_cannot_hold_are_refused(flags, cause):
    assert cause in refusal("compile", "--soc=SM8650", "--print-pipeline", *flags)


def test_an_sdk_that_lacks_its_cpp_runtime_is_refused_before_any_weight_is_read(
    shape, tmp_path, monkeypatch
):
    model, compiler, runtime = shape("qwen3-0.6b"), Compiler.of_host(), tmp_path / "runtime.so"
    (empty := tmp_path / "empty.c").write_text("int nothing;")
    compiler.write(runtime, "-shared", "-Wl,-soname,libc++.so.0", empty)
    compiler.write(tmp_path / "libQnnHtp.so", "-shared", "-Wl,--no-as-needed", empty, runtime)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert "apt install libc++1" in refusal("compile", model, "--soc=SM8650", "-o", tmp_path / "b")


def test_an_sdk_that_is_too_old_is_refused(shape, tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_SDK_ROOT", str(require_libraries()))
    monkeypatch.setattr(versions, "OLDEST_SDK", "2.100.0")
    said = refusal("compile", shape("qwen3-0.6b"), "--soc=SM8650", "-o", tmp_path / "b")
    assert "npuc needs 2.100.0 or later" in said
