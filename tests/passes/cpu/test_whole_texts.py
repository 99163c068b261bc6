"""Entries that read whole texts mean the same once they are kernel calls."""

import numpy as np
import pytest

from npuc.dialects import cpu
from npuc.dialects.model import ports
from npuc.dialects.step.simulate import Simulation
from npuc.importers.model import import_model
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.text import parse_module
from npuc.passes.cpu.stages import LOWERING
from tests.encoders import write_embedder

TEXT = ports.Text([5, 9, 2, 7, 7, 1, 3], [0] * 7)
LISTENER = """
func.func @listen(
    %tokens: tensor<?xi32> {model.port = {kind = "tokens", open = "frames", longest = 16}})
    -> (tensor<?x2x4xf32> {model.port = {kind = "state", name = "keys", open = "frames"}},
        tensor<?x2x4xf32> {model.port = {kind = "state", name = "values", open = "frames"}})
    attributes {model.entry = "listen"} {
  %table = llm.weight random(1, [10, 8]) : tensor<10x8xf32>
  %x = llm.embedding %table, %tokens : tensor<?x8xf32>
  %keys = llm.reshape %x : tensor<?x2x4xf32>
  %values = llm.tanh %keys : tensor<?x2x4xf32>
  func.return %keys, %values : tensor<?x2x4xf32>, tensor<?x2x4xf32>
}
func.func @ask(%tokens: tensor<?xi32> {model.port = {kind = "tokens", longest = 16}},
    %keys: tensor<?x2x4xf32> {model.port = {kind = "state", name = "keys", open = "frames"}},
    %values: tensor<?x2x4xf32> {model.port = {kind = "state", name = "values", open = "frames"}})
    -> (tensor<?x8xf32> {model.port = "embedding"}) attributes {model.entry = "ask"} {
  %table = llm.weight random(2, [10, 8]) : tensor<10x8xf32>
  %x = llm.embedding %table, %tokens : tensor<?x8xf32>
  %query = llm.reshape %x : tensor<?x2x4xf32>
  %y = llm.attention %query, %keys, %values {bidirectional = true} : tensor<?x2x4xf32>
  %flat = llm.reshape %y : tensor<?x8xf32>
  %pooled = step.pool %flat {mode = "mean"} : tensor<?x8xf32>
  func.return %pooled : tensor<?x8xf32>
}
"""


def lowered(module):
    steps = "place-on-cpu,bind-kv-cache{context=16},specialize,bind-cpu-steps,outline,assign-io"
    run_pipeline(module, ",".join([steps, *LOWERING]))
    return module


def last_row(module, *names):
    simulation = Simulation(module)
    texts = [ports.Text([4, 4, 8, 0, 6], [0] * 5), TEXT][-len(names) :]
    return [*map(simulation.read, names, texts)][-1]


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
def test_an_encoder_computes_only_the_rows_in_use(tmp_path, family):
    expected = last_row(module := import_model(write_embedder(tmp_path, family)), "embed")
    np.testing.assert_allclose(last_row(lowered(module), "embed"), expected, atol=1e-4)
    assert all(op.live for op in module.walk() if isinstance(op, cpu.MatMulOp))


def test_one_entry_attends_to_the_keys_of_another():
    expected = last_row(module := parse_module(LISTENER), "listen", "ask")
    np.testing.assert_allclose(last_row(lowered(module), "listen", "ask"), expected, atol=1e-5)
    assert not any(isinstance(op, cpu.StridedOp) for op in module.walk())
