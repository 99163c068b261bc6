"""The quantization passes on whole small models, and the mathematics under them."""

from functools import partial

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects import llm, qdq
from npuc.dialects.interfaces.gradients import Differentiable
from npuc.dialects.model.ports import GENERATE, Text
from npuc.dialects.qnn.semantics.rounding import coarse_gain
from npuc.dialects.step.simulate import logits_of
from npuc.importers.model import import_model
from npuc.ir.diagnostics import InputError
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.rewriting import functions
from npuc.ir.tensors import shape_of, tensor, to_real
from npuc.ir.text import parse_module, print_module
from npuc.passes.quant.gradients import backward
from npuc.passes.quant.grids import GgufGrid, npu_grid
from npuc.passes.quant.precision import PRECISIONS, precision_of
from npuc.passes.quant.ranges import Range, least_error_range
from npuc.passes.quant.recipes import Recipe, find_recipe
from npuc.passes.quant.rounding import Compensator, round_to_nearest
from npuc.passes.quant.sweep import Sweep, evaluate
from npuc.passes.stages.quantization import QuantizationOptions, rewrites, rounding
from npuc.runtime.scoring import Score
from tests.checkpoints import PlainModel, write_checkpoint

TOKENS = list(b"A sentence that none of the passes has seen, with 12 digits: 314159265358.")
SEEDS = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def quantized(model, **flags):
    options, module = QuantizationOptions(calibration_tokens=700, **flags), import_model(model)
    run_pipeline(module, ",".join(["name-tensors", *rewrites(options), *rounding(options)]))
    return module


def kl_from_float(module, model):
    score = Score()
    score.add(logits_of(module, TOKENS), PlainModel(model).logits(TOKENS), TOKENS)
    return score.kl


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_each_rewrite_changes_the_weights_and_keeps_the_logits(tmp_path, family):
    model = write_checkpoint(tmp_path, family=family, hidden_size=72, head_dim=12)
    module, expected = import_model(model), PlainModel(model).logits(TOKENS)
    for step in ("smooth-outliers", *rewrites(QuantizationOptions(repair=False))):
        before = print_module(module)
        run_pipeline(module, step)
        assert print_module(module) != before, step
        np.testing.assert_allclose(logits_of(module, TOKENS), expected, atol=2e-4, err_msg=step)


@pytest.mark.extended
def test_recipes_lose_accuracy_in_the_order_of_their_bits(small_model):
    recipes = [
        {"kv_bits": 16, "rounding": "compensated"},
        {},
        {"quant": "auto", "size_budget": "90kB"},
        {"quant": "w4a16-b16"},
        {"quant": "w4a16-pc"},
        {"quant": "w4a16-pc", "rounding": "nearest"},
    ]
    kls = [kl_from_float(quantized(small_model, **flags), small_model) for flags in recipes]
    assert kls == sorted(kls)
    assert kls[1] < 0.003
    assert kls[-2] < 0.3
    assert kls[1] < kl_from_float(quantized(small_model, quant="w8a8"), small_model) < 0.05


def test_auto_fills_its_budget_and_keeps_to_it(small_model):
    module = import_model(small_model)
    run_pipeline(module, "spend-budget{size=80000 tokens=256}")
    size = sum(
        precision_of(op).size_in_bytes(shape_of(op.operands[isinstance(op, llm.LinearOp)]))
        for op in module.walk()
        if isinstance(op, llm.LinearOp | llm.EmbeddingOp)
    )
    assert 76000 < size <= 80000


def test_every_projection_has_a_gain_that_v69_applies_exactly(small_model):
    projections = [op for op in quantized(small_model).walk() if isinstance(op, llm.LinearOp)]
    assert len(projections) == 15
    for op in projections:
        x, weight, y = map(qdq.encoding_of, (op.input, op.weight, op.result))
        gain = weight.scales.read().astype(np.float64) * x.scale / y.scale
        np.testing.assert_allclose(coarse_gain(gain), gain, rtol=2e-7)


