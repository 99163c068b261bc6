"""What becomes of a GGUF file's blocks in a compile."""

import pytest

from npuc.dialects import blocks
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.model import import_model
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.text import weights_in
from tests.checkpoints import PlainModel, write_checkpoint
from tests.commands import SMALL, succeeds
from tests.importers.gguf_files import write_gguf


def quantized_file(folder, kind):
    return write_gguf(folder / "model.gguf", write_checkpoint(folder, num_hidden_layers=1), kind)


def rows_of_blocks(weights):
    held = (blocks.blocks_of(part) for weight in weights for part in weight.walk())
    return {row.tobytes() for packed, _ in filter(None, held) for row in packed.read()}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "mode"), [("Q8_0", "cpu"), ("Q4_0", "cpu"), ("Q4_0", "npu-prefill")]
)
def test_blocks_reach_the_cpu_unchanged(tmp_path, kind, mode):
    path = quantized_file(tmp_path, kind)
    module = import_model(path)
    run_pipeline(module, succeeds("compile", path, *SMALL, "--mode", mode, "--print-pipeline").out)
    on_cpu = [op for op in module.walk() if op.name.startswith("cpu.")]
    feeding = {value.owner for op in on_cpu for value in op.operands if hasattr(value, "op")}
    used = rows_of_blocks(weight for op in {*on_cpu, *feeding} for weight in weights_in(op))
    assert used == rows_of_blocks(open_checkpoint(path).weights.values())


@pytest.mark.extended
def test_the_npu_gives_the_files_tokens_and_says_what_requantizing_cost(tmp_path):
    path = quantized_file(tmp_path, "Q4_0")
    summary = succeeds("compile", path, *SMALL, "-o", tmp_path / "bundle").out
    assert "requantizing from Q4_0" in summary
    prompt, expected = PlainModel(path).clear_prompt()
    greedy = ("--raw", "--temperature", 0, "--max-tokens", len(expected), "--format", "json")
    assert (
        succeeds("run", tmp_path / "bundle", "--prompt", prompt, *greedy).json["tokens"] == expected
    )
