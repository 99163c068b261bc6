"""A traced model's adapters, against PEFT itself."""

import numpy as np
import peft
import pytest
import torch

import npuc
from benchmarks.traced.small_models import small_model
from npuc.runtime.stepper import Stepper
from tests.checkpoints import write_checkpoint
from tests.traced.test_tracing import CPU, TOKENS, logits, saved

pytestmark = pytest.mark.torch


def test_a_fused_interleaved_projection_takes_what_peft_saved(tmp_path):
    model = small_model("gpt_neox")
    source, base = (
        saved(model, tmp_path / "model", write_checkpoint(tmp_path / "words")),
        logits(model),
    )
    bundle = npuc.compile(source, tmp_path / "bundle", **CPU, adapter_rank=4, gate=False)
    torch.manual_seed(0)
    patterns = {"rank_pattern": {"dense": 2}, "alpha_pattern": {"dense_h_to_4h": 3}}
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "use_rslora": True}
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=1, **settings, **patterns))
    adapted.save_pretrained(tmp_path / "lora")
    assert npuc.adapt(bundle, tmp_path / "lora", tmp_path / "file")["gate"]["kl"] < 1e-5
    with Stepper(bundle) as stepper:
        stepper.adapt(tmp_path / "file")
        expected = logits(adapted.eval())
        error = np.abs(stepper.prefill(TOKENS, 0) - expected).max()
    assert error < np.abs(base - expected).max() / 100