def test_each_gradient_matches_finite_differences(tmp_path):
    function = next(functions(import_model(write_checkpoint(tmp_path, family="qwen3"))))
    sweep, rng, checked = (
        Sweep(function, [GENERATE.arguments(Text(TOKENS[:6]))]),
        np.random.default_rng(0),
        set(),
    )
    for op in sweep.ops():
        inputs = [sweep[operand][0] for operand in op.operands]
        sweep.run(op)
        if not isinstance(op, Differentiable):
            continue
        g = rng.normal(size=sweep[op.result][0].shape)
        for index, gradient in enumerate(op.gradients(g, *inputs)):
            nudge = 1e-2 * inputs[index].std() * rng.normal(size=inputs[index].shape)
            above, below = (
                evaluate(op, [*inputs[:index], inputs[index] + d, *inputs[index + 1 :]])[0]
                for d in (nudge, -nudge)
            )
            tolerance = 1e-3 * np.linalg.norm(gradient) * nudge.std()
            assert (g * (above - below)).sum() / 2 == pytest.approx(
                (gradient * nudge).sum(), rel=2e-3, abs=tolerance
            )
            checked.add(type(op))
    assert len(checked) == 7


def correlated_inputs(rng, width=64):
    mixing = rng.normal(size=(width, width)) * 0.85 ** np.arange(width)[:, None]
    return (rng.normal(size=(500, width)) @ mixing).astype(np.float32)


def real_values(rounded):
    weight, element = rounded.stored()
    return to_real(weight.read(), tensor(rounded.codes.shape, element))


@given(SEEDS, st.sampled_from(sorted(PRECISIONS)))
def test_compensation_beats_plain_rounding_on_the_grid_that_is_stored(rng, name):
    x, weight = correlated_inputs(rng), rng.standard_t(5, (24, 64)).astype(np.float32)
    weight[3] = 0
    make_grid = partial(npu_grid, PRECISIONS[name])
    plain = round_to_nearest(weight, make_grid, with_values=True)
    compensated = Compensator(x.T @ x, 500, PRECISIONS[name].block, 0.005, 1).round(
        weight, make_grid
    )
    errors = []
    for rounded in (plain, compensated):
        np.testing.assert_allclose(real_values(rounded), rounded.values, atol=1e-5)
        grid = rounded.grids[0]
        assert grid.low <= rounded.codes.min() <= rounded.codes.max() <= grid.high
        if grid.block:
            assert 1 <= grid.multipliers.min() <= grid.multipliers.max() <= 16
        errors.append(np.square(x @ (rounded.values - weight).T).sum())
    assert errors[1] < 0.6 * errors[0]


def test_compensated_q4_0_is_read_by_gguf_and_beats_its_rounding():
    rng = np.random.default_rng(0)
    x, weight = correlated_inputs(rng), rng.normal(size=(24, 64)).astype(np.float32)
    ours = Compensator(x.T @ x, 500, 32, 0.005).round(weight, partial(GgufGrid, format="q4_0"))
    kind, packed = gguf.GGMLQuantizationType.Q4_0, ours.stored()[0].arguments[0].read()
    np.testing.assert_allclose(gguf.dequantize(packed, kind), ours.values, atol=1e-5)
    theirs = gguf.dequantize(gguf.quantize(weight, kind), kind)
    mine, plain = (np.square(x @ (each - weight).T).sum() for each in (ours.values, theirs))
    assert mine < 0.5 * plain


@given(st.floats(-1e6, 0), st.floats(0, 1e6), st.sampled_from([8, 16]), st.booleans())
def test_an_encoding_covers_its_range_and_holds_zero_exactly(low, high, bits, centred):
    element = Range(low, high).element(bits, centred)
    ends = np.array([low, 0, high])
    found = element.to_real(element.from_real(ends))
    assert found[1] == 0
    assert np.abs(found - ends).max() <= 0.52 * element.encoding.scale
    assert -(2**bits) < element.encoding.offset <= 0


