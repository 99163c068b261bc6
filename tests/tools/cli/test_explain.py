import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialects.qnn import json_format
from npuc.dialects.qnn.builder import make_node as node
from npuc.targets.htp.backend import Backend
from npuc.targets.socs import SOCS, SURVEYED
from npuc.tools.explain.explaining import explain
from survey.agreement import random_graphs
from tests.checkpoints import PlainModel, write_checkpoint
from tests.commands import SMALL, npuc, refusal, succeeds
from tests.targets.htp.graphs import graph, inner, output, tensor

DUMPS = sorted((Path(__file__).parents[2] / "passes/model/onnxruntime").glob("*.json"))


def saved(path, *nodes):
    json_format.save_graph(graph(*nodes), path)
    return path


def answer(*words):
    result = npuc("explain", *words, "--format", "json")
    document = json.loads(result.out)
    assert result.status == (document["ok"] is False)
    return document


@pytest.fixture
def wide_keys(tmp_path):
    """Three heads of 16-bit scores, and a Softmax over the wrong axis."""
    keys, x = tensor("k", "u16", (64, 32)), tensor("x", "u16", (8, 32))
    heads = [
        node("MatMul", [tensor(f"q{i}", "u16", (8, 64)), keys], output("u16", (8, 32), f"y{i}"))
        for i in range(3)
    ]
    softmax = node("Softmax", [x], output("u16", x.dims, "z", peak=0.5, offset=0), axis=0)
    return saved(tmp_path / "graph.json", *heads, softmax)


def test_every_fault_is_given_at_once_and_repeats_are_folded(wide_keys):
    result = npuc("explain", wide_keys, "--soc", "Snapdragon 8 Gen 1", "--offline")
    assert result.status == 1
    for words in ("error[H012]", "and 2 more", "^^", "HTP v73 or later", "--fix", "error[H031]"):
        assert words in result.out
    assert result.out.count("error[") == 2


@pytest.mark.parametrize("suffix", [".json", ".mlir"])
def test_a_fixed_graph_lowers_and_keeps_its_io(wide_keys, tmp_path, suffix):
    fixed, as_json = tmp_path / f"fixed{suffix}", tmp_path / "again.json"
    succeeds("explain", wide_keys, "--soc", "v69", "--offline", "--fix", "-o", fixed)
    succeeds("explain", fixed, "--soc", "v69", "--offline", "--fix", "-o", as_json)
    before, after = json_format.read_graph(wide_keys), json_format.read_graph(as_json)
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    with Backend("SM8450") as backend:
        assert (backend.check(before).ok, backend.check(after).ok) == (False, True)


def test_nothing_is_written_while_an_error_remains(tmp_path):
    x = tensor("x", "f16", (8, 8))
    path = saved(tmp_path / "half.json", node("ElementWiseAdd", [x, x], output("f16", x.dims)))
    flags = ("--soc", "SM8635", "--offline", "--fix", "-o", tmp_path / "fixed.json")
    assert "was not written" in refusal("explain", path, *flags, status=1)
    assert not (tmp_path / "fixed.json").exists()


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from(SOCS))
def test_any_graph_on_any_soc_gets_an_answer(tmp_path_factory, seed, soc):
    path, fixed = (tmp_path_factory.getbasetemp() / f"{name}.json" for name in ("any", "fixed"))
    json_format.save_graph(next(random_graphs(None, seed, "any")), path)
    before, after = (explain(path, soc, offline=True, fix=fix) for fix in (None, fixed))
    assert (before.ok is False) == any(each.severity == "error" for each in before.diagnostics)
    assert after.ok is False or explain(fixed, soc, offline=True).ok is not False


def test_a_log_is_read_as_it_was_saved(tmp_path):
    lines = (
        b"\xef\xbb\xbfcaf\xe9\r\n<E> Request feature vtcm size with value 8388608 unsupported\r\n"
    )
    (tmp_path / "run.log").write_bytes(lines)
    assert [each["code"] for each in answer(tmp_path / "run.log")["diagnostics"]] == ["H071"]
    assert "H071" in npuc("doctor", "--log", tmp_path / "run.log").out


def test_the_table_of_socs(wide_keys):
    ops = answer(wide_keys, "--soc", "all")["ops"]
    assert [ops["MatMul u16"][soc] for soc in ("SM8450", "SM8550")] == ["H012*", "ok"]
    assert "SM8450, QCS8450, SM8475" in npuc("explain", wide_keys, "--soc", "all").out


def test_an_op_with_no_rule_is_never_called_fine(tmp_path):
    x = tensor("x", "u16", (8, 64))
    path = saved(tmp_path / "g.json", node("Nv12ToRgb", [x], output("u16", (1, 8, 64))))
    assert answer(path, "--soc", "8gen3", "--offline")["ok"] is None


