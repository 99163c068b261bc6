"""A plugin's op that has several results, from its verifier to a bundle on the emulator."""

import json
from pathlib import Path

import numpy as np
import pytest

import npuc
from npuc import plugin
from npuc.dialects.qnn.convert import FunctionGraph
from npuc.ir.diagnostics import NpucError
from npuc.targets.htp.backend import Backend
from tests.commands import SMALL, succeeds
from tests.targets.htp.graphs import needs_backend

TOP_K = Path(__file__).with_name("top_k.py")
LARGEST = """
func.func @largest(%x: tensor<8x40xf32>) -> (tensor<8x3xf32>, tensor<8x3xf32>) {
  %values, %at = demo.top_k %x {k = 3} : tensor<8x3xf32>, tensor<8x3xi32>
  %places = llm.cast %at : tensor<8x3xf32>
  return %values, %places : tensor<8x3xf32>, tensor<8x3xf32>
}
"""
SIZES = """
from npuc.plugin import *

@irdl_op_definition
class SizesOp({base}):
    name = "demo.sizes"
    input = operand_def()
    result = result_def()
    large = result_def()

    def result_shapes(self):
        return [shape_of(self.input), (shape_of(self.input)[0], 1)]

    def evaluate(self, x):
        return x, 1000 * x[:, :1]

DEMO = Dialect("demo", [SizesOp])
on_npu = lowering("npu", SizesOp)(lambda to, op: to.shaped(op.input))
on_cpu = lowering("cpu", SizesOp)(lambda to, op: op.input)
"""
BOTH_SIZES = """
func.func @sizes(%x: tensor<8x4xf32>) -> (tensor<8x4xf32>, tensor<8x{width}xf32>) {{
  %small, %large = demo.sizes %x : tensor<8x4xf32>, tensor<8x{width}xf32>
  return %small, %large : tensor<8x4xf32>, tensor<8x{width}xf32>
}}
"""


def after(pipeline, text, file):
    with plugin.loaded([file]):
        plugin.run_pipeline(module := plugin.parse_module(text), pipeline)
    (function,) = plugin.functions(module)
    return function


def sizes_after(pipeline, folder, base="TensorOp", width=1):
    (folder / "sizes.py").write_text(SIZES.format(base=base))
    return after(pipeline, BOTH_SIZES.format(width=width), folder / "sizes.py")


def largest(x):
    ranked = [sorted(range(len(row)), key=lambda at: -float(row[at]))[:3] for row in x]
    return np.take_along_axis(x, np.array(ranked), 1), ranked


def test_each_result_gets_a_range_of_its_own(tmp_path):
    function = sizes_after("calibrate,quantize", tmp_path)
    small, large = (each.element_type.encoding.scale for each in function.function_type.outputs)
    assert 300 < large / small < 1500
    assert "range" not in str(function)


@pytest.mark.parametrize(
    ("pipeline", "options", "message"),
    [
        ("dce", {"width": 2}, r"result 1 must have shape \[8, 1\]"),
        ("dce", {"base": "Elementwise"}, "is for ops with one result"),
        ("lower-to-qnn", {}, "gave 1 of 2 results"),
        ("place-on-cpu,lower-to-cpu", {}, "gave 1 of 2 results"),
    ],
)
def test_a_mistake_about_results_is_named(tmp_path, pipeline, options, message):
    with pytest.raises(NpucError, match=message):
        sizes_after(pipeline, tmp_path, **options)


def test_top_k_is_exact_on_the_cpu_and_breaks_ties_by_place():
    function = after("place-on-cpu,dequantize-cpu,lower-to-cpu", LARGEST, TOP_K)
    assert "demo." not in str(function)
    x = np.random.default_rng(0).integers(-9, 9, (8, 40)).astype(np.float32) / 7
    for found, expected in zip(plugin.run_function(function, [x]), largest(x), strict=True):
        np.testing.assert_array_equal(found, expected)


@needs_backend
def test_top_k_is_exact_on_the_emulator(tmp_path):
    graph = FunctionGraph(after("calibrate,quantize,lower-to-qnn", LARGEST, TOP_K)).graph
    codes = np.random.default_rng(0).permutation(1 << 16)[:320].astype(np.uint16).reshape(8, 40)
    with Backend("SM8650") as backend:
        backend.compile([graph], tmp_path / "largest.bin")
        backend.load(tmp_path / "largest.bin")
        found = backend.run(graph.name, {graph.inputs[0].name: codes})
    (values, places), (expected, indices) = graph.outputs, largest(codes)
    np.testing.assert_array_equal(found[values.name], expected)
    real = places.encoding.scale * (found[places.name] + float(places.encoding.offset))
    np.testing.assert_allclose(real, indices, atol=0.02)


@pytest.mark.extended
@needs_backend
@pytest.mark.parametrize(
    ("flags", "is_on_npu"),
    [(SMALL, True), ((*SMALL, "--pin", "top_k=cpu"), False), (("--mode", "cpu"), False)],
    ids=["npu", "pinned", "cpu"],
)
def test_a_model_with_top_k_compiles_and_runs(tmp_path, small_model, flags, is_on_npu):
    bundle = tmp_path / "bundle"
    succeeds("compile", small_model, *flags, "--load", TOP_K, "-o", bundle)  # the gate passes it
    graphs = (json.loads(path.read_text())["graph"] for path in bundle.glob("graphs/*.json"))
    ops = {node["type"] for graph in graphs for node in graph["nodes"].values()}
    assert ("TopK" in ops) == is_on_npu
    with npuc.load(bundle) as loaded:
        assert loaded.generate("Hello", max_tokens=2).tokens
    if is_on_npu:
        words = ("--raw", "--prompt", "Hello", "--between", "twin", "emulator", "--load", TOP_K)
        assert "agree" in succeeds("diff", bundle, *words, "-o", tmp_path / "diff.html").out