def test_a_range_chosen_by_error_gives_up_a_lone_outlier():
    values = np.random.default_rng(0).normal(size=2_000_000).astype(np.float32)
    values[0] = 30
    whole = Range().including(values)
    best = least_error_range([values], whole, clip_cost=1)
    errors = [
        np.square(element.to_real(element.from_real(values)) - values).sum()
        for element in (best.element(8), whole.element(8))
    ]
    assert errors[0] < 0.4 * errors[1]


UNARY = """func.func @f(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {{
  %y = llm.{} %x : tensor<?x4xf32>
  func.return %y : tensor<?x4xf32>
}}"""


@pytest.mark.parametrize(
    ("op", "pipeline", "cause"),
    [
        ("sqrt", "calibrate", "llm.sqrt gives infinite or NaN values"),
        ("neg", "quantize", "run the calibrate pass first"),
        ("neg", "calibrate{text=notes.txt}", "does not take text through a tokenizer"),
        ("neg", "quantize{kv-bits=4}", "kv-bits must be 8 or 16"),
        ("neg", "calibrate{tokens=0}", "tokens must be at least 1"),
    ],
)
def test_what_cannot_be_quantized_is_named(op, pipeline, cause):
    with pytest.raises(InputError, match=cause):
        run_pipeline(parse_module(UNARY.format(op)), pipeline)


def test_a_recipe_file_overrides_in_order(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        'base = "W4A16"\nkv-bits = 16\n[modules]\nmlp.down_proj = "w8a16"\n"layers.1" = "w4a16-pc"'
    )
    recipe = find_recipe(str(path))
    assert recipe == Recipe("w4a16", (("mlp.down_proj", "w8a16"), ("layers.1", "w4a16-pc")), 16)
    names = [recipe.precision_at(f"model.layers.{n}.mlp.down_proj").name for n in (0, 1, 10)]
    assert names == ["w8a16", "w4a16-pc", "w8a16"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("base = w4a16", "is not valid TOML"),
        ('bsae = "w4a16"', "did you mean 'base'"),
        ('base = "w4a61"', "did you mean 'w4a16'"),
        ("kv_bits = 4", "must be the number 8 or 16"),
        ("[modules]\nlm_head = 8", "unknown precision '8'"),
        ('[modules]\nbase = "w4a16"', "move it above"),
        ("", "is empty"),
    ],
)
def test_a_faulty_recipe_file_is_refused(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        find_recipe(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    ("op", "result"),
    [
        ("mul %a, %a", "6x4"),
        ("div %a, %row", "6x4"),
        ("exp %a", "6x4"),
        ("softmax %a {axis = 1}", "6x4"),
        ("mean %a {axis = 1}", "6x1"),
        ("max %a {axis = 1}", "6x1"),
        ("slice %a {axis = 1, start = 1, stop = 3}", "6x2"),
        ("concat %a, %a {axis = 1}", "6x8"),
        ("transpose %a {order = [1, 0]}", "4x6"),
        ("matmul %a, %w", "6x4"),
    ],
)
def test_gradients_pass_back_through_the_primitives(op, result):
    module = parse_module(f"""func.func @f(%x: tensor<6x4xf32>) -> tensor<{result}xf32> {{
      %w = llm.weight random(0, [4, 4], 0.5) : tensor<4x4xf32>
      %row = llm.weight [1.0, 2.0, 3.0, 4.0] : tensor<4xf32>
      %a = llm.linear %x, %w : tensor<6x4xf32>
      %y = llm.{op} : tensor<{result}xf32>
      func.return %y : tensor<{result}xf32>
    }}""")
    function, rng = next(functions(module)), np.random.default_rng(0)
    x = rng.normal(size=(6, 4)).astype(np.float32)
    (last, (inputs,), (to_y,)), (_, _, (to_a,)) = backward(function, [[x]])
    nudge, a = 1e-3 * rng.normal(size=(6, 4)), inputs[0].astype(np.float64)
    above, below = (
        last.evaluate(*(a + d if each.shape == a.shape else each for each in inputs))
        for d in (nudge, -nudge)
    )
    assert (to_y * (above - below)).sum() / 2 == pytest.approx((to_a * nudge).sum(), rel=1e-3)
