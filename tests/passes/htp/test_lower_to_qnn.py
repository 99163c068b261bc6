"""Lowering keeps a module's results under any choices, and the real backend takes its graphs."""

import functools
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialects import llm
from npuc.dialects.qnn.convert import graph_of, is_lowered
from npuc.dialects.step.simulate import logits_of
from npuc.dialects.step.variants import graphs
from npuc.importers.model import import_model
from npuc.ir.diagnostics import InputError
from npuc.ir.interpreter import run_function
from npuc.ir.locations import module_path
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.pipeline import parse_pipeline
from npuc.ir.tensors import from_real, shape_of, to_real
from npuc.ir.text import parse_module, print_module
from npuc.passes.htp.lower_to_qnn import LowerToQnnPass
from npuc.passes.htp.lowering.choices import Choices
from npuc.passes.htp.tuning import default_tuning
from npuc.passes.stages.lowering import LoweringOptions, prefill_shapes
from npuc.runtime.twin import run_graph
from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import find_libraries
from npuc.targets.socs import find_soc
from npuc.tools.opt.testing import assert_same_results
from tests.checkpoints import write_checkpoint
from tests.passes.quant import planted

needs_qnn = pytest.mark.skipif(find_libraries() is None, reason="needs Qualcomm's libraries")

