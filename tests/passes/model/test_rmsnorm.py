import pytest
from hypothesis import given, settings

from npuc.importers.model import import_model
from npuc.ir.text import print_module
from npuc.tools.opt.testing import assert_same_results
from tests.checkpoints import write_checkpoint
from tests.ir.modules import spelled_norms


def names_in(module):
    return [op.name for op in module.walk()]


@settings(max_examples=150)
@given(spelled_norms())
def test_every_spelling_becomes_one_op(sample):
    left = names_in(assert_same_results(sample.module, "fuse-rmsnorm,dce", tolerance=1e-6))
    arithmetic = [name for name in left if name.startswith("llm") and name != "llm.weight"]
    assert [name for name in arithmetic if name != "llm.cast"] == ["llm.rms_norm"]


@pytest.mark.parametrize(("family", "layers", "norms"), [("llama", 30, 61), ("qwen3", 2, 9)])
def test_fusing_undoes_decomposing_to_the_letter(tmp_path, family, layers, norms):
    module = import_model(write_checkpoint(tmp_path, family, num_hidden_layers=layers))
    decomposed = assert_same_results(module, "decompose-rmsnorm")
    assert "llm.rms_norm" not in names_in(decomposed)
    fused = assert_same_results(decomposed, "fuse-rmsnorm")
    assert names_in(fused).count("llm.rms_norm") == norms
    assert print_module(fused) == print_module(module)
