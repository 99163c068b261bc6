"""The passes that turn one function into step programs keep its logits, for any decoder."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.dialects.builtin import ModuleOp

from npuc.dialects.step.simulate import logits_of
from npuc.importers.config import as_float32_tuple, plain_frequencies
from npuc.importers.decoder import DecoderConfig
from npuc.importers.model import import_model
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.pipeline import parse_pipeline
from npuc.ir.text import parse_module, print_module
from npuc.ir.weights import Weight
from npuc.passes.options import CompileOptions
from npuc.passes.pipelines import compile_pipeline
from tests.checkpoints import write_checkpoint

CONTEXT = 12


@st.composite
def decoders(draw):
    kv_heads, size = draw(st.integers(1, 2)), draw(st.sampled_from([2, 4]))
    config = DecoderConfig(
        family="any",
        layers=draw(st.integers(1, 2)),
        width=draw(st.integers(4, 9)),
        mlp_width=draw(st.integers(2, 9)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_size=size,
        vocabulary=23,
        norm_epsilon=1e-5,
        rope_frequencies=as_float32_tuple(plain_frequencies(100.0, size)),
        longest_context=CONTEXT,
        tied=False,
        biased=draw(st.sampled_from([frozenset(), frozenset({"q_proj", "v_proj"})])),
        qk_norm=draw(st.booleans()),
    )
    shapes = enumerate(config.tensor_shapes().items())
    weights = {name: Weight("random", (seed, shape, 0.5)) for seed, (name, shape) in shapes}
    return ModuleOp([config.function(weights)])


@st.composite
def pipelines(draw):
    keys, values = (draw(st.sampled_from(["rows", "columns"])) for _ in range(2))
    chunk = draw(st.integers(2, CONTEXT))
    return [
        "name-tensors",
        f"bind-kv-cache{{context={CONTEXT} keys={keys} values={values}}}",
        f"shard{{max-size={draw(st.sampled_from([400, 1000, 10**6]))}}}",
        f"specialize{{prefill={chunk},2x2 decode=1 head-rows={draw(st.integers(0, 3))}}}",
        "outline",
        f"assign-io{{convention={draw(st.sampled_from(['genie', 'plain']))}}}",
        "clean-up",
    ]


@pytest.mark.extended
@settings(max_examples=15)
@given(
    decoders(),
    pipelines(),
    st.lists(st.integers(0, 22), min_size=1, max_size=CONTEXT),
    st.lists(st.integers(1, 5), max_size=CONTEXT),
)
def test_each_pass_keeps_the_logits_however_the_tokens_are_chunked(module, steps, tokens, chunks):
    expected = logits_of(module, tokens)
    for number, step in enumerate(steps):
        run_pipeline(module, step)
        found = logits_of(module, tokens, chunks if number else None)
        np.testing.assert_allclose(found, expected, atol=2e-4, err_msg=step)


@settings(max_examples=5)
@given(decoders())
def test_names_are_unique_and_stable(module):
    run_pipeline(module, "name-tensors")
    names = [result.name_hint for op in module.walk() for result in op.results]
    assert None not in names
    assert len(set(names)) == len(names)
    assert "model.layers.0.mlp.down_proj" in names
    text = print_module(module)
    run_pipeline(module, "name-tensors")
    assert print_module(module) == text


@pytest.mark.extended
@pytest.mark.parametrize(("family", "mode"), [("qwen3", "hybrid"), ("qwen2", "npu-prefill")])
def test_the_ir_prints_and_parses_back_after_every_pass(tmp_path, family, mode):
    module = import_model(write_checkpoint(tmp_path, family, num_hidden_layers=1))
    options = CompileOptions(soc="SM8650", mode=mode, context=32, chunk=8, extra_graphs=False)
    for step in parse_pipeline(compile_pipeline(options)):
        run_pipeline(module, [step])
        text = print_module(module)
        parsed = parse_module(text)
        assert print_module(parsed) == text, step.name
        assert parsed.is_structurally_equivalent(module), step.name
