"""`explain` and `inspect` on other tools' files: ONNX, converters' JSON, and containers."""

import json
import os
import struct
import zipfile

import attrs
import flatbuffers
import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers
from onnx import TensorProto, helper, numpy_helper

from npuc.dialects.qnn.builder import make_node as node
from npuc.targets.htp import provider
from npuc.targets.htp.backend import Backend
from npuc.targets.socs import find_soc
from tests.commands import files_of, npuc, refusal, start_npuc, succeeds
from tests.targets.htp.graphs import graph, output, tensor
from tests.tools.cli.test_explain import answer, saved


def write_onnx(path, nodes, constants, shapes, external=False):
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in zip("xy", shapes, strict=True)
    )
    values = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    body = helper.make_graph(nodes, "graph", [x], [y], values)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(model, path, save_as_external_data=external, location="weights.data")
    return path


def write_wide(path, external=False):
    """A product with 16-bit weights, and a Sigmoid, in QDQ form. Its batch is open."""
    codes = np.random.RandomState(0).randint(-30000, 30000, (64, 32)).astype(np.int16)
    constants, nodes = {"w.codes": codes}, []

    def quantized(name, peak, zero, source=None):
        constants.update({f"{name}.scale": np.float32(peak / 2**15), f"{name}.zero": zero})
        encoding = [f"{name}.scale", f"{name}.zero"]
        if source:
            nodes.append(helper.make_node("QuantizeLinear", [source, *encoding], [f"{name}.codes"]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{name}.codes", *encoding], [name]))
        return name

    operands = [quantized("a", 4, np.uint16(2**15), "x"), quantized("w", 0.2, np.int16(0))]
    nodes.append(helper.make_node("MatMul", operands, ["product"], "my/projection"))
    product = quantized("b", 8, np.uint16(2**15), "product")
    nodes.append(helper.make_node("Sigmoid", [product], ["squashed"], "my/sigmoid"))
    quantized("y", 0.5, np.uint16(0), "squashed")
    return write_onnx(path, nodes, constants, (["batch", 64], ["batch", 32]), external)


def errors(document):
    return [(d["code"], d["op"]) for d in document["diagnostics"] if d["severity"] == "error"]


@pytest.mark.parametrize("flags", [["--offline"], []])
def test_the_users_own_node_is_named(tmp_path, flags):
    words = (write_wide(tmp_path / "model.onnx"), "--dim", "batch=8", *flags)
    refused = answer(*words, "--soc", "SM8450")
    assert errors(refused) == [("H012", "my/projection")]
    assert refused["on_cpu"] == ["my/projection"]
    assert answer(*words, "--soc", "SM8650")["ok"]


@pytest.mark.parametrize("external", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_the_provider_takes_a_repaired_file_whole(tmp_path, external):
    source, fixed = write_wide(tmp_path / "model.onnx", external), tmp_path / "fixed.onnx"
    words = ("--soc", "SM8450", "--dim", "x=8x64", "--offline", "--fix", "-o", fixed)
    assert 0 < answer(source, *words)["moved"]["y"]["relative"] < 0.01
    assert provider.ask_provider(fixed, find_soc("SM8450"), tmp_path).ok


def test_a_repair_never_replaces_another_models_weights(tmp_path):
    model = onnx.load(write_wide(tmp_path / "model.onnx"))
    onnx.save(
        model, tmp_path / "model.onnx", save_as_external_data=True, location="model.onnx.data"
    )
    original = (tmp_path / "model.onnx").rename(tmp_path / "original.onnx")
    before = files_of(tmp_path)
    words = (
        "--soc",
        "SM8450",
        "--dim",
        "x=8x64",
        "--offline",
        "--fix",
        "-o",
        tmp_path / "model.onnx",
    )
    for _ in range(2):
        assert answer(original, *words)["moved"]["y"]["relative"] < 0.01
    after = files_of(tmp_path)
    assert before.items() < after.items()
    assert after.keys() - before.keys() == {"model.onnx", "model.onnx.2.data"}


@pytest.mark.extended
def test_no_dependency_starts_its_telemetry(tmp_path):
    """ONNX Runtime's leaves a device id and a queue of events in the home folder."""
    (home := tmp_path / "home").mkdir()
    bare = {"HOME": str(home), "PATH": os.environ["PATH"], "NPUC_CACHE": str(tmp_path / "cache")}
    prelude = "import npuc, huggingface_hub.constants as hub; assert hub.HF_HUB_DISABLE_TELEMETRY"
    words = (write_wide(tmp_path / "model.onnx"), "--soc", "SM8650", "--dim", "batch=8")
    with start_npuc("explain", *words, prelude=prelude, env=bare) as process:
        assert "this lowers" in process.communicate()[0]
    assert files_of(home) == {}


def test_an_op_that_only_the_cpu_has_is_not_written(tmp_path):
    nodes = [helper.make_node("Det", ["x"], ["y"], "my/det")]
    source = write_onnx(tmp_path / "model.onnx", nodes, {}, ([2, 3, 3], [2]))
    result = npuc("explain", source, "--soc", "SM8650", "--fix", "-o", tmp_path / "fixed.onnx")
    assert result.status == 1
    for words in ("my/det", "fall back to the CPU", "in the export"):
        assert words in result.out
    assert not (tmp_path / "fixed.onnx").exists()


def test_bad_onnx_is_refused_with_the_way_out(tmp_path):
    source, words = write_wide(tmp_path / "model.onnx", external=True), ("--soc", "SM8450")
    assert "--dim batch=" in refusal("explain", source, *words)
    assert "NAME=SIZE" in refusal("explain", source, *words, "--dim", "batch=0")
    words += ("--dim", "batch=1")
    assert "is the input" in refusal("explain", source, *words, "--fix", "-o", source)
    (tmp_path / "weights.data").unlink()
    assert "weights.data" in refusal("explain", source, *words)
    source.write_bytes(source.read_bytes()[:200])
    assert "model.onnx" in refusal("explain", source, *words)


@pytest.mark.parametrize(
    ("own", "theirs", "operation"),
    [("ElementWiseMultiply", "Eltwise_Binary", 13), ("Relu", "Neuron", 4)],
)
def test_a_converters_names_and_strings_are_read(tmp_path, own, theirs, operation):
    operands = [tensor(name, "u8", (1, 4, 4, 8)) for name in "ab"[: 1 + (operation == 13)]]
    path = saved(tmp_path / "model_net.json", node(own, operands, output("u8", (1, 4, 4, 8))))
    document = json.loads(path.read_text())
    (only,) = document["graph"]["nodes"].values()
    strings = {"packageName": {"1544": "qti.aisw"}}
    only |= {"type": theirs, "scalar_params": {"operation": {"306": operation}, **strings}}
    path.write_text(json.dumps(document))
    assert answer(path, "--soc", "SM8650")["ok"]


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("binary") / "relu.bin", tensor("x", "u8", (1, 8))
    with Backend("SM8650") as backend:
        backend.compile([graph(node("Relu", [x], output("u8", x.dims)))], path)
    return path.read_bytes()


def compiled_onnx(folder, binary, embedded=True):
    (folder / "beside.bin").write_bytes(binary)
    held = {"embed_mode": int(embedded), "ep_cache_context": binary if embedded else "beside.bin"}
    context = helper.make_node("EPContext", ["x"], ["y"], "all", domain="com.microsoft", **held)
    return write_onnx(folder / "model_ctx.onnx", [context], {}, ([1, 8], [1, 8]))


def flat_builder():
    build = flatbuffers.Builder()

    def table(fields, numbers=()):
        build.StartObject(8)
        for number, offset in fields.items():
            build.PrependUOffsetTRelativeSlot(number, offset, 0)
        for number, value in numbers:
            build.PrependUint64Slot(number, value, 0)
        return build.EndObject()

    def listed(offset):
        build.StartVector(4, 1, 4)
        build.PrependUOffsetTRelative(offset)
        return build.EndVector()

    return build, table, listed


def litert_model(folder, binary):
    """One DISPATCH_OP, whose binary follows the flatbuffer."""
    build, table, listed = flat_builder()
    where = {"bytecode_offset": 1024, "bytecode_size": len(binary), "name": "qnn_partition_0"}
    op = table({5: build.CreateByteVector(flexbuffers.Dumps(where))})
    code, graph = table({1: build.CreateString("DISPATCH_OP")}), table({3: listed(op)})
    build.Finish(table({1: listed(code), 2: listed(graph)}), b"TFL3")
    (path := folder / "model.tflite").write_bytes(build.Output().ljust(1024, b"\0") + binary)
    return path


def litert_lm_model(folder, binary):
    build, table, listed = flat_builder()
    model = litert_model(folder, binary).read_bytes()
    section = table({}, [(1, 16384), (2, 16384 + len(model)), (3, 3)])
    build.Finish(table({1: table({0: listed(section)})}))
    head = struct.pack("<8s3I4xQ", b"LITERTLM", 1, 0, 0, 32 + len(build.Output())) + build.Output()
    (path := folder / "model.litertlm").write_bytes(head.ljust(16384, b"\0") + model)
    return path


def executorch_program(folder, binary):
    """With the fields of ExecuTorch's `program.fbs` that lead to one inline delegate."""
    build, table, listed = flat_builder()
    payload = struct.pack("<IqQ", 0x5678ABCD, 1, len(binary)) + binary
    data = table({0: build.CreateByteVector(payload)})
    delegate = table({0: build.CreateString("QnnBackend"), 1: table({})})
    plan = table({0: build.CreateString("forward"), 7: listed(delegate)})
    build.Finish(table({1: listed(plan), 3: listed(data)}), b"ET12")
    (path := folder / "model.pte").write_bytes(build.Output())
    return path


@pytest.mark.parametrize(
    "wrap",
    [
        compiled_onnx,
        lambda *given: compiled_onnx(*given, False),
        executorch_program,
        litert_model,
        litert_lm_model,
    ],
)
def test_a_binary_is_read_inside_its_container(tmp_path, binary, wrap):
    path = wrap(tmp_path, binary)
    assert "SM8650" in succeeds("inspect", path, "--soc", "SM8650").out
    assert [code for code, _ in errors(answer(path, "--soc", "SM8450"))] == ["H070"]
    path.write_bytes(path.read_bytes()[:-40])
    assert path.name in refusal("inspect", path)


def test_a_binary_that_records_no_chip_is_not_promised_to_load(tmp_path, binary, monkeypatch):
    (path := tmp_path / "old.bin").write_bytes(binary)
    read = Backend.read_metadata
    # Older SDKs left these out, and this one cannot be made to.
    forgetful = lambda *given: attrs.evolve(read(*given), soc_model=None, arch=None)  # noqa: E731
    monkeypatch.setattr(Backend, "read_metadata", forgetful)
    for command in ("inspect", "explain"):
        assert "may or may not load" in succeeds(command, path, "--soc", "SM8650").out
    assert answer(path, "--soc", "SM8650")["ok"] is None


def test_other_files_are_told_the_way_on(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.dlc", "w") as archive:
        archive.writestr("model", "")
    build, table, _ = flat_builder()
    build.Finish(table({}), b"TFL3")
    (tmp_path / "model.tflite").write_bytes(build.Output())
    (tmp_path / "info.json").write_text('{"info": {"backendId": 6}}')
    ways = {"model.dlc": "--dlc_path", "model.tflite": "tf2onnx", "info.json": "npuc inspect"}
    for name, way in ways.items():
        for command in ("explain", "inspect"):
            assert way in refusal(command, tmp_path / name, "--soc", "SM8650")
