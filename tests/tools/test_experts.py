"""Mixtures of experts through a whole compile: on the emulator, at the gate, and in estimates."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from npuc.dialects import llm
from npuc.dialects.qnn.slots import MUX
from npuc.dialects.step.simulate import logits_of
from npuc.importers.model import import_model
from npuc.ir.rewriting import functions
from npuc.ir.text import parse_module
from npuc.passes.quant.rare_experts import reach_rare_experts
from npuc.passes.quant.sweep import Sweep
from npuc.plugin import assert_same_results
from npuc.runtime.executors import graph_loader
from npuc.targets.bundle.manifest import Bundle
from tests.commands import SMALL, npuc, refusal, succeeds
from tests.importers.families import CASES, MIXTURES, write_case
from tests.passes.quant import planted

FAULTS = Path(__file__).with_name("faults.py")
CPU = ("--mode", "cpu", *SMALL[2:6])
ON_THE_EMULATOR = (*SMALL[2:-1], "all")
MIXTURE = """func.func @f(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {{
  %router = llm.weight random(0, [4, 8]) : tensor<4x8xf32>
  %w1 = llm.weight random(1, [24, 8]) : tensor<24x8xf32>
  %w2 = llm.weight random(2, [24, 8]) : tensor<24x8xf32>
  %w3 = llm.weight random(3, [32, 6]) : tensor<32x6xf32>
  %scores = llm.linear %x, %router : tensor<?x4xf32>
  %best, %at = llm.top_k %scores {{k = 2}} : tensor<?x2xf32>, tensor<?x2xi32>
  %gate = llm.indexed_linear %x, %w1, %at {{experts = 4}} : tensor<?x2x6xf32>
  %up = llm.indexed_linear %x, %w2, %at {{experts = 4}} : tensor<?x2x6xf32>
  %h = llm.swiglu %gate, %up {} : tensor<?x2x6xf32>
  %down = llm.indexed_linear %h, %w3, %at {{experts = 4}} : tensor<?x2x8xf32>
  %y = llm.mix %down, %best : tensor<?x8xf32>
  func.return %y : tensor<?x8xf32>
}}"""


def compiled(model, folder, *flags):
    return succeeds("compile", model, *flags, "-o", folder / "bundle", "--format", "json").json


def with_tied_routers(folder):
    """Pairs of experts score all but alike, and each token takes one of a pair."""
    path = write_case(folder, "granitemoe", num_experts_per_tok=1) / "model.safetensors"
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    for name, values in tensors.items():
        if ".router." in name:
            values[1::2] = values[::2] + 1e-4 * np.roll(values[::2], 1, axis=1)
        elif ".down_proj" in name:
            values *= 4
    save_file(tensors, path)
    return folder


@settings(max_examples=10)
@given(st.lists(st.integers(0, 23), min_size=1, max_size=24))
def test_any_channels_of_any_experts_can_be_split_off(channels):
    text = MIXTURE.format(f"{{repair.split_channels = {{with = {channels}}}}}")
    assert_same_results(parse_module(text), "repair-outliers")


def test_calibration_reaches_an_expert_that_no_row_chose():
    (function,) = functions(parse_module(MIXTURE.format("")))
    sweep = Sweep(function, [[np.random.default_rng(0).standard_normal((64, 8), np.float32)]])
    for op in sweep.ops():
        if isinstance(op, llm.TopKOp):
            sweep[op.scores] = [sweep[op.scores][0] - np.float32([0, 0, 100, 0])]
            sweep.run(op)
            before = sweep[op.indices][0].copy()
            reach_rare_experts(op, sweep)
            after = sweep[op.indices][0]
        else:
            sweep.run(op)
    assert ((before == 2).sum(), (after == 2).sum(), (after[:, 0] == 2).sum()) == (0, 8, 1)
    assert (before != after).any(axis=1).sum() == 8


def test_experts_may_be_stored_joined_or_apart(tmp_path):
    path = write_case(tmp_path, "qwen3_moe") / "model.safetensors"
    expected, tensors = logits_of(import_model(tmp_path), [5, 90, 7]), load_file(path)
    for block in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{block}.experts.{at}.{x}_proj.weight") for at in range(6)])
            for x in ("gate", "up", "down")
        )
        tensors[f"{block}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{block}.experts.down_proj"] = down
    save_file(tensors, joined := tmp_path / "joined.safetensors")
    joined.replace(path)
    np.testing.assert_array_equal(logits_of(import_model(tmp_path), [5, 90, 7]), expected)


@pytest.mark.extended
def test_decode_reads_only_the_chosen_experts_and_prefill_drops_none(tmp_path):
    model = planted.write_planted(tmp_path / "model", planted.huge_expert, **CASES["qwen3_moe"])
    report = compiled(model, tmp_path, "--soc", "SA8255", *ON_THE_EMULATOR)
    assert max(step["kl"] for step in report["gate"]["steps"].values()) < 0.02
    assert {each["remedy"] for each in report["repairs"]} >= {"split_channels", "shrink_rows"}
    bundle = Bundle.open(tmp_path / "bundle")
    for step, slots in zip(bundle.manifest.steps, (6, 2), strict=True):
        graph = graph_loader(bundle)(step.graphs()[0])
        muxes = [x for x in graph.nodes if x.type == MUX and x.source.startswith("model.layers.1.")]
        assert [len(mux.inputs) for mux in muxes] == [1 + 6] * 3 * slots
        checked = {x["part"] for x in report["emulator"]["checked"] if x["graph"] == graph.name}
        assert {"layer 0", "layer 1"} <= checked
    assert npuc("diff", bundle.path, "-o", tmp_path / "page.html").status == 0


@pytest.mark.extended
@pytest.mark.parametrize("flags", [SMALL, CPU], ids=["npu", "cpu"])
def test_near_ties_do_not_fail_the_gate(tmp_path, flags):
    model = with_tied_routers(tmp_path / "model")
    gate = compiled(model, tmp_path, *flags, "--max-kl", "0.004", "--gate-tokens", "256")["gate"]
    assert gate["near_ties"]["kl"] < 0.004 < gate["kl"]
    assert gate["near_ties"]["share"] > 0


@pytest.mark.extended
def test_near_ties_do_not_hide_a_router_that_chooses_wrongly(tmp_path):
    fault = ("--load", FAULTS, "--after", "quantize=swap-experts", "-o", tmp_path / "bundle")
    flags = (*SMALL, "--max-kl", "0.004", "--gate-tokens", "256", *fault)
    said = refusal("compile", with_tied_routers(tmp_path / "model"), *flags, status=1)
    assert "model.layers.1.block_sparse_moe.router" in said


def test_a_plan_counts_all_the_experts_for_memory(tmp_path):
    model = write_case(tmp_path, "qwen3_moe")
    plan = succeeds("compile", model, *SMALL, "--dry-run", "--format", "json").json
    sizes = json.loads((model / "config.json").read_text())
    expert = 3 * sizes["hidden_size"] * sizes["moe_intermediate_size"]
    assert plan["parameters"] - plan["active"] == sizes["num_hidden_layers"] * (6 - 2) * expert
    assert 1 <= plan["shards"][0]["weights"] / plan["parameters"] < 1.25


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags",
    [
        "--soc SA8797",
        "--soc SM8450",
        "--soc SM8650 --quant w4a16",
        "--soc SM8650 --quant auto",
        "--soc SM8650 --mode npu-prefill",
        "--soc SM8650 --verify-rows 3 --max-shard-size 150kB",
        "--soc SM8650 --lowering baseline",
        "--soc SM8650 --pin layers.1=cpu",
        "--mode cpu --quant q4_0",
    ],
)
@pytest.mark.parametrize("case", [*MIXTURES, "qwen3_moe-sparse"])
def test_each_family_compiles_in_each_way_and_replies(tmp_path, case, flags):
    compiled(write_case(tmp_path / "model", case), tmp_path, *flags.split(), *SMALL[2:6])
    assert succeeds("run", tmp_path / "bundle", "--prompt", "Hello", "--max-tokens", "4").out