def test_a_failure_in_finalize_is_reduced(tmp_path):
    dims = (1, 1, 32, 64)
    x, active, turned = tensor("x", "u16", dims), inner("a", "u16", dims), inner("h", "u16", dims)
    scores, keys = inner("s", "u16", (1, 1, 32, 32)), tensor("k", "u8", (1, 1, 64, 32))
    path = saved(
        tmp_path / "g.json",
        node("Gelu", [x], active),
        node("HadamardTransform", [active], turned, scale=1.0),
        node("MatMul", [turned, keys], scores),
        node("Gelu", [scores], output("u16", scores.dims)),
    )
    (mine := tmp_path / "graph.SM8650.reduced.mlir").write_text("// edited")
    (reduced,) = answer(path, "--soc", "SM8650", "--reduced", tmp_path)["reduced"]
    assert (mine.read_text(), Path(reduced["ir"]).name) == (
        "// edited",
        "graph.SM8650.reduced.2.mlir",
    )
    small = json_format.read_graph(Path(reduced["json"]))
    assert [each.type for each in small.nodes] == ["HadamardTransform", "MatMul"]
    assert answer(reduced["ir"], "--soc", "SM8650", "--offline")["ok"] is False


@pytest.mark.parametrize("dump", DUMPS, ids=lambda path: path.stem)
def test_onnx_runtimes_dumps_are_written_back_whole(dump, tmp_path):
    flags = ("--soc", "SM8650", "--offline", "--fix", "-o")
    succeeds("explain", dump, *flags, tmp_path / "graph.mlir")
    succeeds("explain", tmp_path / "graph.mlir", *flags, tmp_path / "graph.json")
    assert json.loads((tmp_path / "graph.json").read_bytes()) == json.loads(dump.read_bytes())


def test_a_model_is_explained_with_the_flag_to_change(small_model):
    result = succeeds("explain", small_model, "--soc", "SM8450", "--kv-bits", "16", "--offline")
    assert "model.layers.0.self_attn" in result.out
    assert "--kv-bits 8" in result.out


def test_a_bundle_is_explained_for_another_soc(small_bundle):
    assert answer(small_bundle, "--soc", "SM8750", "--offline")["ok"] is True


def test_bad_input(wide_keys, tmp_path):
    assert "## H012" in succeeds("explain", "h012").out
    assert "did you mean" in refusal("explain", "H013")
    assert "--soc" in refusal("explain", wide_keys)
    assert "SM8650" in refusal("explain", wide_keys, "--soc", "SN8650")
    (cut := tmp_path / "cut.json").write_bytes(wide_keys.read_bytes()[:200])
    assert "cut.json" in refusal("explain", cut, "--soc", "v75")


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", num_hidden_layers=1)
    return model, *PlainModel(model).clear_prompt(steps=4)


@pytest.mark.extended
@pytest.mark.parametrize("soc", SURVEYED)
def test_one_command_gives_the_right_tokens_on_every_soc(soc, qwen3):
    model, prompt, expected = qwen3
    flags = ("--raw", "--prompt", prompt, "--max-tokens", len(expected), "--format", "json")
    result = npuc("run", model, "--soc", soc, *SMALL[2:], "--on", "emulator", *flags)
    assert result.json["tokens"] == expected


def test_inspect_says_where_a_binary_loads(small_bundle, tmp_path):
    binary = shutil.copy(next(small_bundle.glob("*.bin")), tmp_path / "other.bin")
    found = npuc("inspect", binary, "--soc", "SM8650", "--format", "json").json
    assert (found["soc"], found["htp_version"], found["vtcm_mb"]) == ("SM8650", 75, 8)
    inputs = [each["name"] for each in found["binaries"][0]["graphs"][0]["inputs"]]
    assert "input_ids" in inputs
    for path in (binary, small_bundle):
        result = npuc("inspect", path, "--soc", "SM8550")
        assert (result.status, "error[H070]" in result.out) == (1, True)


def test_inspect_weighs_vtcm(tmp_path):
    x = tensor("x", "u16", (8, 64))
    for soc in ("SM8550", "SM8635"):
        with Backend(soc) as backend:
            relu = graph(node("Relu", [x], output("u16", x.dims)))
            backend.compile([relu], tmp_path / f"{soc}.bin")
    assert "error[H071]" in npuc("inspect", tmp_path / "SM8550.bin", "--soc", "SM8635").out
    succeeds("inspect", tmp_path / "SM8635.bin", "--soc", "SM8550")


def test_inspect_refuses_what_is_no_binary(small_bundle, tmp_path):
    whole = next(small_bundle.glob("*.bin")).read_bytes()
    for name, contents in (("empty", b""), ("text", b"hello " * 99), ("cut", whole[:5000])):
        (path := tmp_path / f"{name}.bin").write_bytes(contents)
        assert path.name in refusal("inspect", path)
