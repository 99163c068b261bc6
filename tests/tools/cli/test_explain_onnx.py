"""ONNX files: one error for one cause, a reason for each refusal, repairs, and import as IR."""

import attrs
import numpy as np
import onnx
import onnx.parser
import pytest
from numpy.random import RandomState
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from npuc.dialects.qnn.builder import make_node
from npuc.dialects.qnn.shapes import malformation
from npuc.importers.onnx import attributes, dequantizing, files, formulas
from npuc.importers.onnx.units import units_of
from npuc.importers.onnx.writer import names_in, replace_nodes
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.explain.probing import probed_cause
from npuc.tools.explain.onnx_movement import sample_inputs
from tests.commands import npuc, refusal, succeeds
from tests.targets.htp.graphs import output, tensor
from tests.tools.cli.test_explain import answer, saved

SOC = ("--soc", "SM8550")


def written(folder, text, **constants):
    head = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> graph '
    model = onnx.parser.parse_model(head + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    onnx.save(model, path := folder / "model.onnx")
    return path


def errors(document):
    return [each for each in document["diagnostics"] if each["severity"] == "error"]


def floats(*shape):
    return RandomState(len(shape)).standard_normal(shape).astype(np.float32)


def codes(*shape):
    return RandomState(len(shape)).randint(0, 256, shape).astype(np.uint8)


OPEN = """(float[4] x) => (float[?] y) <float zero = {0}, float one = {1}> {
    [total] total = ReduceSum <keepdims = 0> (x)
    [frames] frames = Range(zero, total, one)
    [measure] size = Shape(frames)
    [fill] filler = ConstantOfShape(size)
    [erf] bent = Erf(frames)
    [add] y = Add(bent, filler)
}"""
TABLE = """(int64[1, 4] x) => (float[1, 4, 16] y) <float s = {0.01}, uint8 z = {130}> {
    [lookup] rows = Gather(table, x)
    [real] e = DequantizeLinear(rows, s, z)
    [last] y = Relu(e)
}"""


@pytest.mark.parametrize("flags", [["--offline"], pytest.param([], marks=pytest.mark.extended)])
def test_an_open_size_is_one_error(tmp_path, flags):
    document = answer(path := written(tmp_path, OPEN), *SOC, *flags)
    (only,) = errors(document)
    assert (only["code"], only["op"]) == ("H006", "frames")
    assert any("4 more nodes" in note for note in only["notes"])
    assert set(document["on_cpu"]) == {"frames", "measure", "fill", "erf", "add"}
    assert "frames" in refusal("import", path)


@pytest.mark.extended
def test_varying_a_node_shows_why_it_is_refused(tmp_path):
    text = """(float[2, 4] x, double[2, 4] wide, float[1, 2, 4, 4, 4] cube)
        => (float[2, 4] y, double[2] z, float[1, 2, 2, 2, 2] pooled) <int64[1] axes = {1}> {
        [norm] y = LpNormalization <p = 1> (x)
        [sum] z = ReduceLogSumExp <keepdims = 0> (wide, axes)
        [pool] pooled = MaxPool <kernel_shape = [2, 2, 2], dilations = [2, 2, 2]> (cube)
    }"""
    found = {each["op"]: each for each in errors(answer(written(tmp_path, text), *SOC))}
    assert "`p` = 1" in found["norm"]["message"]
    assert "float64" in found["sum"]["message"]
    assert "`dilations`" in found["pool"]["message"]
    assert "5 axes" in found["pool"]["message"]
    # `sum` has no repair, so --fix would write nothing.
    assert not any("--fix" in line for each in found.values() for line in each["help"])
    assert any("once the other errors" in note for note in found["norm"]["notes"])


@pytest.mark.parametrize("flags", [["--offline"], pytest.param([], marks=pytest.mark.extended)])
def test_the_repair_that_is_offered_is_made(tmp_path, flags):
    words = (written(tmp_path, TABLE, table=codes(50, 16)), *SOC, *flags)
    (only,) = errors(answer(*words))
    assert "can dequantize the table before the Gather (exact)" in only["help"][-1]
    fixed = answer(*words, "--fix", "-o", tmp_path / "fixed.onnx")
    assert fixed["ok"]
    assert fixed["moved"]["y"]["largest"] == 0


def test_a_list_parameter_is_varied_with_the_shape_that_it_implies():
    window = {"filter_size": [2, 2], "stride": [2, 2], "pad_amount": [[0, 0], [0, 0]]}
    x, y = tensor("x", "u8", (1, 4, 4, 8)), output("u8", (1, 2, 2, 8))
    cause = probed_cause(
        make_node("PoolMax2d", [x], y, **window),
        lambda node: node.param("stride") == [1, 1] and not malformation(node),
    )
    assert cause.headline == "PoolMax2d is refused for `stride` = [2, 2]"


def test_a_qnn_graph_is_offered_no_repair_that_would_not_be_written(tmp_path):
    x = tensor("x", "u16", (2, 8))
    silu = make_node("SiLU", [x], output("u16", x.dims))
    wide = tensor("wide", "u8", (2,) * 6)
    stuck = make_node("Relu", [wide], attrs.evolve(output("u8", wide.dims), name="other"))
    for nodes, is_offered in ([silu], True), ([silu, stuck], False):
        found = errors(answer(saved(tmp_path / "graph.json", *nodes), *SOC, "--offline"))
        assert any("--fix" in line for each in found for line in each["help"]) == is_offered


def test_ops_that_one_optimizer_fused_are_one_error(tmp_path):
    text = """(float[1, 4, 8] x) => (float[1, 4, 8] y) {
        [gelu] a = com.microsoft.FastGelu(x)
        [norm] y = com.microsoft.SkipLayerNormalization(a, x, gamma, gamma)
    }"""
    words = (written(tmp_path, text, gamma=floats(8)), *SOC, "--offline")
    (only,) = errors(answer(*words))
    assert only["message"].endswith("has no FastGelu or SkipLayerNormalization")
    assert answer(*words, "--fix", "-o", tmp_path / "fixed.onnx")["moved"]["y"]["relative"] < 1e-3


POOL = "kernel_shape = [2, 3], dilations = [2, 1], strides = [2, 2], pads = [1, 0, 1, 1]"
DYNAMIC = """q, s, z = DynamicQuantizeLinear(x) sums = {} f = Cast <to = 1> (sums)
    both = Mul(s, ws) y = Mul(f, both)"""
REWRITTEN = [
    ("y = Reshape <allowzero = 1> (x, to)", {"to": [6, -1]}),
    ("r = Round(x) y = ArgMax <axis = 2, keepdims = 0, select_last_index = 1> (r)", {}),
    ("y = CumSum <exclusive = 1, reverse = 1> (x, axis)", {"axis": -2}),
    ('y = Pad <mode = "wrap"> (x, pads, "", axes)', {"pads": [1, 2, 3, 0], "axes": [-1, 1]}),
    ("y = Pad(x, pads)", {"pads": [0, 0, -1, 2, 0, 0, 1, -2]}),
    (f"y = MaxPool <{POOL}, ceil_mode = 1> (x)", {}),
    (f"y = AveragePool <{POOL}> (x)", {}),
    (f"y = AveragePool <{POOL}, count_include_pad = 1, ceil_mode = 1> (x)", {}),
    ("y, unread = MaxPool <kernel_shape = [2, 2]> (x)", {}),
    ("y = LpNormalization <p = 1, axis = 1> (x)", {}),
    ("y = Mod <fmod = 1> (x, by)", {"by": np.float32(-0.7)}),
    ('y = Einsum <equation = "...ij,kjl->k...i"> (x, w)', {"w": floats(4, 6, 2)}),
    ('y = Einsum <equation = "bhij,bhkj->bhik"> (x, x)', {}),
    ('y = Einsum <equation = "abcd->db"> (x)', {}),
    ("y = Expand(x, to)", {"to": [3, 1, 1, 1, 1]}),
    ("y = BatchNormalization(x, g, g, g, v)", {"g": floats(3), "v": 1 + floats(3) ** 2}),
    (
        DYNAMIC.format("MatMulInteger(q, w, z, wz)"),
        {"w": codes(6, 4), "wz": codes(4), "ws": floats(4) / 100},
    ),
    (
        DYNAMIC.format("ConvInteger <strides = [2, 1]> (q, w, z)"),
        {"w": codes(4, 3, 2, 2), "ws": np.float32(0.01)},
    ),
    (
        "w = DequantizeLinear <axis = 0, block_size = 3> (c, s) y = MatMul(x, w)",
        {"c": codes(6, 4), "s": floats(2, 4)},
    ),
    (
        "y = com.microsoft.MatMulNBits <K = 6, N = 4, bits = 4, block_size = 16> (x, c, s)",
        {"c": codes(4, 1, 8), "s": floats(4)},
    ),
    (
        "at = ArgMax(x) rows = Gather(c, at) y = DequantizeLinear <axis = -1> (rows, s)",
        {"c": codes(2, 4), "s": floats(4)},
    ),
    (
        "at = ArgMax(x) r = Gather(c, at) f = Flatten(r) y = DequantizeLinear(f, s)",
        {"c": codes(2, 4), "s": np.float32(0.1)},
    ),
]


@pytest.mark.parametrize(("body", "constants"), REWRITTEN)
def test_each_rewrite_keeps_the_result(tmp_path, body, constants):
    path = written(tmp_path, f"(float[2, 3, 5, 6] x) => (y) {{ {body} }}", **constants)
    feeds, count = {"x": floats(2, 3, 5, 6)}, 0
    (expected,) = files.cpu_session(path).run(None, feeds)
    model = files.simplified(files.read_model(path, {}), tmp_path, path)
    makers = (attributes.ways, formulas.ways, dequantizing.of_moves, dequantizing.to_floats)
    for unit in units_of(model):
        for way in (way for ways in makers for way in ways(unit)):
            if writer := way.written(unit, names_in(model)):
                changed = onnx.ModelProto.FromString(model.SerializeToString())
                replace_nodes(changed, {writer: way.replaced})
                (found,) = files.cpu_session(changed.SerializeToString()).run(None, feeds)
                room = np.abs(expected).max() * (0.01 if "Dynamic" in body else 1e-5)
                np.testing.assert_allclose(found, expected, atol=room, strict=True)
                count += 1
    assert count


NETWORK = """(float[batch, 3, 8, 8] x) => (float[batch, 5] y)
    <float s = {0.05}, uint8 z = {128}, float ws = {0.005}> {
    [stem] a = Conv <pads = [1, 1, 1, 1]> (x, filter)
    [norm] b = BatchNormalization(a, gamma, gamma, gamma, variance)
    [leak] l = LeakyRelu(b)
    [inlined] c = Mish(l)
    [pool] d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
    [flat] e = Flatten(d)
    q = QuantizeLinear(e, s, z)
    f = DequantizeLinear(q, s, z)
    w = DequantizeLinear(stored, ws, z)
    [head] g = MatMul(f, w)
    r = QuantizeLinear(g, s, z)
    y = DequantizeLinear(r, s, z)
}"""


def test_an_imported_file_gives_onnxs_results_on_the_emulator(tmp_path):
    weights = {"filter": floats(4, 3, 3, 3) / 5, "gamma": floats(4) / 2, "stored": codes(64, 5)}
    path = written(tmp_path, NETWORK, variance=1 + floats(4) ** 2, **weights)
    assert "--dim batch=" in refusal("import", path)
    succeeds("import", path, "--dim", "batch=2", "-o", ir := tmp_path / "model.mlir")
    assert ir.read_text().count("qnn.transpose") == 2
    succeeds("emit", ir, *SOC, "-o", tmp_path / "bundle")
    feeds = sample_inputs(files.read_model(path, {"batch": 2}), None)
    with Backend("SM8550") as backend:
        backend.load(tmp_path / "bundle" / "model.bin")
        found = backend.run("model", feeds)["y"]
    (expected,) = ReferenceEvaluator(str(path)).run(None, feeds)
    assert np.abs(expected).max() > 1
    np.testing.assert_allclose(found, expected, atol=0.101)


def test_what_the_backend_computes_wrongly_is_not_imported_as_its_own(tmp_path):
    text = """(float[1, 1, 4, 4] x, float[1, 1, 3, 3] w) => (float[1, 1, 10, 10] y) {
        y = ConvTranspose <strides = [2, 2], output_padding = [1, 1]> (x, w)
    }"""
    assert "cannot write this ConvTranspose" in refusal("import", written(tmp_path, text))


def test_an_op_with_no_qnn_form_is_kept_for_a_plugin(tmp_path):
    path = written(tmp_path, "(float[2, 3, 3] x) => (float[2] y) { [mine] y = Det(x) }")
    result = npuc("import", path)
    assert 'qnn.op "Det"' in result.out
    assert "npuc import" in refusal("compile", path, *SOC, "-o", tmp_path / "bundle")
    assert "Det" in result.err
