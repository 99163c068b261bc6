"""Each repair, run before and after on the twin, and put to the vendor's backend."""

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialects.encodings import Blockwise, PerAxis, PerTensor
from npuc.dialects.qnn.builder import make_node as node
from npuc.dialects.qnn.graph import DataType, literal
from npuc.runtime.twin import run_graph
from npuc.targets.htp.explain.report import judge_for
from npuc.targets.htp.repair.graphs import repair
from npuc.targets.htp.repair.search import Planner
from npuc.targets.socs import find_soc
from tests.targets.htp.graphs import (
    constant,
    graph,
    inner,
    inputs_for,
    needs_backend,
    output,
    real,
    relative_error,
    tensor,
)

UNIT = PerTensor(2**-16, 0)
POINTWISE = {"stride": [1, 1], "pad_amount": [[0, 0], [0, 0]]}
X = tensor("x", "u16", (8, 64))
IMAGE = tensor("x", "u8", (1, 6, 6, 8))
LONG = 1 << 21


def product(right, op="MatMul", *bias, dims=(8, 32)):
    return [node(op, [X, right, *bias], output("u16", dims, peak=256))]


def biased():
    weight = constant("w", "u16", (32, 64))
    units = PerTensor(X.encoding.scale * weight.encoding.scale)
    codes = literal(np.arange(-16, 16) * 10**8, DataType.QS32)
    bias = attrs.evolve(constant("b", "s32", (32,), encoding=units), data=codes)
    return product(weight, "FullyConnected", bias)


def through_six_axes():
    six, turned = inner("a", "u8", (2, 3, 2, 4, 2, 5)), inner("b", "u8", (5, 2, 2, 4, 3, 2))
    return [
        node("Reshape", [tensor("x", "u8", (48, 10))], six),
        node("Transpose", [six], turned, perm=[5, 0, 4, 3, 1, 2]),
        node("Reshape", [turned], output("u8", (10, 48))),
    ]


def hadamard_then_product():
    turned, keys = inner("h", "u16", (1, 1, 32, 64), peak=16), tensor("k", "u8", (1, 1, 64, 32))
    return [
        node("HadamardTransform", [tensor("x", "u16", turned.dims)], turned, scale=1.0),
        node("MatMul", [turned, keys], output("u16", (1, 1, 32, 32), peak=256)),
    ]


def one(op, inputs, result, **params):
    return [node(op, inputs, result, **params)]