TOKENS = np.random.RandomState(0).randint(256, size=70).tolist()
QUANTIZE = "fold-norms,calibrate{tokens=192},quantize,"
STEPS = (
    "bind-kv-cache{context=160},"
    "specialize{prefill=64x64,64 verify=4 decode=1 head-rows=1},outline,assign-io,clean-up"
)
ARRANGEMENTS = {
    "attention": st.sampled_from(["head", "group", "batched"]),
    "keys": st.sampled_from(["concat", "apart"]),
    "mask": st.sampled_from(["select", "add"]),
    "norm_pieces": st.sampled_from([1, 2, 3]),
    "mlp_pieces": st.sampled_from([1, 2, 3]),
    "logit_pieces": st.sampled_from([1, 6]),
    "height": st.sampled_from([1, 8, 16]),
    "order": st.sampled_from(["stage", "head"]),
}
FORMULAS = {
    "projections": st.sampled_from(["head", "whole", "joined"]),
    "rope": st.sampled_from(["halves", "split", "swap"]),
    "scale": st.sampled_from(["query", "scores", "softmax"]),
    "norm": st.sampled_from(["native", "mirror"]),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A one-layer model, ready to lower, after the passes in `rounding`."""

    @functools.cache
    def make(family, rounding=QUANTIZE):
        folder = write_checkpoint(tmp_path_factory.mktemp(family), family, num_hidden_layers=1)
        module = import_model(folder)
        run_pipeline(module, f"name-tensors,{rounding}{STEPS}")
        return module

    return make


def lowered(module, passes=None):
    module = module.clone()
    run_pipeline(module, passes or default_tuning(LoweringOptions()).passes())
    return module


def error(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2) / np.mean(expected**2))


@pytest.mark.extended
@settings(max_examples=12)
@given(
    family=st.sampled_from(["llama", "qwen2", "qwen3"]),
    rounding=st.sampled_from(["", QUANTIZE]),
    choices=st.builds(Choices, **ARRANGEMENTS, **FORMULAS),
)
def test_any_choices_keep_the_logits(model, family, rounding, choices):
    module, chunks = model(family, rounding), [64, 4, 1, 1]
    after = lowered(module, [LowerToQnnPass(**asdict(choices))])
    assert all(map(is_lowered, graphs(after)))
    assert [f.function_type for f in graphs(after)] == [f.function_type for f in graphs(module)]
    found, expected = (logits_of(each, TOKENS, chunks) for each in (after, module))
    assert error(found, expected) < (3e-3 if rounding else 1e-5)


@pytest.mark.extended
@settings(max_examples=6)
@given(family=st.sampled_from(["qwen2", "qwen3"]), choices=st.builds(Choices, **ARRANGEMENTS))
def test_arranging_the_nodes_changes_no_code(model, family, choices):
    usual, other = (
        lowered(model(family)),
        lowered(model(family), [LowerToQnnPass(**asdict(choices))]),
    )
    np.testing.assert_array_equal(logits_of(other, TOKENS), logits_of(usual, TOKENS))


@pytest.mark.extended
def test_centred_keys_stay_apart_by_head_however_they_are_made(tmp_path):
    folder = planted.write_planted(tmp_path, planted.slight_key_bias)
    repairing = "name-tensors,smooth-outliers{prescribe=true finely=true},repair-outliers"
    run_pipeline(module := import_model(folder), f"{repairing},{QUANTIZE}{STEPS}")
    assert any(isinstance(op, llm.SubOp) for op in module.walk())
    assert not any(isinstance(op, llm.SplitHeadsOp) for op in lowered(module, "split-heads").walk())
    expected = logits_of(module, TOKENS[:6], [4, 1, 1])
    for choices in ({}, {"rope": "swap"}, {"rope": "halves"}, {"projections": "head"}):
        found = logits_of(lowered(module, [LowerToQnnPass(**choices)]), TOKENS[:6], [4, 1, 1])
        assert error(found, expected) < 1e-2, choices


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_row_has_the_same_logits_in_every_kind_of_step(model, family):
    module, tokens = lowered(model(family)), TOKENS[:18]
    at_once = logits_of(module, tokens)
    for chunks in ([1] * 18, [4, 4, 4, 4, 2], [1, 17]):
        np.testing.assert_array_equal(logits_of(module, tokens, chunks), at_once)


@pytest.mark.parametrize("precision", ["w8a8", "w4a16", "w4a16-pc"])
def test_every_precision_lowers_with_its_biases(model, precision):
    module = model("qwen2", f"assign-precision{{precision={precision}}},{QUANTIZE}")
    found, expected = (logits_of(each, TOKENS[:20]) for each in (lowered(module), module))
    assert error(found, expected) < (0.02 if precision == "w8a8" else 3e-3)


def test_nodes_keep_their_sources_and_the_text_parses_back(model):
    module = lowered(model("qwen3"))
    sources = {module_path(op) for graph in graphs(module) for op in graph.body.ops}
    layer = "model.layers.0"
    for part in ("self_attn", "self_attn.q_norm", "self_attn.v_proj", "mlp", "mlp.down_proj"):
        assert f"{layer}.{part}" in sources
    assert print_module(parse_module(print_module(module))) == print_module(module)


def test_limits_pick_the_graphs(model):
    def done(text):
        module = lowered(model("llama"), parse_pipeline(text))
        return sorted(f.sym_name.data.split("_1_of")[0] for f in graphs(module) if is_lowered(f))

    assert done("lower-to-qnn{max-rows=1}") == ["head_ar1", "token_ar1_cl160"]
    assert done("lower-to-qnn{max-context=64}") == ["head_ar1", "prompt_ar64_cl64"]


@pytest.mark.parametrize("option", ["height=0", "mlp-pieces=1000", "schedule=-1", "mask=mul"])
def test_a_bad_choice_is_refused(option):
    with pytest.raises(InputError, match=option.partition("=")[0]):
        parse_pipeline(f"lower-to-qnn{{{option}}}")


@given(chunk=st.integers(1, 600), extra=st.integers(0, 9000))
def test_the_asked_chunk_is_always_built_and_every_shape_fits(chunk, extra):
    context = chunk + extra
    shapes = prefill_shapes(LoweringOptions(), chunk, context)
    assert shapes[0] == f"{chunk}x{context}"
    assert len(set(shapes)) == len(shapes)
    for rows, length in (map(int, shape.split("x")) for shape in shapes):
        assert chunk <= rows <= length <= context


# Each takes %x of 4×8, and the first shape is that of its result %y.
PRIMITIVES = {
    "add": ("4x8", "%y = llm.add %x, %x : Y"),
    "scalar": ("4x8", "%c = llm.weight 1.5 : tensor<f32>\n%y = llm.mul %x, %c : Y"),
    "row": ("4x8", "%c = llm.weight random(1, [8]) : tensor<8xf32>\n%y = llm.sub %c, %x : Y"),
    "column": ("4x8", "%m = llm.max %x {axis = 1} : T(4x1)\n%y = llm.sub %x, %m : Y"),
    "div": ("4x8", "%e = llm.exp %x : T(4x8)\n%y = llm.div %x, %e : Y"),
    "roots": ("4x8", "%e = llm.exp %x : T(4x8)\n%r = llm.sqrt %e : Y\n%y = llm.rsqrt %r : Y"),
    "pow": ("4x8", "%c = llm.weight 2.0 : tensor<f32>\n%y = llm.pow %x, %c : Y"),
    "sigmoid": ("4x8", "%n = llm.neg %x : Y\n%y = llm.sigmoid %n : Y"),
    "gelu": ("4x8", '%g = llm.gelu %x : Y\n%y = llm.gelu %g {approximate = "tanh"} : Y'),
    "relu": ("4x8", "%c = llm.weight 0.0 : tensor<f32>\n%y = llm.maximum %x, %c : Y"),
    "tanh": ("4x8", "%y = llm.tanh %x : Y"),
    "layer_norm": (
        "4x8",
        "%g = llm.weight random(2, [8]) : tensor<8xf32>\n"
        "%y = llm.layer_norm %x, %g, %g {epsilon = 1.0e-05} : Y",
    ),
    "mean": ("1x8", "%y = llm.mean %x {axis = 0} : Y"),
    "sum": ("4x1", "%y = llm.sum %x {axis = -1} : Y"),
    "softmax": ("4x8", "%y = llm.softmax %x {axis = 0} : Y"),
    "matmul": (
        "4x4",
        "%t = llm.transpose %x {order = [1, 0]} : T(8x4)\n%y = llm.matmul %x, %t : Y",
    ),
    "linear": ("4x4", "%b = llm.weight 0.5 : tensor<4xf32>\n%y = llm.linear %x, %x, %b : Y"),
    "slice": (
        "4x11",
        "%s = llm.slice %x {axis = 1, start = 2, stop = 5} : T(4x3)\n"
        "%y = llm.concat %s, %x {axis = 1} : Y",
    ),
    "identity": ("4x8", "%y = llm.reshape %x : Y"),
    "swiglu": ("4x8", "%y = llm.swiglu %x, %x : Y"),
    "norm": (
        "4x8",
        "%g = llm.weight random(2, [8]) : tensor<8xf32>\n"
        "%y = llm.rms_norm %x, %g {epsilon = 1.0e-05} : Y",
    ),
    "rope": (
        "4x2x4",
        "%h = llm.reshape %x : Y\n%c = llm.weight 0.6 : tensor<4x2xf32>\n"
        "%s = llm.weight 0.8 : tensor<4x2xf32>\n%y = llm.rope %h, %c, %s : Y",
    ),
    "attention": (
        "4x2x4",
        "%h = llm.reshape %x : Y\n"
        "%y = llm.attention %h, %h, %h {scores = !qdq.q<u16, scale 0.001, offset -32768>} : Y",
    ),
    "capped_attention": (
        "4x2x4",
        "%h = llm.reshape %x : Y\n%y = llm.attention %h, %h, %h "
        "{scores = !qdq.q<u16, scale 0.001, offset -32768>, soft_cap = 1.5} : Y",
    ),
}
WIDE = "!qdq.q<u16, scale 0.001, offset -32768>"
NARROW = "!qdq.q<u8, scale 0.03, offset -128>"


def primitive(name, before, after):
    """A module that takes elements of type `before`, and computes in those of type `after`."""
    shape, body = PRIMITIVES[name]
    body = body.replace(": Y", f": T({shape})").replace("T(", "tensor<")
    lines = (line[:-1] + f"x{after}>" if line.endswith(")") else line for line in body.splitlines())
    result = f"tensor<{shape}x{after}>"
    head = f"func.func @f(%x: tensor<4x8x{before}>) -> {result} {{"
    return parse_module("\n".join([head, *lines, f"func.return %y : {result}", "}"]))


@pytest.mark.parametrize("name", PRIMITIVES)
@pytest.mark.parametrize(
    ("before", "after"),
    [("f32", "f32"), (WIDE, WIDE), (NARROW, WIDE), (WIDE, "f32"), ("f32", WIDE)],
)
def test_each_op_lowers_in_any_mix_of_types(name, before, after):
    module = primitive(name, before, after)
    (function,), (result,) = graphs(module), graphs(lowered(module))
    x = from_real(np.random.RandomState(0).uniform(-2, 2, (4, 8)), function.args[0])
    (output,) = function.function_type.outputs
    expected, found = (to_real(run_function(f, [x])[0], output) for f in (function, result))
    assert is_lowered(result)
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_conversions_lower():
    text = f"""
    func.func @f(%x: tensor<4x8xf32>) -> (tensor<4x8xf16>, tensor<4x8xf32>, tensor<4x8xf32>) {{
      %wide = qdq.quantize %x : tensor<4x8x{WIDE}>
      %narrow = qdq.convert %wide : tensor<4x8x{NARROW}>
      %real = qdq.dequantize %narrow : tensor<4x8xf32>
      %half = llm.cast %real : tensor<4x8xf16>
      %bias = llm.weight random(1, [8]) : tensor<8xf32>
      %sum = qdq.dequantize_add %wide, %bias : tensor<4x8xf32>
      func.return %half, %sum, %sum : tensor<4x8xf16>, tensor<4x8xf32>, tensor<4x8xf32>
    }}"""
    (function,) = graphs(assert_same_results(text, "lower-to-qnn", tolerance=1e-6))
    types = [node.type for node in graph_of(function).nodes if node.type != "Reshape"]
    assert types == ["Quantize", "Convert", "Dequantize", "Cast", "Dequantize", "ElementWiseAdd"]


@pytest.mark.extended
@needs_qnn
@pytest.mark.parametrize("soc", ["SM7325", "SM8450", "SM8635", "SM8750", "SM8850"])
def test_the_backend_takes_the_default_graphs(model, soc):
    passes = default_tuning(LoweringOptions(), find_soc(soc)).passes()
    with Backend(soc) as backend:
        for function in graphs(lowered(model("qwen2"), passes)):
            verdict = backend.check(graph_of(function))
            assert verdict.ok, (function.sym_name.data, verdict)


def emulated(backend, function, path):
    """The last output for seeded inputs, on the emulator and on the twin."""
    graph, random, inputs = graph_of(function), np.random.RandomState(1), {}
    for tensor, argument in zip(graph.inputs, function.args, strict=True):
        if tensor.name == "attention_mask":
            rows, context = shape_of(argument)[2:]
            visible = np.tri(rows, context, context - rows) * (random.rand(rows, context) < 0.5)
            real = np.where(visible + np.eye(rows, context, context - rows), 0, -1e4)
        elif tensor.name == "input_ids":
            real = random.randint(256, size=tensor.dims)
        else:
            real = random.uniform(-1, 1, tensor.dims)
        inputs[tensor.name] = from_real(real.reshape(tensor.dims), argument)
    backend.compile([graph], path, share_weights=False)
    backend.load(path)
    last = max(graph.outputs, key=lambda tensor: tensor.dtype.bits)
    outputs = backend.run(graph.name, inputs), run_graph(graph, inputs, backend.soc.arch)
    return [each[last.name].astype(float) + last.encoding.offset for each in outputs]


@needs_qnn
@pytest.mark.parametrize(
    ("family", "precision", "soc"), [("qwen2", "w4a16-pc", "SM8650"), ("qwen3", "w8a16", "SM8450")]
)
def test_the_emulator_agrees_with_the_twin(model, tmp_path, family, precision, soc):
    module = model(family, f"assign-precision{{precision={precision}}},{QUANTIZE}")
    module = lowered(module, default_tuning(LoweringOptions(), find_soc(soc)).passes())
    with Backend(soc) as backend:
        for function in graphs(module):
            found, expected = emulated(
                backend, function, tmp_path / f"{function.sym_name.data}.bin"
            )
            assert error(found, expected) < 0.01, function.sym_name.data


LOOKUP = """
func.func @lookup(%tokens: tensor<{rows}xi32>) -> tensor<{rows}x{width}xf32> {{
  %table = llm.weight random(0, [{tokens}, {width}]) : tensor<{tokens}x{width}xf32>
  %x = llm.embedding %table, %tokens : tensor<{rows}x{width}xf32>
  func.return %x : tensor<{rows}x{width}xf32>
}}
"""


@needs_qnn
@pytest.mark.parametrize(
    ("tokens", "width", "rows", "precision", "soc"),
    [(49152, 576, 128, "w8a16", "SM8650"), (8192, 2048, 256, "w4a16", "SM8450")],
)
def test_each_row_of_a_real_sized_table_gets_its_own_scale(
    tmp_path, tokens, width, rows, precision, soc
):
    """The backend cuts a lookup into runs of rows only when the table is large."""
    module = parse_module(LOOKUP.format(tokens=tokens, width=width, rows=rows))
    rounding = f"assign-precision{{precision={precision}}},calibrate{{tokens=64}},quantize"
    run_pipeline(module, f"name-tensors,{rounding},lower-to-qnn")
    (graph,) = map(graph_of, graphs(module))
    (ids,), (result,) = graph.inputs, graph.outputs
    inputs = {ids.name: np.random.RandomState(0).randint(tokens, size=ids.dims, dtype=np.int32)}
    with Backend(soc) as backend:
        backend.compile([graph], tmp_path / "lookup.bin")
        backend.load(tmp_path / "lookup.bin")
        found = backend.run(graph.name, inputs)[result.name].astype(int)
        expected = run_graph(graph, inputs, backend.soc.arch)[result.name]
    assert np.abs(found.ravel() - expected.ravel()).max() <= 2


GATED = """func.func @f(%x: tensor<{rows}x64xf32>) -> tensor<{rows}x{width}xf32> {{
  %w = llm.weight random(0, [{width}, 64]) : tensor<{width}x64xf32>
  %v = llm.weight random(1, [{width}, 64]) : tensor<{width}x64xf32>
  %gate = llm.linear %x, %w : tensor<{rows}x{width}xf32>
  %up = llm.linear %x, %v : tensor<{rows}x{width}xf32>
  %y = llm.swiglu %gate, %up : tensor<{rows}x{width}xf32>
  func.return %y : tensor<{rows}x{width}xf32>
}}"""


@pytest.mark.parametrize(("rows", "width", "height"), [(128, 32, 16), (96, 64, 12), (128, 64, 16)])
def test_a_gate_on_a_tall_image_is_built_rightly(tmp_path, rows, width, height):
    module = parse_module(GATED.format(rows=rows, width=width))
    run_pipeline(module, f"name-tensors,calibrate,quantize,lower-to-qnn{{height={height}}}")
    (graph,) = map(graph_of, graphs(module))
    (x,), (result,) = graph.inputs, graph.outputs
    inputs = {x.name: np.random.RandomState(0).randint(26000, 40000, x.dims).astype(np.uint16)}
    with Backend("SM8650") as backend:
        backend.compile([graph], tmp_path / "gate.bin")
        backend.load(tmp_path / "gate.bin")
        found = backend.run(graph.name, inputs)[result.name].astype(int)
    assert np.abs(found - run_graph(graph, inputs, 75)[result.name]).max() <= 8


@pytest.mark.parametrize(("width", "image"), [(576, (1, 16, 8)), (1024, (1, 8, 16))])
def test_a_wide_model_is_folded_into_a_lower_image(width, image):
    module = parse_module(f"""
        func.func @f(%x: tensor<128x{width}xf32>) -> tensor<128x8xf32> {{
          %w = llm.weight random(0, [8, {width}]) : tensor<8x{width}xf32>
          %y = llm.linear %x, %w : tensor<128x8xf32>
          func.return %y : tensor<128x8xf32>
        }}""")
    run_pipeline(module, "name-tensors,calibrate{tokens=64},quantize,lower-to-qnn")
    (graph,) = map(graph_of, graphs(module))
    assert [node.inputs[0].dims[:3] for node in graph.nodes if node.type == "Conv2d"] == [image]
