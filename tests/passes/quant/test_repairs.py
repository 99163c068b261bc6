"""A compile mends planted outliers by itself, and leaves a sound model alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialects import llm
from npuc.dialects.model.ports import GENERATE, Text
from npuc.dialects.step.simulate import logits_of
from npuc.importers.calibration import calibration_sequences
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import import_model
from npuc.ir.diagnostics import InputError
from npuc.ir.interpreter import Context, run_function
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.rewriting import functions
from npuc.ir.syntax import to_python
from npuc.ir.text import parse_module, print_module
from npuc.passes.quant.calibrate import Calibrate
from npuc.passes.quant.precision import precision_of
from npuc.passes.quant.repair_outliers import RepairOutliers
from npuc.passes.quant.repairs import is_helper
from npuc.passes.quant.smooth_outliers import SmoothOutliers
from npuc.passes.stages.quantization import QuantizationOptions, rewrites, rounding
from npuc.plugin import assert_same_results
from npuc.runtime.scoring import Score
from tests.checkpoints import PlainModel
from tests.commands import SMALL, succeeds
from tests.passes.quant import planted

TOKENS = [*b"A sentence that we have not seen: ", planted.UNSEEN, *b"31415. Now it ends, or would."]
REMEDIES = {
    planted.huge_channel: "split_channels",
    planted.huge_residual: "shrink_rows",
    planted.huge_embedding: "shrink_rows",
    planted.constant_residual: "centre_table",
    planted.still_key_bias: "centre_keys",
    planted.turning_key_bias: "widen_cache",
    planted.unseen_token: None,
}


def kl_of(module, exact):
    score = Score()
    score.add(logits_of(module, TOKENS), exact, TOKENS)
    return score.kl


def remedies_in(module):
    return {entry["remedy"] for entry in to_python(module.attributes.get("report.repairs")) or ()}


@pytest.mark.parametrize("plant", REMEDIES, ids=lambda plant: plant.__name__)
def test_a_planted_fault_is_mended_exactly(tmp_path, plant):
    model = planted.write_planted(tmp_path, plant)
    exact, mended, plain = PlainModel(model).logits(TOKENS), *map(import_model, [model] * 2)
    options = QuantizationOptions()
    run_pipeline(mended, ",".join(["name-tensors", *rewrites(options)]))
    np.testing.assert_allclose(logits_of(mended, TOKENS), exact, atol=5e-3)
    run_pipeline(mended, ",".join(rounding(options)))
    assert REMEDIES[plant] in {None, *remedies_in(mended)}

    options = QuantizationOptions(repair=False)
    unprobed = [step for step in rewrites(options) if step != "choose-probes"]
    run_pipeline(plain, ",".join([*unprobed, *rounding(options)]))
    # Compensated codes differ with the BLAS kernel, and give from 0.002 to 0.004 on so few tokens.
    assert kl_of(mended, exact) < 0.005 < 0.02 < kl_of(plain, exact)


@pytest.mark.extended
def test_a_small_first_value_becomes_zero_and_a_slight_key_bias_goes(tmp_path):
    def plant(tensors):
        layer, row = "model.layers.0.", tensors[planted.EMBEDDING][first]
        row = row * tensors[layer + "input_layernorm.weight"]
        values = tensors[layer + "self_attn.v_proj.weight"]
        values -= 0.8 * np.outer(values @ row, row) / (row @ row)
        tensors[layer + "self_attn.v_proj.bias"] *= 0
        planted.slight_key_bias(tensors)

    tokenizer = open_checkpoint(planted.write_planted(tmp_path / "plain", len)).tokenizer
    ((first, *_),) = calibration_sequences(tokenizer, 96)
    model = planted.write_planted(tmp_path / "planted", plant)
    for finely in (False, True):
        steps = [SmoothOutliers(tokens=96, prescribe=True, finely=finely), RepairOutliers()]
        run_pipeline(module := import_model(model), steps)
        assert ("centre_keys" in remedies_in(module)) == finely
        attention = next(op for op in module.walk() if isinstance(op, llm.AttentionOp))
        seen, arguments = {}, GENERATE.arguments(Text([first, *TOKENS]))
        (logits,) = run_function(next(functions(module)), arguments, Context(seen.__setitem__))
        assert (np.abs(seen[attention.value][0]).max() < 1e-4) == finely
    np.testing.assert_allclose(logits, PlainModel(model).logits([first, *TOKENS]), atol=2e-3)


@pytest.mark.extended
def test_a_budget_leaves_a_side_branch_its_8_bits(tmp_path):
    module = import_model(planted.write_planted(tmp_path, planted.huge_channel))
    options = QuantizationOptions(quant="fast", speed_budget=0.5, calibration_tokens=384)
    run_pipeline(module, ",".join(rewrites(options)))
    linears = [op for op in module.walk() if isinstance(op, llm.LinearOp)]
    assert {(is_helper(op), precision_of(op).weight_bits) for op in linears} == {(1, 8), (0, 4)}


def test_a_shift_of_all_the_logits_does_not_hide_a_noisy_head(tmp_path):
    model = planted.write_planted(tmp_path, planted.shifted_logits)
    exact, scores = PlainModel(model).logits(TOKENS), []
    for repair in (True, False):
        module, options = import_model(model), QuantizationOptions(repair=repair)
        run_pipeline(module, ",".join([*rewrites(options), *rounding(options)]))
        assert remedies_in(module) == ({"compensate"} if repair else set())
        scores.append(kl_of(module, exact))
    assert scores[0] < 0.75 * scores[1]


@pytest.mark.extended
@pytest.mark.parametrize("soc", ["SM7325", "SM8850"])
def test_the_repairs_compile_and_the_emulator_agrees(tmp_path, soc):
    model = planted.write_planted(tmp_path / "model", planted.several)
    flags = ("--soc", soc, *SMALL[2:], "--emulator-check", "all", "-o", tmp_path / "bundle")
    report = succeeds("compile", model, *flags, "--format", "json").json
    assert report["gate"]["kl"] < 0.005
    assert {"split_channels", "shrink_rows", "centre_keys"} <= {
        r["remedy"] for r in report["repairs"]
    }
    assert len(report["emulator"]["checked"]) >= 4


@pytest.mark.extended
def test_the_summary_names_the_repair(tmp_path):
    model = planted.write_planted(tmp_path / "model", planted.huge_channel)
    summary = succeeds("compile", model, *SMALL, "-o", tmp_path / "bundle").out
    assert "model.layers.0.mlp.swiglu: 1 huge channel split off (" in summary
    assert "%model.layers.0.mlp.down_proj.outliers" in (tmp_path / "bundle/model.mlir").read_text()


def test_probes_do_not_draw_the_budget(tmp_path):
    model, choices = planted.write_planted(tmp_path, planted.huge_residual), []
    for first in ("", "choose-probes,"):
        run_pipeline(module := import_model(model), f"{first}spend-budget{{tokens=128}}")
        choices.append([op.attributes.get("precision") for op in module.walk()])
    assert len(set(choices[0]) - {None}) > 1
    assert choices[0] == choices[1]


def test_8_bit_activations_are_calibrated_on_more_text():
    assert all("tokens=4096" in step for step in rounding(QuantizationOptions(quant="w8a8"))[:-1])
    assert not any("tokens=4096" in step for step in rounding(QuantizationOptions()))


def test_a_sound_model_gets_no_repair_and_is_run_twice(small_model, monkeypatch):
    monkeypatch.setattr(Calibrate, "samples", None)
    module, options = import_model(small_model), QuantizationOptions()
    run_pipeline(module, ",".join([*rewrites(options), *rounding(options)]))
    assert remedies_in(module) == set()


def test_ranges_are_measured_again_after_a_change(small_model):
    modules = [import_model(small_model) for _ in range(2)]
    for module, last in zip(modules, ("calibrate{reuse=true}", "calibrate"), strict=True):
        compensate = "compensate-weights{tokens=64 values-only=true calibrate=true}"
        run_pipeline(module, f"{compensate},fold-norms,{last}")
    assert print_module(modules[0]) == print_module(modules[1])


MLP = """func.func @f(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {{
  %w1 = llm.weight random(0, [40, 8]) : tensor<40x8xf32>
  %b1 = llm.weight random(1, [40]) : tensor<40xf32>
  %w2 = llm.weight random(2, [8, 40]) : tensor<8x40xf32>
  %a = llm.linear %x, %w1, %b1 : tensor<?x40xf32>
  %s = llm.sigmoid %a : tensor<?x40xf32>
  %h = llm.mul %a, %s {{repair.{}}} : tensor<?x40xf32>
  %y = llm.linear %h, %w2 : tensor<?x8xf32>
  func.return %y : tensor<?x8xf32>
}}"""


@given(st.lists(st.integers(0, 39), min_size=1, max_size=40))
def test_any_channels_can_be_split_off(channels):
    text = MLP.format(f"split_channels = {{with = {channels}}}")
    assert_same_results(parse_module(text), "repair-outliers")


@pytest.mark.parametrize(
    ("mark", "cause"),
    [
        ("split_channels = {with = [40]}", "must list channels from 0 to 39"),
        ("split_channels = 3", "must be a dictionary"),
        ("centre_keys = {}", "not plain softmax attention"),
        ("shrink_rows = {with = 1.0}", "only norms depend on"),
    ],
)
def test_a_wrong_mark_is_refused(mark, cause):
    with pytest.raises(InputError, match=cause):
        run_pipeline(parse_module(MLP.format(mark)), "repair-outliers")
