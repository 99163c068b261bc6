"""Rough products, and the methods that round better than GPTQ alone."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialects import llm
from npuc.importers.model import import_model
from npuc.ir import blobs
from npuc.ir.interpreter import run_function
from npuc.ir.parallel import Threads
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_python
from npuc.ir.tensors import shape_of, tensor, to_real
from npuc.ir.text import parse_module, print_module
from npuc.passes.quant import products
from npuc.passes.quant.compensate_weights import CompensateWeights
from npuc.passes.quant.couplings import note_couplings, round_coupled
from npuc.passes.quant.grids import npu_grid
from npuc.passes.quant.moments import second_moments
from npuc.passes.quant.precision import PRECISIONS
from npuc.passes.quant.products import Factor
from npuc.passes.quant.rounding import Compensator, round_to_nearest
from npuc.passes.quant.sweep import Sweep

SIZES = st.integers(1, 70) | st.sampled_from([256, 257, 2100])
ONE_PRODUCT = """func.func @f(%x: tensor<?x256xf32>) -> tensor<?x256xf32> {
  %w = llm.weight random(0, [256, 256]) : tensor<256x256xf32>
  %b = llm.weight random(1, [256], 9.0) : tensor<256xf32>
  %y = llm.linear %x, %w, %b : tensor<?x256xf32>
  func.return %y : tensor<?x256xf32>
}"""


@pytest.fixture(scope="module")
def is_rough():
    return products.is_worthwhile(256)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error_of(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@settings(max_examples=25)
@given(st.integers(1, 140), st.integers(1, 110), SIZES, st.booleans())
def test_a_product_of_any_shape_and_layout_is_near_numpys(is_rough, rows, columns, terms, by_rows):
    a = normal(0, rows, terms) * np.float32(10) ** (4 * normal(1, rows, 1))
    b = normal(2, columns, terms) if by_rows else normal(2, terms, columns).T
    frame = np.full((rows + 1, columns + 1), 7, np.float32)
    Factor.of(a, is_rough).times(Factor.of(b, is_rough), frame[:-1, :-1])
    usual = np.outer(*(np.linalg.norm(x, axis=1) for x in (a, b))) / terms**0.5
    assert (np.abs(frame[:-1, :-1] - a @ b.T) < 0.06 * usual).all()
    assert {*frame[-1], *frame[:, -1]} == {7}


def test_a_nan_reaches_just_its_own_row_or_column():
    a, b = normal(0, 256, 300), normal(1, 300, 256)
    a[5, 299] = b[0, 9] = np.nan
    np.testing.assert_array_equal(np.isnan(products.product(a, b.T)), np.isnan(a @ b))


@pytest.mark.parametrize("constant", [0, 300])
def test_a_sweep_is_rough_only_where_that_adds_little_noise(is_rough, constant):
    function, x = next(functions(parse_module(ONE_PRODUCT))), normal(3, 2, 150, 256)
    x[..., 7] += constant
    sweep = Sweep(function, [[x[0]], [x[1]]], may_be_rough=True)
    for op in sweep.ops():
        sweep.run(op)
        found = sweep[op.result][1]
    (expected,) = run_function(function, [x[1]])
    np.testing.assert_allclose(found[0], expected[0], atol=1e-3)
    is_exact = np.allclose(found, expected, atol=1e-3)
    assert is_exact == bool(constant or not is_rough)
    assert error_of(found, expected) < 0.015


def test_rough_compensation_does_as_well_as_float_on_other_rows(monkeypatch):
    width, make_grid = 600, partial(npu_grid, PRECISIONS["w4a16-pc"])
    mixing = normal(0, width, width) * np.float32(0.99) ** np.arange(width, dtype="f")[:, None]
    x, unseen, weight = normal(1, 1500, width) @ mixing, normal(2, 200, width), normal(3, 40, width)

    def cost(values):
        return np.square(unseen @ (mixing @ (values - weight).T)).sum()

    def compensated():
        with Threads() as threads:
            moments, spread = second_moments([x[:700], x[700:]], None, threads)
        assert error_of(moments, x.T @ x) < 0.01
        return Compensator(moments, len(x), None, 0.005, 1, spread).round(weight, make_grid).values

    rough = cost(compensated())
    monkeypatch.setattr(products, "_kernels", lambda: None)
    assert rough == pytest.approx(cost(compensated()), rel=0.1)
    assert rough < 0.25 * cost(round_to_nearest(weight, make_grid, with_values=True).values)


@pytest.mark.parametrize("name", ["w4a16-pc", "w4a16-b16"])
def test_coupled_outputs_make_up_for_each_other(name):
    op = next(op for op in parse_module(ONE_PRODUCT).walk() if isinstance(op, llm.LinearOp))
    weight = normal(0, 256, 32) * np.exp(normal(4, 256, 1) / 4)
    assert note_couplings(op, weight, normal(1, 600, 256)) == 1, "unrelated outputs are left"
    mixing = np.kron(np.eye(4, dtype="f"), normal(2, 5, 64))
    promised = note_couplings(op, weight, normal(3, 600, 20) @ mixing)
    make_grid = partial(npu_grid, PRECISIONS[name])
    nearest = partial(round_to_nearest, make_grid=make_grid, with_values=True)
    coupled = round_coupled(op, weight, nearest)
    ours, plain = (
        np.square(mixing @ (x.values - weight)).sum() for x in (coupled, nearest(weight))
    )
    assert ours / plain == pytest.approx(promised, rel=0.5)
    assert ours < 0.4 * plain
    codes, element = coupled.stored()
    stored = to_real(codes.read(), tensor(weight.shape, element))
    np.testing.assert_allclose(stored, coupled.values, atol=1e-5)
    assert not op.attributes


def test_outputs_with_almost_no_gradient_are_not_given_huge_errors():
    """As in OLMo 2's queries, where a norm's weight is all but zero in most channels."""
    op = next(op for op in parse_module(ONE_PRODUCT).walk() if isinstance(op, llm.LinearOp))
    weight, gains = normal(0, 256, 32), np.where(np.arange(256) % 4, 1e-3, 1).astype("f")
    mixing = np.kron(np.eye(4, dtype="f"), normal(2, 5, 64))
    assert note_couplings(op, weight, normal(3, 600, 20) @ mixing * gains) < 0.5
    make_grid = partial(npu_grid, PRECISIONS["w4a16-pc"])
    nearest = partial(round_to_nearest, make_grid=make_grid, with_values=True)
    coupled, plain = round_coupled(op, weight, nearest), nearest(weight)
    assert error_of(coupled.values, weight) < 2 * error_of(plain.values, weight)


def test_a_later_projection_undoes_what_an_earlier_one_rounded_away():
    text = """func.func @f(%x: tensor<?x16xf32>) -> tensor<?x16xf32> {
      %coarse = llm.weight random(0, [16, 16]) : tensor<16x16xf32>
      %a = llm.linear %x, %coarse {precision = "w4a16-pc"} : tensor<?x16xf32>
      %fine = llm.weight random(1, [16, 16]) : tensor<16x16xf32>
      %b = llm.linear %x, %fine : tensor<?x16xf32>
      %y = llm.add %a, %b : tensor<?x16xf32>
      func.return %y : tensor<?x16xf32>
    }"""

    def result(*passes):
        run_pipeline(module := parse_module(text), passes)
        return run_function(next(functions(module)), [normal(9, 50, 16)])[0]

    plain, aimed = (result(CompensateWeights(aimed_tokens=count)) for count in (0, 512))
    assert error_of(aimed, result()) < 0.3 * error_of(plain, result())


def test_couplings_pass_through_text_and_are_gone_once_the_weights_are_rounded(small_model):
    module = import_model(small_model)
    op = next(x for x in module.walk() if isinstance(x, llm.LinearOp))
    rows, inputs = shape_of(op.weight)
    note_couplings(op, normal(0, rows, inputs), normal(1, 600, 3) @ normal(2, 3, rows))
    text = print_module(module)
    assert "couplings" in text
    run_pipeline(module := parse_module(text), "calibrate{tokens=32},quantize")
    assert "couplings" not in print_module(module)
    reference = blobs.load(to_python(module.attributes["report.reference"]))
    assert b"llm.linear" in reference.tobytes()
    assert b"couplings" not in reference.tobytes()