# The SoC, the nodes, words of the repair, and the largest error as a share of the result's peak.
CASES = {
    "narrow keys": ("SM8450", product(tensor("k", "u16", (64, 32))), "to u8", 0.02),
    "narrow weights": ("SM8450", biased(), "a scale for each channel", 0.02),
    "re-centre": (
        "SM8650",
        product(tensor("k", "u16", (64, 32), offset=-20000)),
        "re-centre",
        1e-3,
    ),
    "float constant": (
        "SM7325",
        one("ElementWiseAdd", [X, constant("c", "f32", (64,))], output("u16", X.dims, peak=8)),
        "to u16",
        1e-4,
    ),
    "boolean table": (
        "SM8650",
        one(
            "Gather",
            [tensor("m", "bool", (8, 8)), tensor("i", "i32", (2,))],
            output("bool", (2, 8)),
            axis=0,
        ),
        "table to u8",
        0,
    ),
    "LPBQ on floats": (
        "SM8650",
        one(
            "Conv2d",
            [
                tensor("x", "f16", (1, 1, 8, 64)),
                constant("w", "s8", (1, 1, 64, 32), encoding=Blockwise(3, 2)),
            ],
            output("f16", (1, 1, 8, 32)),
            **POINTWISE,
        ),
        "a scale for each channel",
        1e-3,
    ),
    "per-channel constant": (
        "SM8650",
        one(
            "Dequantize", [constant("w", "s8", (8, 8), encoding=PerAxis(0))], output("f32", (8, 8))
        ),
        "the constant",
        0,
    ),
    "per-channel input": (
        "SM8650",
        one(
            "Dequantize",
            [tensor("w", "s8", (16, 64), encoding=PerAxis(0))],
            output("f32", (16, 64)),
        ),
        "through a product",
        1e-3,
    ),
    "offset of a result": (
        "SM8650",
        one("Tile", [X], output("u16", (16, 64), peak=8, offset=-20000), multiples=[2, 1]),
        "convert the result",
        0,
    ),
    "range of Tanh": (
        "SM8650",
        one("Tanh", [X], output("u16", X.dims, offset=-9000)),
        "fixes",
        1e-3,
    ),
    "gamma": (
        "SM8650",
        one(
            "RmsNorm", [X, constant("g", "u16", (1, 64))], output("u16", X.dims, peak=16), axes=[1]
        ),
        "one axis",
        0,
    ),
    "no gamma": ("SM8650", one("LayerNorm", [X], output("u16", X.dims), axes=[1]), "ones", 1e-4),
    "five axes": (
        "SM8650",
        one("Gelu", [tensor("x", "u16", (2, 3, 2, 4, 8))], output("u16", (2, 3, 2, 4, 8))),
        "fold",
        0,
    ),
    "gather of five axes": (
        "SM8650",
        one(
            "Gather",
            [tensor("x", "f32", (4, 2, 2, 3, 8)), tensor("i", "i32", (3,))],
            output("f32", (3, 2, 2, 3, 8)),
            axis=0,
        ),
        "fold",
        0,
    ),
    "six axes": ("SM8650", through_six_axes(), "fold", 0),
    "first axis": (
        "SM8650",
        one("Softmax", [X], output("u16", X.dims, encoding=UNIT), axis=0),
        "axis",
        0,
    ),
    "keep_dims": (
        "SM8650",
        one(
            "FullyConnected",
            [tensor("x", "u16", (2, 4, 64)), constant("w", "u8", (32, 64))],
            output("u16", (2, 4, 32), peak=256),
            keep_dims=True,
        ),
        "fold",
        0,
    ),
    "reciprocal": (
        "SM8650",
        one("ElementWiseReciprocal", [tensor("x", "f32", (8, 8))], output("f32", (8, 8))),
        "1 / x",
        0,
    ),
    "Hadamard": ("SM8650", hadamard_then_product(), "matrix of ±1", 1e-3),
    "long rows of Tile": (
        "SM7325",
        one("Tile", [tensor("x", "u16", (1, LONG))], output("u16", (2, LONG)), multiples=[2, 1]),
        "pieces",
        0,
    ),
    "nearest rounding": (
        "SM8450",
        one(
            "Resize",
            [IMAGE],
            output("u8", (1, 9, 15, 8)),
            transformation_mode=0,
            interpolation_mode=0,
            nearest_mode=3,
        ),
        "Gather",
        0,
    ),
    "wide depthwise weights": (
        "SM8450",
        one(
            "DepthWiseConv2d",
            [tensor("x", "u16", IMAGE.dims), constant("w", "u16", (3, 3, 1, 8))],
            output("u16", (1, 4, 4, 8), peak=64),
            **POINTWISE,
        ),
        "8",
        0.02,
    ),
    "Argmax of five axes": (
        "SM8650",
        one(
            "Argmax",
            [tensor("x", "u8", (2, 3, 2, 4, 8))],
            output("i32", (2, 3, 1, 4, 8)),
            axis=2,
            keep_dims=True,
        ),
        "fold",
        0,
    ),
    "long rows": (
        "SM7325",
        one("Relu", [tensor("x", "u16", (1, LONG))], output("u16", (1, LONG))),
        "pieces",
        0,
    ),
    "long rows of Abs": (
        "SM7325",
        one("ElementWiseAbs", [tensor("x", "u16", (1, LONG))], output("u16", (1, LONG), peak=8)),
        "pieces",
        0,
    ),
    "long slice": (
        "SM7325",
        one(
            "StridedSlice",
            [tensor("x", "u16", (1, LONG))],
            output("u16", (1, 4096)),
            ranges=[[0, 1, 1], [8192, 12288, 1]],
        ),
        "pieces",
        0,
    ),
    "long maximum": (
        "SM7325",
        one(
            "ReduceMax",
            [tensor("x", "u16", (1, LONG))],
            output("u16", (1, 1)),
            axes=[1],
            keep_dims=True,
        ),
        "pieces",
        0,
    ),
}


