"""Gemma, Phi and the other families beside transformers, alone and in multimodal checkpoints."""

import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint, read_config
from npuc.importers.model import import_model
from npuc.ir.diagnostics import InputError
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.text import print_module
from tests.importers import converted
from tests.importers.cases import ROWS, TOKENS, recorded_logits
from tests.importers.families import CASES, FULL, MIXTURES, SLIDING, TYPICAL, wrap, write_case
from tests.importers.test_checkpoint import JSON_VALUES, edit_config, edit_tensors, refusal


def assert_matches(module, name):
    expected = recorded_logits("transformers_families")[name]
    np.testing.assert_allclose(logits_of(module, TOKENS)[ROWS], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(tmp_path, name):
    assert_matches(import_model(write_case(tmp_path, name)), name)


@pytest.mark.parametrize("name", converted.CHANGES)
def test_what_llama_cpp_converted_is_the_same_model(tmp_path, name):
    with zipfile.ZipFile(converted.ARCHIVE) as archive:
        models = archive.extract(f"{name}.gguf", tmp_path), converted.write_narrow(tmp_path, name)
    got, expected = (logits_of(import_model(each), TOKENS) for each in models)
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["phi3", "phi3-short-text", "ministral3"])
def test_a_context_settles_what_depends_on_length(tmp_path, name):
    module = import_model(write_case(tmp_path, name))
    run_pipeline(module, f"fit-context{{context={len(TOKENS)}}}")
    assert "by_length" not in print_module(module)
    assert_matches(module, name)


@pytest.mark.parametrize(
    ("name", "outer", "prefix"),
    [
        ("gemma3", ("gemma3", "Gemma3ForConditionalGeneration"), "language_model.model."),
        ("gemma4", ("gemma4", "Gemma4ForConditionalGeneration"), "model.language_model."),
        ("ministral3", ("mistral3", "Mistral3ForConditionalGeneration"), "language_model.model."),
        ("qwen3_5", ("qwen3_5", "Qwen3_5ForConditionalGeneration"), "model.language_model."),
        ("gemma3-capped", ("gemma3", "Gemma3ForConditionalGeneration"), "language_model.model."),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, capsys, name, outer, prefix):
    folder = wrap(write_case(tmp_path, name), *outer, prefix, eos_token_id=[7, 8])
    assert_matches(import_model(folder), name)
    assert "only the text model is taken, which leaves out vision_tower" in capsys.readouterr().err
    assert open_checkpoint(folder).tokenizer.end_tokens == (7, 8)


def test_projections_that_sharing_layers_never_read_may_be_stored(tmp_path):
    folder, name = write_case(tmp_path, "gemma4"), "model.layers.{}.self_attn.k_proj.weight"
    edit_tensors(folder, lambda t: t.update({name.format(2): t[name.format(0)] * 2}))
    assert_matches(import_model(folder), "gemma4")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block = true makes it a mixture of"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no earlier layer of the same kind"),
        ("gemma4", {"num_kv_shared_layers": 5}, "no earlier layer of the same kind"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma4", {"vocab_size_per_layer_input": 256}, "differs from vocab_size"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"hidden_activation": "relu"}, 'hidden_activation = "relu"'),
        ("gemma3", {"layer_types": [SLIDING, FULL]}, "describes 2 of the 3 layers"),
        ("gemma3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("phi3", {"partial_rotary_factor": 0.5}, "must be a list of 4 positive numbers"),
        ("phi3", {"partial_rotary_factor": 0.2}, "must leave an even number"),
        ("smollm3", {"no_rope_layers": [1, 2, 1, 0]}, "no_rope_layers"),
        ("granite", {"model_type": "phimoe", "num_local_experts": 8}, "unknown architecture"),
        ("granite", {"num_local_experts": 8}, "num_local_experts = 8 makes it a mixture of"),
        ("mixtral", {"num_experts_per_tok": 9}, "is more than the model's 8 experts"),
        ("mixtral", {"num_local_experts": 9}, "experts.8.w1.weight is missing"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("qwen3_moe", {"mlp_only_layers": "0"}, "must be a list of layers' numbers"),
        ("qwen3-yarn", {"model_type": "qwen2_5_vl", "vision_config": {"depth": 2}}, "vision model"),
        ("gemma3", {"model_type": "gemma3", "architectures": None}, "text_config is missing"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, changes, named):
    edit_config(folder := write_case(tmp_path, name), **changes)
    assert named in refusal(folder)


@pytest.mark.extended
@pytest.mark.parametrize("name", TYPICAL | MIXTURES)
@given(data=st.data())
def test_any_settings_are_read_or_refused(tmp_path_factory, name, data):
    folder = write_case(tmp_path_factory.getbasetemp() / "any-family", name)
    settings = json.loads((folder / "config.json").read_text())
    part = data.draw(
        st.sampled_from([settings, *(v for v in settings.values() if type(v) is dict)])
    )
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(JSON_VALUES)
    edit_config(folder, **settings)
    try:
        outcome = repr(read_config(folder).rope_frequencies)
    except InputError as error:
        outcome = str(error)
    assert not outcome.startswith("(nan")
    assert "the family" not in outcome  # which is how a crash is reported


@pytest.mark.parametrize(("name", "layers"), [("gemma3", 2), ("gemma4", 4), ("granite", 1)])
def test_a_short_model_keeps_each_kind_of_layer(tmp_path, name, layers):
    checkpoint = open_checkpoint(write_case(tmp_path, name))
    assert checkpoint.first_layers(1).config.layers == layers
