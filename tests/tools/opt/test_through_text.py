"""The IR is the whole truth: going through text at any point gives the same bundle."""

from pathlib import Path

import pytest

from npuc.ir.text import load_module, print_module
from npuc.tools.cli import opt
from tests.checkpoints import write_checkpoint
from tests.commands import SMALL, succeeds


def npuc_opt(*words):
    assert opt.main([str(word) for word in words]) == 0


def graphs(bundle):
    """The QNN graphs, and the CPU's calls."""
    files = [*bundle.glob("graphs/*.json"), *bundle.glob("cpu/calls.json")]
    assert files
    return {path.name: path.read_text() for path in files}


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["hybrid", "npu-prefill", "cpu"])
def test_cutting_the_pipeline_at_every_pass_gives_the_same_graphs(tmp_path, mode):
    model = write_checkpoint(tmp_path / "model", "qwen3", num_hidden_layers=1)
    pipeline = succeeds("compile", model, *SMALL, "--mode", mode, "--print-pipeline").out
    succeeds("compile", model, *SMALL, "--mode", mode, "-o", tmp_path / "compiled")
    succeeds("import", model, "-o", tmp_path / "0.mlir")
    npuc_opt(tmp_path / "0.mlir", "--pipeline", pipeline, "-o", tmp_path / "whole.mlir")
    for number, step in enumerate(pipeline.split(","), 1):
        last = tmp_path / f"{number}.mlir"
        generic = ["--print-op-generic"] * (number % 2)
        npuc_opt(tmp_path / f"{number - 1}.mlir", "--pipeline", step, "-o", last, *generic)
    assert print_module(load_module(last)) == (tmp_path / "whole.mlir").read_text()
    succeeds("emit", last, "-o", tmp_path / "emitted")
    assert graphs(tmp_path / "emitted") == graphs(tmp_path / "compiled")


@pytest.mark.extended
def test_a_block_written_by_hand_compiles_and_keeps_its_results(tmp_path):
    block = Path(__file__).with_name("attention_block.mlir")
    pipeline = succeeds("compile", block, *SMALL, "--print-pipeline").out
    succeeds("compile", block, *SMALL, "-o", tmp_path / "compiled")
    flags = ["--check-results", "--print-debuginfo"]
    npuc_opt(block, "--pipeline", pipeline, *flags, "-o", tmp_path / "lowered.mlir")
    succeeds("emit", tmp_path / "lowered.mlir", "-o", tmp_path / "emitted")
    assert graphs(tmp_path / "emitted") == graphs(tmp_path / "compiled")
    assert list((tmp_path / "compiled").glob("*.bin"))