def meant(before, inputs):
    """The twin has no Resize. This one rounds up, from half-pixel coordinates."""
    if before.nodes[0].type != "Resize":
        return run_graph(before, inputs)
    (image,), (result,) = inputs.values(), before.outputs
    for axis in (1, 2):
        old, new = image.shape[axis], result.dims[axis]
        places = np.ceil((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        image = image.take(places.astype(int), axis)
    return {result.name: image}


def repaired(before, soc):
    return repair(before, Planner(judge_for(find_soc(soc))))


@pytest.mark.parametrize("name", CASES)
def test_a_repair_keeps_the_results(name):
    soc, nodes, words, tolerance = CASES[name]
    before = graph(*nodes)
    after = repaired(before, soc)
    assert not after.left
    assert any(words in each.action for each in after.repairs.values()), after.repairs
    assert (after.graph.inputs, after.graph.outputs) == (before.inputs, before.outputs)
    inputs = inputs_for(before)
    error = relative_error(before, meant(before, inputs), run_graph(after.graph, inputs))
    assert error <= tolerance
    if error > 2e-3:
        assert any(each.cost != "exact" for each in after.repairs.values())


@needs_backend
@pytest.mark.parametrize("name", CASES)
def test_the_backend_refuses_it_before_and_takes_it_after(name, backends):
    soc, nodes, *_ = CASES[name]
    before = graph(*nodes)
    assert not backends(soc).check(before).ok
    assert backends(soc).check(repaired(before, soc).graph).ok


@needs_backend
@pytest.mark.parametrize(
    "name", ["narrow weights", "re-centre", "boolean table", "six axes", "Hadamard"]
)
def test_the_emulator_computes_what_was_meant(name, backends, tmp_path):
    soc, nodes, _, tolerance = CASES[name]
    before, backend = graph(*nodes), backends(soc)
    backend.compile([repaired(before, soc).graph], tmp_path / "graph.bin")
    backend.load(tmp_path / "graph.bin")
    inputs = inputs_for(before)
    found = backend.run("graph", inputs)
    assert relative_error(before, run_graph(before, inputs), found) <= 5 * tolerance


def test_folding_axes_only_moves_codes():
    after = repaired(graph(*through_six_axes()), "SM8650").graph
    assert {each.type for each in after.nodes} == {"Reshape", "Transpose"}


def test_silu_is_spelled_out():
    before = graph(node("SiLU", [X], output("u16", X.dims)))
    inputs = inputs_for(before)
    x = real(X, inputs["x"])
    found = run_graph(repaired(before, "SM8650").graph, inputs)["y"]
    np.testing.assert_allclose(real(before.outputs[0], found), x / (1 + np.exp(-x)), atol=2e-4)


def test_a_long_softmax_is_done_in_two_levels():
    x = tensor("x", "u16", (1, LONG), peak=16)
    before = graph(node("Softmax", [x], output("u16", x.dims, encoding=UNIT), axis=1))
    codes = np.random.default_rng(0).integers(0, 12000, x.dims, np.uint16)
    codes[0, [5, 6, 70000, LONG - 1]] = 60000, 58000, 61000, 57000
    inputs = {"x": codes}
    after = run_graph(repaired(before, "SM7325").graph, inputs)
    assert relative_error(before, run_graph(before, inputs), after) < 2e-3


def masked(type_name, mask, **sum_options):
    scores = tensor("x", type_name, (2, 2))
    total = inner("sum", type_name, (2, 2), **sum_options)
    shares = output(type_name, (2, 2), encoding=UNIT if type_name == "u16" else None)
    return graph(node("ElementWiseAdd", [scores, mask], total), node("Softmax", [total], shares))


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
def test_a_float_mask_becomes_finite(lowest):
    values = literal([[0, lowest], [lowest, lowest]], DataType.F32)
    before = masked("f32", attrs.evolve(constant("mask", "f32", (2, 2)), data=values))
    after = repaired(before, "SM8650").graph
    assert after.nodes[0].inputs[1].data.read().tolist() == [[0, -1e4], [-1e4, -1e4]]
    shares = run_graph(after, {"x": np.zeros((2, 2), np.float32)})["y"]
    np.testing.assert_allclose(shares, [[1, 0], [0.5, 0.5]], atol=1e-12)


def test_a_quantized_mask_leaves_the_scores_their_codes():
    absurd = PerTensor(3.4e38 / 65535, -65535)
    codes = literal([[65535, 0], [65535, 65535]], DataType.QU16)
    mask = attrs.evolve(constant("mask", "u16", (2, 2), encoding=absurd), data=codes)
    before = masked("u16", mask, encoding=absurd)
    inputs = {"x": np.array([[32768, 65535], [32768, 40960]], np.uint16)}
    assert run_graph(before, inputs)["y"][1].tolist() == [32768, 32768]
    shares = run_graph(repaired(before, "SM8650").graph, inputs)["y"] / 65536
    np.testing.assert_allclose(shares, [[1, 0], [1 / (1 + np.e), np.e / (1 + np.e)]], atol=1e-3)


def test_heads_share_one_conversion():
    keys = tensor("k", "u16", (64, 32))
    heads = [
        node("MatMul", [tensor(f"q{i}", "u16", (8, 64)), keys], output("u16", (8, 32), f"y{i}"))
        for i in range(3)
    ]
    after = repaired(graph(*heads), "SM8450").graph
    assert [each.type for each in after.nodes] == ["Convert", "MatMul", "MatMul", "MatMul"]


def test_what_has_no_repair_is_left_as_it_was():
    x = tensor("x", "f16", (8, 8))
    before = graph(node("ElementWiseAdd", [x, x], output("f16", x.dims)))
    after = repaired(before, "SM8635")
    assert (after.graph, after.repairs, len(after.left)) == (before, {}, 1)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 3), min_size=6, max_size=7), st.data())
def test_any_transpose_of_many_axes_is_folded_exactly(dims, data):
    order = data.draw(st.permutations(range(len(dims))))
    many, turned = inner("a", "u8", dims), inner("b", "u8", [dims[axis] for axis in order])
    before = graph(
        node("Reshape", [tensor("x", "u8", (many.size,))], many),
        node("Transpose", [many], turned, perm=order),
        node("Reshape", [turned], output("u8", (many.size,))),
    )
    after, inputs = repaired(before, "SM8650"), inputs_for(before)
    assert not after.left
    np.testing.assert_array_equal(
        run_graph(after.graph, inputs)["y"], run_graph(before, inputs)["y"]
    )
