"""`--quant fast`: a budget of cycles, and a 4-bit LM head whose best tokens are scored again."""

import math

import numpy as np
import pytest

from npuc.dialects import llm, qdq
from npuc.dialects.step.simulate import logits_of
from npuc.importers.model import import_model
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.tensors import shape_of
from npuc.passes.stages.quantization import QuantizationOptions, rewrites, rounding
from tests.checkpoints import PlainModel, write_checkpoint
from tests.commands import SMALL, refusal, succeeds

TOKENS = list(b"Words that calibration has not seen.")


def test_the_likeliest_tokens_of_a_4_bit_head_are_scored_precisely(small_model):
    exact, errors = PlainModel(small_model).logits(TOKENS), []
    for rescore in ("", "rescore-head,"):
        narrow = "assign-precision{precision=w4a16-pc modules=lm_head}"
        module = import_model(small_model)
        run_pipeline(module, f"{narrow},{rescore}calibrate{{tokens=256}},quantize{{kv-bits=16}}")
        difference = logits_of(module, TOKENS) - exact
        errors.append(np.abs(difference[range(len(exact)), exact.argmax(axis=1)]).mean())
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize("share", [0.5, 0.7])
def test_the_weights_stream_within_the_budget(small_model, share):
    options = QuantizationOptions(quant="fast", speed_budget=share, calibration_tokens=256)
    module = import_model(small_model)
    run_pipeline(module, ",".join([*rewrites(options), *rounding(options)]))
    weights = [op.weight for op in module.walk() if isinstance(op, llm.LinearOp)]
    sizes = np.array([math.prod(shape_of(weight)) for weight in weights])
    bits = np.array([qdq.encoding_of(weight).bits or 8 for weight in weights])
    assert share - 0.03 < sizes @ bits / 8 / sizes.sum() <= share
    (table,) = (op.table for op in module.walk() if isinstance(op, llm.EmbeddingOp))
    assert qdq.encoding_of(table).bits is None


@pytest.mark.extended
@pytest.mark.parametrize("soc", ["SM8350", "SM8450", "SM8650"])
def test_the_emulator_rescores_as_the_twin_does(small_model, tmp_path, soc):
    flags = ("--soc", soc, *SMALL[2:-2], "--verify-rows", 4, "--calibration-tokens", 512)
    flags += ("--quant", "fast", "--speed-budget", 0.5, "--emulator-check", "all")
    report = succeeds("compile", small_model, *flags, "-o", tmp_path, "--format", "json").json
    heads = [part for part in report["emulator"]["checked"] if part["part"] == "the LM head"]
    assert len(heads) == 3
    assert min(part["ratio"] for part in heads) > 35
    assert "ScatterNd" in (tmp_path / "graphs" / "head_ar1_1_of_1.json").read_text()


@pytest.mark.extended
def test_a_verify_step_rescores_more_logits_than_vtcm_holds(tmp_path):
    model = write_checkpoint(tmp_path / "model", vocab_size=73728, num_hidden_layers=1)
    flags = ("--soc", "SM7550", *SMALL[2:], "--verify-rows", 16, "--calibration-tokens", 128)
    flags += ("--quant", "fast", "--speed-budget", 0.5, "--no-gate")
    succeeds("compile", model, *flags, "-o", bundle := tmp_path / "bundle")
    assert "ScatterNd" in (bundle / "graphs" / "verify_ar16_cl64_1_of_1.json").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--speed-budget", 0.6], "no use without --quant fast"),
        (["--quant", "fast", "--speed-budget", 60], "from 0.5 to 1"),
        (["--quant", "fast", "--speed-budget", "nan"], "must be a number"),
    ],
)
def test_a_budget_that_means_nothing_is_refused(small_model, flags, cause):
    assert cause in refusal("compile", small_model, *SMALL, *flags, "--print-pipeline")
