import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from npuc.plugin import (
    InputError,
    assert_same_results,
    functions,
    parse_module,
    run_function,
    run_pipeline,
)

LAYER = """
func.func @layer(%x: tensor<?x4xf32>) -> tensor<?x6xf32> {
  %w = llm.weight 0.0 : tensor<6x4xf32>
  %y = llm.linear %x, %w : tensor<?x6xf32> loc("model.layers.0.mlp.up_proj")
  return %y : tensor<?x6xf32>
}
"""
DOWN = np.arange(8, dtype=np.float32).reshape(2, 4)
UP = np.arange(12, dtype=np.float32).reshape(6, 2)


def write_adapter(folder, module="model.layers.0.mlp.up_proj", up=UP, **settings):
    stem = f"base_model.model.{module}"
    factors = {f"{stem}.lora_A.weight": DOWN, f"{stem}.lora_B.weight": up}
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 6} | settings))
    return folder


@pytest.mark.parametrize(
    ("settings", "scale"),
    [({}, 3), ({"use_rslora": True}, 6 / 2**0.5), ({"alpha_pattern": {"up_proj": 1}}, 0.5)],
)
def test_adds_the_scaled_product(tmp_path, settings, scale):
    module = parse_module(LAYER)
    run_pipeline(module, f'merge-lora{{adapter="{write_adapter(tmp_path, **settings)}"}}')
    (weight,) = run_function(next(functions(module)), [np.eye(4, dtype=np.float32)])
    np.testing.assert_allclose(weight.T, scale * UP @ DOWN, rtol=1e-6)


def test_changes_nothing_at_no_strength(tmp_path):
    assert_same_results(LAYER, f'merge-lora{{adapter="{write_adapter(tmp_path)}" strength=0}}')


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"module": "model.layers.7.mlp.up_proj"}, "layers.7.mlp.up_proj, which is not a linear"),
        ({"up": UP[:5]}, r"don't make a \[6, 4\] matrix"),
        ({"use_dora": True}, "sets use_dora"),
    ],
)
def test_refuses_an_adapter_that_does_not_fit(tmp_path, fault, message):
    adapter = write_adapter(tmp_path, **fault)
    with pytest.raises(InputError, match=message):
        run_pipeline(parse_module(LAYER), f'merge-lora{{adapter="{adapter}"}}')
