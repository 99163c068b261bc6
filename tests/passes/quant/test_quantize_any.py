"""The quantization passes on generated modules, such as people might write by hand."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from npuc.dialects import llm
from npuc.ir.diagnostics import InputError
from npuc.ir.interpreter import run_function
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.rewriting import functions, returned
from npuc.ir.tensors import from_real, to_real
from npuc.ir.text import parse_module, print_module
from npuc.passes.quant.ranges import is_float
from npuc.passes.quant.samples import random_argument
from tests.ir.modules import modules


def results(module):
    """On the first of the inputs that calibration draws."""
    function, random = next(functions(module)), np.random.RandomState(0)
    arguments = [from_real(random_argument(each, random), each) for each in function.args]
    found = run_function(function, arguments)
    return [to_real(*pair) for pair in zip(found, returned(function).operands, strict=True)]


@pytest.mark.extended
@settings(max_examples=60, phases=[Phase.generate])
@given(modules(quantized=True), st.sampled_from(["", "compensate-weights{tokens=128},"]))
def test_any_module_is_quantized_whole_and_keeps_its_results(sample, rounding):
    module = sample.module
    expected, refusal = results(module), None
    try:
        run_pipeline(
            module, f"smooth-outliers{{tokens=64}},{rounding}calibrate{{tokens=128}},quantize"
        )
    except InputError as error:
        refusal = str(error)
    if refusal:
        assert "NaN" in refusal
        return
    text = print_module(module)
    assert "range" not in text
    assert print_module(parse_module(text)) == text
    for op in module.walk():
        feeds_a_cast = all(isinstance(u.operation, llm.CastOp) for r in op.results for u in r.uses)
        assert feeds_a_cast or isinstance(op, llm.CastOp) or not any(map(is_float, op.results))
    for ours, exact in zip(results(module), expected, strict=True):
        assert np.median(np.abs(ours - exact)) <= 0.05 * np.abs(exact).max() + 1e-3
